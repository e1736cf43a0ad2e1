import itertools
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

from lowtide.config.experiment_file import load_experiment
from lowtide_core.errors import Refused
from tests.support import read_csv, run_tiny

FRUGAL = {"recipe": "frugal"}
W1 = {"rounds": 100, "fleet.devices": 100, "selection.per_round": 10, "training.epochs": 5}

NORMALISED = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
"""


def frugal(settings):
    return load_experiment(None, W1 | FRUGAL | settings)


def test_a_key_that_is_set_wins_over_the_recipe():
    experiment = frugal({"selection.strategy": "ca-fcs", "compression.upload": "top-k:0.1", "aggregation.momentum": 0})
    assert (experiment.selection.strategy, experiment.aggregation.momentum) == ("ca-fcs", 0)
    assert (experiment.compression.upload, experiment.compression.download) == ("top-k:0.1", "rotated:2")
    assert experiment.compression.error_feedback  # top-k needs it, though the recipe's own codec does not


@pytest.mark.parametrize(
    ("settings", "work"),
    [
        ({}, (90, 10, 1)),
        ({"rounds": 20, "training.epochs": 1}, (20, 10, 1)),
        ({"training.epochs": 12}, (90, 10, 3)),
        ({"fleet.devices": 950}, (95, 10, 1)),  # everyone must still get a turn
        ({"fleet.devices": 15, "selection.max_selections": 100}, (90, 7, 1)),
        ({"stop.accuracy": 0.9, "data.validation": 0.1}, (100, 10, 1)),
        ({"mode": "cfa"}, (100, 10, 5)),
    ],
)
def test_rounds_devices_and_epochs_are_ceilings(settings, work):
    experiment = frugal(settings)
    assert (experiment.rounds, experiment.selection.per_round, experiment.training.epochs) == work


def test_an_unknown_recipe_is_refused_with_the_nearest_one():
    with pytest.raises(Refused, match="frugal"):
        load_experiment(None, {"recipe": "frugel"})


def test_it_emits_a_third_at_most_and_keeps_the_fairness_rules(tmp_path):
    settings = W1 | {"fleet.devices": 30, "selection.per_round": 3, "data.dataset": "mnist"}
    settings |= {"data.samples_per_device": 600}
    plain = run_tiny(tmp_path / "plain", settings, "dry-run")
    ours = run_tiny(tmp_path / "frugal", settings | FRUGAL, "dry-run")
    assert plain.grams["training"] > 4 * ours.grams["training"] and plain.grams["total"] > 3 * ours.grams["total"]

    rounds = [set(row["devices"].split()) for row in read_csv(tmp_path / "frugal" / "rounds.csv")]
    counts = Counter(itertools.chain(*rounds))
    assert len(counts) == 30 and max(counts.values()) <= 20 and {len(round) for round in rounds} == {3}
    assert not any(one & other for one, other in itertools.pairwise(rounds))


@pytest.mark.parametrize("mode", ["fa-d", "fa", "cfa", "split", "centralized"])
def test_it_learns_in_every_mode_and_sends_less(tmp_path, mode):
    settings = {"mode": mode, "rounds": 8, "data.samples_per_device": 150}
    plain = run_tiny(tmp_path / "plain", settings, "dry-run")
    ours = run_tiny(tmp_path / "frugal", settings | FRUGAL)
    assert ours.final_accuracy > 0.4
    if mode != "centralized":  # only data travels there
        assert sum(ours.bytes.values()) < sum(plain.bytes.values())


def test_it_serves_a_sound_model_with_batch_normalisation(tmp_path):
    (tmp_path / "normalised.py").write_text(NORMALISED)
    settings = {"model.name": f"{tmp_path}/normalised.py:build", "rounds": 10, "data.samples_per_device": 150}
    assert run_tiny(tmp_path / "run", settings | FRUGAL).final_accuracy > 0.65
    assert np.all(safetensors.numpy.load_file(tmp_path / "run" / "model.safetensors")["2.running_var"] > 0)


def test_a_live_run_gives_the_model_of_its_replay(tmp_path):
    live, replayed = (run_tiny(tmp_path / kind, FRUGAL, kind) for kind in ("run", "replay"))
    assert (live.model_sha256, live.selections) == (replayed.model_sha256, replayed.selections)
