import shutil
from collections import Counter

import pytest

import lowtide
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.runtime.policy import REPLAY
from tests.support import read_csv, run_tiny, tiny

SMALL = {"data.samples_per_device": 10, "fleet.devices": 4, "selection.strategy": "random"}
STATEFUL = SMALL | {"algorithm.name": "scaffold", "aggregation.momentum": 0.9, "compression.upload": "blocks:8"}


def trainings(folder):
    rows = (row for row in lowtide.read(folder).ledger() if row.activity == "training")
    return Counter((row.round, row.device, row.grams) for row in rows)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("replay", STATEFUL),
        ("replay", SMALL | {"mode": "cfa", "selection.strategy": "ca-fcs"}),
        ("run", STATEFUL),
        ("dry-run", SMALL),
    ],
)
def test_an_extended_run_equals_one_longer_run(tmp_path, kind, settings):
    whole = run_tiny(tmp_path / "whole", settings | {"rounds": 5}, kind)
    run_tiny(tmp_path / "parts", settings | {"rounds": 3}, kind)
    parts = run_tiny(tmp_path / "parts", settings | {"rounds": 5}, kind)
    assert (parts.status, parts.model_sha256, parts.selections) == ("finished", whole.model_sha256, whole.selections)
    assert trainings(tmp_path / "parts") == trainings(tmp_path / "whole")
    assert [row["flags"] for row in read_csv(tmp_path / "parts" / "rounds.csv")] == [""] * 5


def test_a_finished_centralized_run_keeps_none_of_the_uploaded_data(tmp_path):
    run_tiny(tmp_path, SMALL | {"mode": "centralized", "rounds": 1})
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_an_interrupted_extension_keeps_the_finished_model_and_resumes(tmp_path):
    class Interrupting(Observer):
        def committed(self, round, grams):
            raise KeyboardInterrupt

    whole = run_tiny(tmp_path / "whole", STATEFUL | {"rounds": 4})
    run_tiny(out := tmp_path / "parts", STATEFUL | {"rounds": 2})
    model = (out / "model.safetensors").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        run_experiment(tiny(STATEFUL | {"rounds": 4}), REPLAY, out, Interrupting(), 1)
    assert (out / "model.safetensors").read_bytes() == model and lowtide.read(out).summary.rounds == 3
    assert run_tiny(out, STATEFUL | {"rounds": 4}).model_sha256 == whole.model_sha256
    kept = [path.name.partition("-")[0] for path in (out / ".work").rglob("*") if path.is_file()]
    assert kept.count("checkpoint") == 1 and kept.count("state") <= 4 and "result" not in kept


def test_a_run_that_cannot_be_extended_says_why_and_is_left_whole(tmp_path):
    first = run_tiny(tmp_path / "a", SMALL | {"rounds": 2})
    with pytest.raises(lowtide.Refused, match="not shortened"):
        run_tiny(tmp_path / "a", SMALL | {"rounds": 1})
    with pytest.raises(lowtide.Refused, match="seed was 0"):
        run_tiny(tmp_path / "a", SMALL | {"rounds": 3, "seed": 1})
    shutil.rmtree(tmp_path / "a" / ".work")  # as release 0.1.0 did
    with pytest.raises(lowtide.Refused, match=r"no \.work.*model\.start_from"):
        run_tiny(tmp_path / "a", SMALL | {"rounds": 3})
    assert lowtide.read(tmp_path / "a").summary == first

    target = SMALL | {"data.validation": 0.1, "stop.loss": 100}
    run_tiny(tmp_path / "b", target | {"rounds": 1})
    with pytest.raises(lowtide.Refused, match=r"loss reached 100.*model\.start_from"):
        run_tiny(tmp_path / "b", target | {"rounds": 3})
