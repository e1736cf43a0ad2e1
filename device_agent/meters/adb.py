import contextlib
import os
import re
import subprocess
import sys

from device_agent.meters import Energy, Meter, MeterError, Place, Unreadable, Unsupported
from device_agent.meters.support.phone import Phone
from device_agent.meters.support.system import excerpt
from lowtide_core.accounting.units import joules_from_charge
from lowtide_core.errors import Refused, require
from lowtide_profiles.batterystats import COVERS, ImpossibleCharge, check_volts, parse_dump, parse_uid

_PYTHON_APPS = ("ru.iiec.pydroid3", "com.termux")
_PLUG_BACK = ("dumpsys", "battery", "reset")
_FROZEN = "The phone's battery state is faked. Unless a reading is under way, run `adb shell dumpsys battery reset`."
_MIN_ON_BATTERY = 0.9  # of the window
# Runs its arguments once its input ends in silence, as it does when the process that feeds it is killed.
_GUARDIAN = "import subprocess, sys; sys.stdin.read() or subprocess.run(sys.argv[1:], timeout=60)"


class FakedUnplug:
    """Android keeps statistics only on battery, so a phone on a cable is told that it has none.

    Three things undo that: `undo`; a guardian process, if this one is killed; and the next start, which finds a mark.
    """

    def __init__(self, phone: Phone, place: Place) -> None:
        self._phone, self._mark = phone, place.home / "adb-unplugged" if place.home else None
        self._guardian: subprocess.Popen[bytes] | None = None
        if self._mark is not None and self._mark.exists():
            self.plug_back()

    def begin(self) -> None:
        if self._mark is not None:
            self._mark.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._mark.touch()
        command = [sys.executable, "-I", "-S", "-c", _GUARDIAN, *self._phone.command(*_PLUG_BACK)]
        quiet = subprocess.DEVNULL
        self._guardian = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        self._phone.shell("dumpsys", "battery", "unplug")

    def undo(self) -> None:
        guardian, self._guardian = self._guardian, None
        if guardian is not None:
            try:
                self.plug_back()
            except MeterError:
                guardian.communicate()  # it has one more try
            else:
                guardian.communicate(b"done")

    def plug_back(self) -> None:
        self._phone.shell(*_PLUG_BACK)
        if self._phone.battery().frozen:
            raise Unreadable(_FROZEN)
        if self._mark is not None:
            self._mark.unlink(missing_ok=True)


class Adb(Meter):
    """The charge that Android attributes to one app, through `dumpsys batterystats` (Gao et al.)."""

    covers = COVERS
    shortest_s = 2.0  # Android reads CPU times once a second
    cheap = False  # a reading wipes the phone's statistics, and a dump can take megabytes
    includes_idle = False

    def __init__(
        self,
        place: Place,
        serial: str = "",
        transport: str = "",
        uid: str = "",
        package: str = "",
        volts: float | None = None,
        timeout_s: float = 30.0,
    ) -> None:
        super().__init__(place)
        require(re.fullmatch(r"[\w.]*", package), f"'{package}' is not the name of a package, such as com.termux.")
        self._given_volts = None if volts is None else check_volts(volts)
        self._phone = Phone(place, serial, transport, timeout_s)
        self._unplug = FakedUnplug(self._phone, place)
        self._uid = parse_uid(uid) if uid else self._find_uid(package)
        self._volts = 0.0
        if not place.android:
            self.shared_as = f"adb {self._phone.listed.serial} {transport}"

    def start(self) -> None:
        phone = self._phone
        phone.find()
        battery = phone.battery()
        if battery.frozen:
            self._unplug.plug_back()
            battery = phone.battery()
        volts = self._given_volts or battery.volts
        if volts is None:
            raise Unreadable("The phone reports no voltage. Give its nominal one, as in adb,volts=3.85.")
        self._volts = volts
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._unplug.undo)
            if battery.plugged:
                self._unplug.begin()
            answer = phone.shell("dumpsys", "batterystats", "--reset")
            if "stats reset" not in answer:
                raise Unreadable(f"`dumpsys batterystats --reset` answered {excerpt(answer)}.")
            on_failure.pop_all()

    def stop(self, began: float, ended: float) -> Energy:
        try:
            text = self._phone.shell("dumpsys", "batterystats", "--charged")
        finally:
            self._unplug.undo()
        try:
            dump = parse_dump(text)
            mah = dump.charge_of(self._uid).own_mah
        except ImpossibleCharge as error:
            raise Unreadable(f"The phone's battery statistics cannot be right. {error}") from None
        except Refused:  # its message names other apps, which must not leave the phone in a ledger's note
            raise Unreadable(f"The phone's battery statistics hold no charge for UID {self._uid}.") from None
        seconds = ended - began
        if dump.on_battery_s is not None and dump.on_battery_s < _MIN_ON_BATTERY * seconds - 1:
            raise Unreadable(f"Android counted {dump.on_battery_s:.3g} s of {seconds:.3g} s: a cable came or went.")
        if mah == 0:
            raise Unreadable(f"Android attributed no charge to UID {self._uid}.")
        return Energy(joules_from_charge(mah, self._volts), f"at {self._volts:g} V")

    def watts(self) -> None:
        if self._phone.battery().frozen:
            raise Unreadable(_FROZEN)

    def _find_uid(self, package: str) -> int:
        if self.place.android and not package:
            return os.getuid()
        packages = (package,) if package else _PYTHON_APPS
        uids = [uid for uid in map(self._phone.uid_of, packages) if uid is not None]
        if len(uids) != 1:
            raise Unsupported(
                f"The phone lists {len(uids)} apps called {' or '.join(packages)}. "
                "Name the one that trains, as in adb,package=com.termux or adb,uid=u0a123."
            )
        return uids[0]


METER = Adb
