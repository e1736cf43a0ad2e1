"""The CPU time that metering adds: one RAPL reading, on a made-up tree, and reading a large batterystats dump."""

import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from collections.abc import Callable
from pathlib import Path

from device_agent.meters import Place, measure, open_meter
from lowtide_profiles.batterystats import dump_text, parse_dump

HISTORY = "  +1m02s003ms (2) 099 volt=4210 +wake_lock=u0a123 +running -wifi_radio\r\n"
HEADINGS = "Statistics since last charge:\r\n  Estimated power use (mAh):\r\n"
ROW = "    UID u0a{}: 1.49 fg: 0.199 ( screen=0.529 (21s 789ms) cpu=0.266 (18s 106ms) cpu:fg=0.167 )\r\n"


def cpu_ms(call: Callable[[], object], repeats: int) -> float:
    began = time.process_time()
    for _ in range(repeats):
        call()
    return 1000 * (time.process_time() - began) / repeats


def main() -> None:
    with tempfile.TemporaryDirectory() as sysfs:
        zone = Path(sysfs, "class/powercap/intel-rapl:0")
        zone.mkdir(parents=True)
        for name, text in (("name", "package-0"), ("energy_uj", "0"), ("max_energy_range_uj", "262143328850")):
            (zone / name).write_text(text)
        meter = open_meter("rapl,shortest_s=0,idle_watts=0", Place(sysfs=Path(sysfs)))

        def read() -> None:
            assert measure(meter, lambda: (zone / "energy_uj").write_text(str(time.monotonic_ns() // 1000))).joules

        print(f"a RAPL reading: {cpu_ms(read, 500):.2f} ms")
    for scale in (1, 16):
        rows = "".join(map(ROW.format, range(300 * scale)))
        raw = f"{HISTORY * 55_000 * scale}{HEADINGS}{rows}".encode()
        print(f"a dump of {len(raw) / 1e6:.0f} MB: {cpu_ms(lambda raw=raw: parse_dump(dump_text(raw)), 3):.0f} ms")


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main()
