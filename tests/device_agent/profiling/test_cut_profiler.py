import json

import pytest

from lowtide_core.errors import Refused
from lowtide_profiles.library import load_profile
from tests.support import device_command, read_csv, run_tiny

QUICK = ["cuts", "--model", "lenet", "--dataset", "mnist", "--seconds", "0", "--device", "cpu"]
METER = """
from device_agent.meters import Energy, Meter

class METER(Meter):
    includes_idle, shared_as = False, None
    def start(self): pass
    def stop(self, began, ended): return Energy(8.0)
"""


def test_without_a_meter_each_cut_has_its_time_and_bytes_and_no_joules(capsys):
    device_command(*QUICK, "--meter", "cpu-time", "--json")
    cuts = json.loads(capsys.readouterr().out)["cuts"]
    first, second = 10 * 4 * (4 * 12 * 12), 10 * 4 * (8 * 4 * 4)
    rows = [(1, first + 40, first), (2, second + 40, second)]
    expected = [("device", *row) for row in [*rows, (3, 0, 0)]] + [("server", *row) for row in rows]
    assert [(c["side"], c["cut"], c["up_bytes"], c["down_bytes"]) for c in cuts] == expected
    assert all(c["seconds"] > 0 and c["joules"] is None for c in cuts)


def test_metered_cuts_are_saved_once_and_then_recorded_by_a_replay(tmp_path):
    (tmp_path / "meter.py").write_text(METER)
    metered, out = [*QUICK, "--meter", str(tmp_path / "meter.py")], str(tmp_path / "phone.toml")
    device_command(*metered, "--profile", "pixel-5", "--out", out)
    device_command(*metered, "--profile", out, "--side", "server")
    assert len(load_profile(out).cuts) == 5
    assert load_profile(out).workloads == load_profile("pixel-5").workloads

    settings = {"mode": "split", "split.cut": 1, "model.name": "lenet", "fleet.profiles": [out]}
    run_tiny(tmp_path / "run", settings, "dry-run")
    rows = [row for row in read_csv(tmp_path / "run" / "ledger.csv") if row["detail"] == "cut 1"]
    counted = {(row["activity"], float(row["joules"]), row["source"]) for row in rows}
    assert counted == {("training", 4 * 8.0, "replayed"), ("server", 1.5 * 4 * 8.0, "replayed")}  # four batches


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--profile", "pixel-5"], "built in"),
        (["--out", "x.toml"], "needs --profile"),
        (["--shape", "3;32"], "like 3,224,224"),
        (["--batch-size", "10000000"], "too large"),
        (["--seconds", "nan"], "--seconds"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(options, complaint):
    with pytest.raises(Refused, match=complaint):
        device_command(*QUICK, *options)
