"""Lowtide's end of a process that runs half of an app."""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from lowtide_core.errors import Failed, Refused
from lowtide_core.exits import printable
from lowtide_core.flower.app import Config
from lowtide_core.flower.host import channel
from lowtide_core.flower.host.channel import FAILED, Channel
from lowtide_core.processes.children import how_it_ended
from lowtide_core.processes.cpu_time import cpu_seconds_of

_START = Path(channel.__file__).with_name("start.py")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_FIXED = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "PYTHONUNBUFFERED": "1"}
_FIXED["PYTHONHASHSEED"] = "0"  # or sets of strings would be in another order when the ServerApp is run again
_LOOK_S = 0.1
_EXIT_S = 10.0  # for a ServerApp that has ended to finish writing its files
# Flower's serialisation copies a message a dozen times, and glibc would fault each copy's pages in anew.
_KEEP_FREED_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_HALVES = {"server": "ServerApp", "client": "ClientApp"}


class TimedOut(Failed):
    """The process passed its time limit, and was killed."""


@dataclass(frozen=True)
class Setup:
    """What an app's process is told as it starts."""

    python: str
    folder: str
    server: str
    client: str
    config: Config
    working_folder: str
    log: str = ""  # for its output; default: this process's standard error
    fork_server: str = ""  # the socket at which the ServerApp's process offers ones for the ClientApp
    is_confined: bool = False  # then it stays in this process's group, which is stopped and killed as one
    role: Literal["server", "client"] = "client"
    seed: int | None = None
    rounds: int = 0  # these two are for the ServerApp
    selects: bool = False


class AppProcess:
    """It ends when this side hangs up. `start` raises Refused if the app does not load."""

    version = ""  # Flower's
    busy_s = 0.0  # its CPU time so far in the latest `receive` that had a limit

    def __init__(self, link: Channel, setup: Setup, process: "subprocess.Popen[bytes] | None") -> None:
        self._channel, self._process, self._half = link, process, _HALVES[setup.role]
        self.left: dict[str, bytes] = {}  # the latest arrays of a ServerApp that has failed
        self._pid, self._timed_out = process.pid if process else 0, False

    @classmethod
    def start(cls, setup: Setup, limit_s: float = math.inf) -> Self:
        if setup.fork_server and setup.role == "client":
            with contextlib.suppress(OSError, Refused), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(setup.fork_server)
                return cls(Channel(connection.makefile("rb"), connection.makefile("wb")), setup, None)._loaded(limit_s)
        threads = dict.fromkeys(_THREADS, os.environ.get("LOWTIDE_THREADS", "1"))
        environment = threads | (_KEEP_FREED_BUFFERS if setup.is_confined else {}) | os.environ | _FIXED
        try:
            with Path(setup.log).open("ab") if setup.log else contextlib.nullcontext() as log:
                process = subprocess.Popen(
                    [setup.python, _START],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=setup.working_folder,
                    env=environment,
                    start_new_session=not setup.is_confined,
                )
        except OSError as error:
            raise Refused(f"The app's interpreter {setup.python} cannot be run: {error.strerror}.") from error
        assert process.stdin is not None and process.stdout is not None
        started = cls(Channel(process.stdout, process.stdin), setup, process)
        started.send(dataclasses.asdict(setup))
        return started._loaded(limit_s)

    @property
    def is_forked(self) -> bool:
        return self._process is None

    def send(self, header: dict[str, Any], blobs: Sequence[bytes] = ()) -> None:
        with contextlib.suppress(OSError):  # `receive` says how it ended
            self._channel.send(header, blobs)

    def receive(self, limit_s: float = math.inf) -> tuple[dict[str, Any], list[bytes]]:
        """Raises Failed with the cause, and the process is then closed."""
        answered = threading.Event()
        if limit_s < math.inf:
            threading.Thread(target=self._watch, args=(answered, time.monotonic() + limit_s), daemon=True).start()
        try:
            header, blobs = self._channel.receive()
        except (EOFError, OSError, ValueError, TypeError) as error:
            ending = self._ending() if isinstance(error, EOFError | OSError) else f"sent what is no frame ({error})"
            self.close()
            if self._timed_out:
                raise TimedOut(f"The {self._half} was stopped after {limit_s:g} s.") from None
            raise Failed(f"The {self._half}'s process {ending}.") from error
        finally:
            answered.set()
        if header["kind"] == FAILED:
            self.let_exit()
            self.close()
            self.left = dict(zip(header["names"], blobs, strict=True))
            raise Failed(printable(str(header["text"])))
        return header, blobs

    def kill(self) -> None:
        """Any thread may call this, and a `receive` under way then fails."""
        with contextlib.suppress(OSError):
            if self._pid and sys.platform != "win32" and os.getpgid(self._pid) == self._pid:
                os.killpg(self._pid, signal.SIGKILL)
            elif self._process is not None:
                self._process.kill()

    def let_exit(self) -> None:
        """Waits briefly for a process that is ending by itself, and then kills whatever it has started."""
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._process.wait(_EXIT_S)
                if sys.platform != "win32":
                    os.killpg(self._pid, signal.SIGKILL)

    def close(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self.kill()
            self._process.wait()
        for stream in (self._channel.writer, self._channel.reader):
            with contextlib.suppress(OSError, ValueError):
                stream.close()

    def _loaded(self, limit_s: float) -> Self:
        try:
            header, _ = self.receive(limit_s)
        except Failed as error:
            raise Refused(f"The {self._half} could not be loaded. {error}") from error
        except BaseException:
            self.close()
            raise
        self.version, self._pid = printable(str(header["version"]))[:40], self._pid or int(header["pid"])
        return self

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process is not None:
                return how_it_ended(self._process.wait(2))
        return "ended suddenly, as by a crash or when memory runs out"

    def _watch(self, answered: threading.Event, deadline: float) -> None:
        """Its CPU time goes with a process that is killed or crashes, so that is read as it works."""
        self.busy_s, began = 0.0, math.inf
        with contextlib.suppress(OSError):
            began = self._cpu_s()
        while not answered.wait(min(_LOOK_S, max(0.0, deadline - time.monotonic()))):
            with contextlib.suppress(OSError):
                self.busy_s = max(0.0, self._cpu_s() - began)
            if time.monotonic() >= deadline:
                self._timed_out = True
                self.kill()
                return

    def _cpu_s(self) -> float:
        """Where the system does not tell, it is taken to be busy all the time."""
        return cpu_seconds_of(self._pid) if self._pid and sys.platform in ("linux", "android") else time.monotonic()
