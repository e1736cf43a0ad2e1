import re
from pathlib import Path

from device_agent.meters import CountingMeter, Place, Unsupported
from device_agent.meters.support.system import attribute, entries, joining, number

_ZONE = re.compile(r"intel-rapl(-mmio)?(:[0-9a-f]+)+")
_MAX_WATTS = 2000.0  # no zone draws more, which bounds how soon its counter can wrap
_SAME_COUNT_UJ = 2_000_000  # one counter moves less between two reads
# The zones appear when udev loads their driver, which may be after systemd-tmpfiles has run.
_UDEV_RULE = (
    'SUBSYSTEM=="powercap", TEST=="energy_uj", RUN+="/bin/chgrp rapl /sys%p/energy_uj", '
    'RUN+="/bin/chmod g+r /sys%p/energy_uj"'
)
_CURE = (
    f"Since Linux 5.10 only root may. Grant it to a group, and then reboot: sudo groupadd -f rapl; {joining('rapl')}; "
    f"echo '{_UDEV_RULE}' | sudo tee /etc/udev/rules.d/70-rapl.rules"
)


def choose_zones(powercap: Path, *, platform: bool = False) -> dict[Path, str]:
    """The zones that add up to the whole with nothing counted twice, and their names.

    `core` and `uncore` lie inside a package, `psys` holds all the others, and the mmio zones repeat them.
    """
    names = {zone: attribute(zone / "name") for zone in entries(powercap) if _ZONE.fullmatch(zone.name)}
    chosen: dict[Path, str] = {}
    for kind in ("psys",) if platform else ("package", "dram"):
        found = {zone: name for zone, name in names.items() if name.startswith(kind)}
        chosen |= {zone: name for zone, name in found.items() if "mmio" not in zone.name} or found
    return chosen


def _without_mirrored_dies(zones: dict[Path, str]) -> dict[Path, str]:
    """Some AMD processors show their package's one counter as each die's own."""
    kept, seen = dict(zones), list[tuple[str, int]]()
    for zone, name in zones.items():
        package, is_die, _ = name.partition("-die-")
        if is_die:
            count = number(zone / "energy_uj", _CURE)
            if any(package == other and abs(count - its) < _SAME_COUNT_UJ for other, its in seen):
                del kept[zone]
            seen.append((package, count))
    return kept


class Rapl(CountingMeter):
    """The energy counters of Intel and AMD processors, through Linux's powercap."""

    shortest_s = 0.1

    def __init__(self, place: Place, psys: bool = False) -> None:
        super().__init__(place)
        powercap = place.sysfs / "class/powercap"
        self._zones = _without_mirrored_dies(choose_zones(powercap, platform=psys))
        if not self._zones:
            raise Unsupported(
                f"{powercap} has no RAPL {'psys' if psys else 'package'} zone. On an Intel or AMD processor under "
                "Linux, try `sudo modprobe intel_rapl_msr`; virtual machines and WSL have none."
            )
        kinds = {name.partition("-")[0] for name in self._zones.values()}
        parts = {"package": "the CPU packages", "dram": "the DRAM", "psys": "the whole platform"}
        self.scope = "cpu"
        self.covers = " and ".join(words for kind, words in parts.items() if kind in kinds)
        self.ranges_joules = [number(zone / "max_energy_range_uj", _CURE) / 1e6 for zone in self._zones]
        self.period_s = min(self.period_s, max(0.01, min(self.ranges_joules) / _MAX_WATTS))
        self.counters_joules()  # the files are visible to all, so only a read shows the permission

    def counters_joules(self) -> list[float]:
        return [number(zone / "energy_uj", _CURE) / 1e6 for zone in self._zones]


METER = Rapl
