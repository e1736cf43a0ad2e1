import random
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import lowtide
from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import load_experiment
from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.description import describe
from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.workloads.closed_form import FixedFeatures
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import DRY_RUN, REPLAY, TESTBED
from tests.support import read_csv
from tests.support.simulation import Faults, World

SMALL = {"recipe": "one-shot", "fleet.devices": 6, "data.samples_per_device": 40, "model.args.features": 64}
SECURE = {"privacy.secure_aggregation": True, "privacy.min_devices": 2}


def replay(out, settings=None, base=SMALL, **options):
    return lowtide.replay(None, base | (settings or {}), out=out, workers=1, **options)


def weights(run):
    return safetensors.numpy.load_file(run.folder / "model.safetensors")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return replay(tmp_path_factory.mktemp("one-shot") / "run")


def test_the_model_is_the_ridge_regression_on_all_examples_pooled(plain):
    workload, model = prepare(load_experiment(None, SMALL), REPLAY).workload, plain.model()
    parts = [workload.examples(workload.context(0, index)) for index in range(6)]
    inputs = torch.tensor(np.concatenate([part.inputs for part in parts])) / 255
    z, y = model[0](inputs).detach().double().numpy(), np.eye(10)[np.concatenate([part.labels for part in parts])]
    z = z - z.mean(0)
    expected = np.linalg.solve(z.T @ z / 240 + plain.summary.metrics["penalty"] * np.eye(64), z.T @ y / 240).T
    found = weights(plain)["1.weight"]
    assert found / np.linalg.norm(found) == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)
    assert set(plain.summary.selections.values()) == {1}
    assert plain.summary.best_accuracy > 0.6
    assert any("changes the model" in note for note in plain.summary.notes)


@pytest.mark.parametrize("settings", [SECURE, {"fleet.dropout": 0.4}], ids=str)
def test_masks_and_drop_outs_leave_the_model_as_it_is(plain, tmp_path, settings):
    run = replay(tmp_path / "run", settings)
    assert weights(run)["1.weight"] == pytest.approx(weights(plain)["1.weight"], abs=0.02)
    assert (sum(run.summary.selections.values()) > 6) == ("fleet.dropout" in settings)


def test_an_extension_adds_the_devices_that_were_missing(plain, tmp_path):
    assert replay(tmp_path / "run", {"fleet.dropout": 0.4, "rounds": 1}).summary.metrics["devices_counted"] < 6
    run = replay(tmp_path / "run", {"fleet.dropout": 0.4, "rounds": 20})
    assert sum(int(row["merged"]) for row in read_csv(run.folder / "rounds.csv")) == 6
    assert weights(run)["1.weight"] == pytest.approx(weights(plain)["1.weight"], abs=1e-4)


@pytest.mark.parametrize("settings", [{"rounds": 1}, SECURE | {"privacy.min_devices": 3}], ids=str)
def test_a_model_that_lacks_devices_says_so(plain, tmp_path, settings):
    summary = replay(tmp_path / "run", settings | {"fleet.dropout": 0.4}, train=False).summary
    counted, missing = int(summary.metrics["devices_counted"]), [p for p in summary.problems if p.flag == "short"]
    assert len(missing) == 6 - counted > 0
    assert f"{counted} of 6 devices" in missing[0].cause
    assert not plain.summary.flagged_rounds


def test_sums_that_a_quorum_discards_are_sent_again(tmp_path):
    run = replay(tmp_path / "run", {"fleet.dropout": 0.4, "timing.quorum": 1, "rounds": 30}, train=False)
    assert "no-quorum" in run.rounds[0].flags
    assert len(run.rounds[1].devices) == 6


def test_devices_that_are_never_free_together_are_told_why_there_is_no_secure_sum(tmp_path):
    with pytest.raises(Failed, match=r"fewer than 4 devices \(privacy.min_devices\)"):
        replay(tmp_path / "run", {"privacy.secure_aggregation": True, "clock.round": "1h"}, train=False)


def test_a_dry_run_has_the_same_grams(plain, tmp_path):
    dry = replay(tmp_path / "run", train=False).summary
    assert dry.grams["training"] == plain.summary.grams["training"]
    assert dry.grams["total"] == pytest.approx(plain.summary.grams["total"], rel=0.01)


def test_the_work_is_the_forward_pass_and_the_sums():
    size = prepare(load_experiment(None, SMALL), DRY_RUN).workload.work_size(40)
    convolution, head, sums = 4 * 16 * 25 * 25, 64 * 10, 2 * (64 * 65 // 2 + 64 * 10 + 64 + 2 * 10)
    assert size.operations == 40 * (convolution + head + sums)


def test_its_model_starts_further_training_under_any_seed(plain, tmp_path):
    settings = {"recipe": "plain", "model.name": "random-features", "model.start_from": str(plain.folder), "seed": 1}
    run = replay(tmp_path / "run", settings | {"rounds": 1, "training.epochs": 1, "training.learning_rate": 1e-4})
    assert run.summary.final_accuracy > plain.summary.final_accuracy - 0.03
    assert not np.array_equal(weights(run)["0.0.weight"], weights(plain)["0.0.weight"])


def test_a_table_is_regressed_in_its_own_units(tmp_path):
    x = np.random.default_rng(0).uniform(-2, 2, (400, 2))
    rows = np.column_stack([x, 1000 + 50 * np.sin(x[:, 0]) * x[:, 1]])
    np.savetxt(tmp_path / "table.csv", rows, delimiter=",", header="a,b,y", comments="")
    settings = {"data.dataset": str(tmp_path / "table.csv"), "data.target": "y", "fleet.devices": 4}
    run = replay(tmp_path / "run", settings | SECURE, base={"recipe": "one-shot", "model.args.features": 100})
    assert run.summary.metrics["r2"] > 0.98
    assert run.model()(torch.tensor([[1.0, 1.0]])).item() == pytest.approx(1000 + 50 * np.sin(1), abs=5)


def world_of(folder, settings, faults=None, seed=0):
    resolved = prepare(load_experiment(None, SMALL | {"timing.deadline": "10m", "rounds": 12} | settings), TESTBED)
    world, devices = World.__new__(World), build_fleet(replace(resolved, policy=REPLAY))
    world.open(folder, resolved, describe(resolved), devices, faults, seed)
    return world


def assert_counted_once(world):
    coordinator, workload = world.nodes[COORDINATOR].machine, world.resolved.workload
    counted = np.flatnonzero(np.frombuffer(coordinator.progress.counted, bool))
    labels = np.concatenate([workload.examples(workload.context(0, int(index))).labels for index in counted])
    assert coordinator.model.algorithm_state["targets"] == pytest.approx(np.bincount(labels, minlength=10), abs=1e-3)
    return len(counted)


@pytest.mark.parametrize("seed", range(6))
def test_crashes_and_lost_messages_count_no_device_twice(tmp_path, seed):
    faults = replace(Faults.drawn(random.Random(seed)), crashes=12)
    world = world_of(tmp_path, SECURE if seed % 2 else {}, faults, seed).start().run()
    assert assert_counted_once(world) >= 5
    world.store.close()


def test_a_device_with_other_sums_is_left_out(tmp_path, monkeypatch):
    train = FixedFeatures.train

    def faulty(self, model, context):
        update = train(self, model, context)
        return replace(update, extras=update.extras | {"gram": np.ones(3)}) if context.device == 2 else update

    monkeypatch.setattr(FixedFeatures, "train", faulty)
    world = world_of(tmp_path, {}).start().run()
    assert assert_counted_once(world) == 5
    world.store.close()


def test_secure_aggregation_is_the_default_on_a_testbed_alone():
    table = {"algorithm": {"name": "closed-form"}}
    assert [resolve(table, size).privacy.secure_aggregation for size in (None, 1, 3)] == [False, False, True]
    assert not resolve(table | {"privacy": {"secure_aggregation": False}}, 3).privacy.secure_aggregation
    assert resolve(table | {"privacy": {"min_devices": 2}}, 3).privacy.secure_aggregation


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"privacy.clip": 1, "privacy.noise": 1}, "no epsilon would be true"),
        ({"mode": "fedbuff"}, "fa-d"),
        ({"compression.upload": "half"}, "exact sums"),
        ({"aggregation.momentum": 0.9}, "aggregation"),
        ({"algorithm.name": "scaffold"}, "algorithm.name"),
        ({"recipe": "frugal", "algorithm.name": "closed-form"}, "frugal"),
        ({"reinforcement.environment": "robot-grid"}, "built-in trainer"),
        ({"selection.strategy": "oort"}, "no device computes one"),
        ({"fleet.devices": 200_000}, "Lower fleet.devices"),
        ({"model.args.features": 5000}, "at most 4096"),
        ({"recipe": "plain", "selection.strategy": "one-turn"}, "needs recipe"),
    ],
)
def test_what_one_turn_cannot_honour_is_refused(settings, cause):
    with pytest.raises(Refused, match=cause):
        prepare(load_experiment(None, SMALL | settings), REPLAY)


OWN_MODELS = """
from torch import nn

class Skip(nn.Sequential):
    def forward(self, x): return super().forward(x) + x.flatten(1)[:, :10]
class Cosine(nn.Linear):
    def forward(self, x): return super().forward(nn.functional.normalize(x))

def relu(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.ReLU())
def skip(): return Skip(nn.Flatten(), nn.Linear(784, 10))
def cosine(): return nn.Sequential(nn.Flatten(), Cosine(784, 10))
def normed(): return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(784, 10)))
def tied():
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Linear(10, 10), nn.Linear(10, 10))
    model[3].weight = model[2].weight
    return model
def lazy(): return nn.Sequential(nn.Flatten(), nn.LazyLinear(20), nn.LazyLinear(10))
def frozen(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 20), nn.Linear(20, 10)).requires_grad_(False)
"""


def own_model(folder, name):
    (folder / "own.py").write_text(OWN_MODELS)
    return {"recipe": "one-shot", "model.name": f"{folder}/own.py:{name}", "data.samples_per_device": 20}


@pytest.mark.parametrize("name", ["relu", "skip", "cosine", "normed", "tied"])
def test_a_model_that_does_not_end_in_a_plain_linear_layer_is_refused(tmp_path, name):
    with pytest.raises(Refused, match="straight from its last"):
        prepare(load_experiment(None, own_model(tmp_path, name)), DRY_RUN)


@pytest.mark.parametrize("name", ["lazy", "frozen"])
def test_a_lazy_or_frozen_model_is_solved_and_loads_for_further_training(tmp_path, name):
    run = replay(tmp_path / "run", base=own_model(tmp_path, name))
    assert run.summary.final_accuracy > 0.5
    assert all(parameter.requires_grad for parameter in run.model().parameters())


def test_the_notes_name_a_model_or_strategy_that_gave_way():
    table = {"recipe": "one-shot", "notes": ["Mine."]}
    assert resolve(table).notes == ("Mine.",)
    notes = resolve(table | {"model": {"name": "cnn"}, "selection": {"strategy": "planned"}}).notes
    assert notes[1:] == (
        "One-shot runs the strategy one-turn in place of planned.",
        "One-shot runs the model random-features in place of cnn.",
    )


def test_a_comparison_warns_that_the_models_differ(tmp_path):
    found = lowtide.compare(
        None, {"rounds": 3}, vary={"recipe": ["plain", "one-shot"]}, out=tmp_path, train=False, workers=1
    )
    assert any("one-shot changes the model" in warning for warning in found.warnings)
