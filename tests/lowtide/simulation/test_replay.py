import json
import shutil

import pytest

import lowtide
from lowtide.runner.runs import default_folder
from lowtide_core.errors import Failed, Refused
from lowtide_core.runtime.blob_store import FolderBlobStore
from lowtide_core.runtime.policy import DRY_RUN
from tests.support import read_csv, run_tiny, tiny
from tests.support.interruption import SMALL, interrupted


@pytest.mark.parametrize(
    ("settings", "events"),
    [
        ({"mode": "fa", "stop.grams": 0.008}, 230),
        ({"mode": "fa", "fleet.link": "savazzi-wifi"}, 230),
        ({"rounds": 7, "timing.horizon": 2}, 170),
        ({"mode": "cfa"}, 150),
        ({"selection.strategy": "cefl"}, 290),
    ],
)
def test_an_interrupted_replay_gives_the_unbroken_ones_ledger_and_model(tmp_path, monkeypatch, settings, events):
    whole, stops = run_tiny(tmp_path / "whole", SMALL | settings), 0
    while (resumed := interrupted(monkeypatch, tmp_path / "broken", settings, events + 7 * stops)) is None:
        stops += 1
    assert stops and resumed.model_sha256 == whole.model_sha256
    assert (tmp_path / "broken" / "ledger.csv").read_text() == (tmp_path / "whole" / "ledger.csv").read_text()


def test_a_stopped_run_has_its_true_summary_and_ledger(tmp_path, monkeypatch):
    assert interrupted(monkeypatch, tmp_path, {"rounds": 8}, 250) is None
    summary, rows = json.loads((tmp_path / "summary.json").read_text()), read_csv(tmp_path / "ledger.csv")
    assert summary["status"] == "cancelled" and 0 < summary["rounds"] == len(read_csv(tmp_path / "rounds.csv")) < 8
    assert sum(row["activity"] == "training" for row in rows) == 2 * summary["rounds"]
    assert summary["grams"]["total"] == pytest.approx(sum(float(r["grams"]) for r in rows if r["boundary"] == "extra"))


@pytest.mark.parametrize("missing", [".work", ".work/device-*", ".work/.snapshots"])
def test_an_incomplete_copy_of_an_unfinished_run_is_not_resumed(tmp_path, monkeypatch, missing):
    assert interrupted(monkeypatch, tmp_path, {"mode": "fa"}, 300) is None
    for folder in tmp_path.glob(missing):
        shutil.rmtree(folder)
    with pytest.raises((Refused, Failed), match=r"\.work.*Resume a whole copy"):
        run_tiny(tmp_path, SMALL | {"mode": "fa"})


def test_devices_that_miss_the_deadline_are_named_and_the_others_train(tmp_path):
    fleet = {
        "fleet.profiles": ["pixel-8a", "raspberry-pi-4"],
        "fleet.link": "savazzi-wifi",  # whose transfers take no time
        "data.samples_per_device": 200,
        "selection.strategy": "round-robin",
    }
    run_tiny(tmp_path / "calm", fleet, "dry-run")
    seconds = {e.device: e.seconds for e in lowtide.read(tmp_path / "calm").ledger() if e.activity == "training"}
    deadline_s = (min(seconds.values()) + max(seconds.values())) / 2
    summary = run_tiny(tmp_path / "late", fleet | {"timing.deadline": f"{deadline_s:.3f}s"}, "dry-run")
    assert summary.flagged_rounds == {"late": 4}
    assert summary.devices_in_trouble.keys() == {name for name in seconds if seconds[name] > deadline_s}
    assert [row["merged"] for row in read_csv(tmp_path / "late" / "rounds.csv")] == ["1"] * 4
    assert sum(e.activity == "training" for e in lowtide.read(tmp_path / "late").ledger()) == 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"timing.deadline": "0.01s"}, r"device-0.*missed the deadline of 0\.01 s"),
        ({"clock.round": "10m", "fleet.daytime_share": 1}, "no device was available"),
        ({"stop.grams": 1e-6}, "No round was run.*budget"),
    ],
)
def test_a_run_that_trains_nothing_fails_with_the_cause_and_is_not_taken_up_again(tmp_path, settings, cause):
    out = default_folder(tmp_path, None, tiny(settings), DRY_RUN)
    with pytest.raises(Failed, match=cause):
        run_tiny(out, settings, "dry-run")
    assert lowtide.read(out).summary.status == "failed"
    assert default_folder(tmp_path, None, tiny(settings), DRY_RUN) != out


@pytest.mark.parametrize("private", [False, True])
def test_a_training_longer_than_its_window_is_flagged_and_priced_over_its_whole_time(tmp_path, private):
    hours = "".join(f"2024-01-{1 + hour // 24:02}T{hour % 24:02}:00Z,{hour}\n" for hour in range(24 * 20))
    (tmp_path / "rising.csv").write_text("time,gCO2/kWh\n" + hours)
    settings = {"rounds": 1, "fleet.grids": [str(tmp_path / "rising.csv")], "fleet.timezone": "UTC"}
    settings |= {"clock.start": "2024-01-10", "training.epochs": 50_000, "data.samples_per_device": 200}
    run_tiny(tmp_path / "brief", settings | {"training.epochs": 1}, "dry-run")
    summary = run_tiny(tmp_path / "long", settings | {"fleet.share_details": not private}, "dry-run")
    assert summary.flagged_rounds == {"overran": 1}
    brief, long = (
        next(e for e in lowtide.read(tmp_path / run).ledger() if e.activity == "training") for run in ("brief", "long")
    )
    if not private:  # the intensity rises by 1 each hour
        assert long.grams_per_kwh == pytest.approx(brief.grams_per_kwh + (long.seconds / 3600 - 1) / 2, abs=0.1)


def test_results_that_do_not_fit_in_memory_go_to_disk_and_give_the_same_model(tmp_path, monkeypatch):
    put, written = FolderBlobStore.put, []
    monkeypatch.setattr(FolderBlobStore, "put", lambda *args, **how: written.append(args[1]) or put(*args, **how))
    whole = run_tiny(tmp_path / "memory", SMALL)
    assert not any(key.startswith("result") for key in written)
    monkeypatch.setattr("lowtide.simulation.held_results._MAX_BYTES", 2 << 20)  # two of a round's four
    assert run_tiny(tmp_path / "disk", SMALL).model_sha256 == whole.model_sha256
    assert sum(key.startswith("result") for key in written) == 2 * 4
