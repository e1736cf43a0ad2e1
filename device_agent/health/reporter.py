"""Makes a device's health reports, within what its owner shares."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from device_agent.config.join_file import JoinFile
from device_agent.health.log import DeviceLog
from device_agent.health.sensors import Sensors
from device_agent.meters import Place
from device_agent.runtime.state_dir import StateDir
from lowtide_core import __version__
from lowtide_core.exits import say
from lowtide_core.learning.backends.software import Software, this_software
from lowtide_core.protocol.health import LEDGER_PART_BYTES, MAX_LINE, Health, HealthRequest, LogLine, Shared

# Lines are known by how they begin. A device that keeps its details private sends no others, so a line that nobody
# has listed here stays on it. These say no more than a check-in does, or tell of the connection or of a crash.
_ERRORS = re.compile(r"Cannot take part|Round \d+: (?!it is unavailable)|Cannot go on without|coordinator .* Upgrade")
_PUBLIC = re.compile(
    r"(Joining|Returning to) run |Run \S+ has finished|Waiting for an experiment|No coordinator answers|The agent"
    r"|Cannot reach the broker|Connected to the broker|The broker |Dropped a message|This device has no usable|  File "
    r"|Running the testbed's bundle|Running this device's own code"
)
_SECRET_NAMES = re.compile("TOKEN|PASSWORD|SECRET|_KEY$")
_PRIVATE_KEYS = ("grid", "timezone", "hours", "meter", "profile", "production", "demand_response")
_SHARED: tuple[Shared, ...] = ("health", "logs", "ledger", "details")


@dataclass
class Reporter:
    """All that a report is made from, and how much of it has been sent."""

    shares: tuple[Shared, ...]
    log: DeviceLog
    sensors: Sensors
    ledger: Path
    software: Software
    private: tuple[str, ...] = ()  # settings that an error may quote

    def __post_init__(self) -> None:
        self._log_sent, self._introduced = self.log.first_new, False

    def say(self, text: str) -> None:
        say(text)
        self.log.write(text, error=bool(_ERRORS.match(text)))

    @property
    def has_consent(self) -> bool:
        """Whether its owner shares anything that a report carries."""
        return bool(set(self.shares) - {"details"})

    @property
    def has_new_lines(self) -> bool:
        return "logs" in self.shares and bool(self._lines(self._log_sent))

    @property
    def has_new_error(self) -> bool:
        return any(line.error for line in self._lines(self._log_sent))

    def report(self, incarnation: int, request: HealthRequest | None = None, sleep_s: float | None = None) -> Health:
        """The first, and one that is asked for, repeats what seldom changes."""
        whole, details = request is not None or not self._introduced, "details" in self.shares
        end = self.log.end  # another thread may write meanwhile
        report = Health(self.shares, incarnation, sleep_s=sleep_s if details else None)
        if "health" in self.shares:
            readings = self.sensors.read()
            readings = readings if details else tuple(replace(r, battery=None, on_charger=None) for r in readings)
            report = replace(report, readings=readings, software=self.software if whole else None)
            if errors := [line for line in self._lines(0 if whole else self._log_sent) if line.error]:
                report = replace(report, error=errors[-1].text, error_age_s=self.log.age_s(errors[-1]))
        if "logs" in self.shares:
            first = self._log_sent if request is None or request.log_from is None else request.log_from
            first = min(max(first, 0), self._log_sent)
            lines = tuple(line for line in self._lines(first) if line.number < end)
            report = replace(report, log_first=first, log_end=end, log=lines)
        if "ledger" in self.shares:
            with contextlib.suppress(OSError):  # it has no rows yet
                report = self._with_ledger(report, request)
        self._log_sent, self._introduced = end, True
        return report

    def _lines(self, first: int) -> list[LogLine]:
        lines = [line for line in self.log.lines if line.number >= first] if first < self.log.end else []
        if "details" in self.shares:
            return lines
        return [replace(n, text=self._masked(n.text)) for n in lines if _PUBLIC.match(n.text) or _ERRORS.match(n.text)]

    def _masked(self, text: str) -> str:
        for setting in self.private:
            text = re.sub(rf"(?<![\w.]){re.escape(setting)}(?![\w:]|\.\d)", "[private]", text)
        return text[:MAX_LINE]

    def _with_ledger(self, report: Health, request: HealthRequest | None) -> Health:
        report = replace(report, ledger_bytes=self.ledger.stat().st_size)
        if request is None or (offset := request.ledger_from) is None:
            return report
        with self.ledger.open("rb") as file:
            file.seek(max(0, offset - len(request.ledger_before)))
            if file.read(len(request.ledger_before)) != request.ledger_before:  # it was deleted, edited or restored
                file.seek(0)
            return replace(report, ledger_offset=file.tell(), ledger=file.read(LEDGER_PART_BYTES))


@contextlib.contextmanager
def reporting(join: JoinFile, folder: Path, crash: Exception | None = None) -> Iterator[Reporter]:
    """The reporter of a real device's agent, which runs in the block. `crash` ended the process before this one."""
    secrets = [join.token, join.code_key, *(v for name, v in os.environ.items() if _SECRET_NAMES.search(name.upper()))]
    log, sensors = DeviceLog(folder, secrets), Sensors(Place(folder))
    shares = tuple(what for what in _SHARED if getattr(join, f"share_{what}"))
    software = this_software("" if join.backend == "auto" else join.backend)
    with log.recording_the_end(crash):
        log.write(f"The agent starts, with Lowtide {__version__}.")
        if "health" in shares:
            sensors.refresh(busy=False)
        yield Reporter(shares, log, sensors, StateDir(folder).ledger, software, _private_words(join))


def _private_words(join: JoinFile) -> tuple[str, ...]:
    """Each private setting, and the parts by which an error may name it: a service's zone, or a trace's file."""
    settings = [str(value) for key in _PRIVATE_KEYS if (value := getattr(join, key)) not in (None, "all")]
    parts = [Path(part).name for setting in settings for part in re.split("[:,]", setting) if "=" not in part]
    return tuple(word for word in (*settings, *parts) if len(word) > 1)
