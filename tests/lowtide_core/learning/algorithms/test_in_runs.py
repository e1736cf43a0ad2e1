import textwrap

import pytest

import lowtide
from lowtide.config.experiment_file import load_experiment
from lowtide_core.learning.algorithms import support
from tests.lowtide_core.learning.algorithms.test_known_answers import OPTIMUM, QUADRATIC, UNLIKE, replay, w_of
from tests.support import ROOT, TINY, run_tiny
from tests.support.simulation import ROUNDS, Faults, World

FEDDYN = ROOT / "examples/algorithm"
TWO_LABELS = TINY | {"data.partition": "labels", "selection.strategy": "round-robin", "selection.per_round": 3}


def rule(folder, body):
    source = "import lowtide, numpy as np\nclass Rule(lowtide.FedAvg):\n" + textwrap.indent(textwrap.dedent(body), " ")
    (folder / "rule.py").write_text(source)
    return f"{folder / 'rule.py'}:Rule"


def test_a_users_algorithm_gets_its_arguments_extras_and_state_on_both_sides(tmp_path):
    body = """
        def __init__(self, start):
            self.start = start
        def broadcast(self, model, context):
            return {"total": context.state["total"]} if context.state else {}
        def local(self, model, extras, train, context):
            context.state["turns"] = context.state.get("turns", self.start) + 1
            return lowtide.Update(model, 0.25, {"loss": 2}, {"n": context.state["turns"] + extras.get("total", 0)})
        def aggregate(self, model, updates, context):
            assert [(u.device, u.weight, u.metrics) for u in updates] == [(n, 0.25, {"loss": 2}) for n in range(4)]
            context.state["total"] = sum(update.extras["n"] for update in updates)
            model["w"] += context.state["total"]
            return model
    """
    totals = 4 * 11, 4 * (12 + 44), 4 * (13 + 224)
    assert w_of(replay(tmp_path, rule(tmp_path, body), {}, 3, algorithm__args={"start": 10})) == sum(totals)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("return {}", "lacks 'w'"),
        ("return {'w': np.zeros(2)}", r"in the shape \(2,\)"),
        ("return {'w': np.array([np.nan])}", "NaN or infinity"),
        ("model['w'] = 1", "must be a dict of NumPy arrays, and is a NoneType"),
        ("return model['v']", "rule.py, line 4 .KeyError"),
        ("self.velocity = 1; return model", "self.velocity.*context.state"),
        ("context.state['seen'] = {1}; return model", "context.state, 'seen' is a set"),
    ],
)
def test_a_fault_in_aggregate_stops_the_run_with_its_cause(tmp_path, statement, message):
    with pytest.raises(lowtide.Failed, match=message):
        replay(tmp_path, rule(tmp_path, f"def aggregate(self, model, updates, context):\n {statement}"), {}, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.name": "scafold"}, "Did you mean 'scaffold'"),
        ({"algorithm.name": "scaffold", "training.optimizer": "adam"}, "steps of SGD"),
        ({"algorithm.name": "scaffold", "mode": "fa"}, "cannot run in the mode fa"),
        ({"algorithm.name": "fedper", "mode": "split"}, "only a part of the model"),
        ({"algorithm.name": "median", "mode": "cfa", "selection.per_round": 3}, "no server merges"),
        ({"algorithm.name": "median"}, "is their mean"),
        ({"algorithm.name": "krum", "algorithm.args.byzantine": 3}, "needs 9 updates"),
        (
            {"algorithm.name": "krum", "algorithm.args.f": 3},
            "algorithm.args: Unknown key 'f'. Choose from: byzantine, keep",
        ),
        ({"algorithm.args.fraction": 0.1}, "algorithm.args does not fit FedAvg"),
        ({"algorithm.name": "fedbn"}, "this model has none"),
        ({"algorithm.name": "fedper", "algorithm.args.layers": 3}, "3 of the model's 3"),
        ({"algorithm.name": "fedper", "data.validation": 0.1, "stop.loss": 1}, "none to validate"),
        ({"selection.args.rest": 2}, "selection.args does not fit"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, settings, message):
    with pytest.raises(lowtide.Refused, match=message):
        lowtide.replay(settings=TINY | settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_scaffold_works_through_compression(tmp_path):
    result = replay(tmp_path, "scaffold", UNLIKE, 30, compression__upload="half", compression__download="half")
    assert w_of(result) == pytest.approx(OPTIMUM, abs=2e-3)


@pytest.mark.parametrize(("algorithm", "share"), [("scaffold", 2), ("fedper", 1 - 2010 / 199_210)])
def test_a_dry_run_counts_what_the_algorithm_really_sends(tmp_path, algorithm, share):
    def bytes_of(name, train):
        out = tmp_path / f"{name}-{train}"
        return lowtide.replay(settings=TINY | {"algorithm.name": name}, out=out, train=train, workers=1).summary.bytes

    real, dry, plain = bytes_of(algorithm, True), bytes_of(algorithm, False), bytes_of("fedavg", False)
    for way in ("up", "down"):
        assert real[way] == pytest.approx(dry[way], rel=1e-3) == pytest.approx(share * plain[way], rel=4e-3)


def test_personal_layers_beat_one_model_on_devices_with_two_labels_each(tmp_path):
    shared, personal = (
        lowtide.replay(
            settings=TWO_LABELS | {"algorithm.name": name, "training.epochs": 3}, out=tmp_path / name, workers=1
        )
        for name in ("fedavg", "fedper")
    )
    assert personal.summary.final_accuracy > shared.summary.final_accuracy + 0.25


def test_a_personal_tensor_stays_on_its_device_from_round_to_round(tmp_path):
    (tmp_path / "adding.py").write_text(
        "import lowtide\n"
        "class Adding(lowtide.Workload):\n"
        " def initial(self, context): return {'base': 0.0, 'head': 10.0}\n"
        " def train(self, model, context): return lowtide.Update({n: t + context.device for n, t in model.items()}, 1)"
    )
    result = replay(tmp_path, "fedper", {}, 3, workload__name=f"{tmp_path / 'adding.py'}:Adding")
    assert [result.weights(n) for n in range(4)] == [{"base": 3 * 1.5, "head": 10 + 3 * n} for n in range(4)]


def test_a_strategy_takes_arguments(tmp_path):
    (tmp_path / "pick.py").write_text("def fixed(fleet, devices):\n return devices")
    settings = TINY | {"selection.strategy": f"{tmp_path / 'pick.py'}:fixed", "selection.args.devices": [1, 4]}
    rounds = lowtide.replay(settings=settings, out=tmp_path / "run", train=False).rounds
    assert {round.devices for round in rounds} == {("device-1", "device-4")}


def test_the_example_learns_in_under_forty_lines(tmp_path):
    assert sum(len(path.read_text().splitlines()) for path in FEDDYN.glob("*.*")) < 40
    result = lowtide.replay(FEDDYN / "experiment.toml", {"rounds": 6, "training.epochs": 2}, out=tmp_path, workers=1)
    assert result.summary.final_accuracy > 0.5


def test_the_state_of_both_sides_stays_in_step_through_crashes_and_missed_deadlines(tmp_path):
    body = """
        def local(self, model, extras, train, context):
            context.state["merged"] = context.state.get("merged", 0) + 1
            return lowtide.Update(train(model).tensors, 10, extras=dict(context.state))
        def aggregate(self, model, updates, context):
            counts = context.state.setdefault("counts", np.zeros(context.devices))
            for update in updates:
                counts[update.device] += 1
                assert update.extras["merged"] == counts[update.device]
            return super().aggregate(model, updates, context)
    """
    settings, unmerged = {"algorithm.name": rule(tmp_path, body), "timing.quorum": 1, "timing.deadline": "2m"}, 0
    for seed in range(4):
        (folder := tmp_path / str(seed)).mkdir()
        world = World(folder, "fa-d", "random", Faults(0.1, 0.05, 3, 12, 300), seed, settings).start().run()
        unmerged += sum(not round.merged for round in world.store.rounds())
        world.store.close()
    assert 0 < unmerged < 4 * ROUNDS / 2


CLIPPING = """
    def aggregate(self, model, updates, context):
        for update in updates:
            {}
        return super().aggregate(model, updates, context)
"""


@pytest.mark.parametrize("statement", ["update.tensors['w'][:] = 7", "update.tensors['w'] = np.array([7.0])"])
def test_a_change_to_the_updates_holds_or_raises_where_they_are_too_large_to_keep(tmp_path, monkeypatch, statement):
    name = rule(tmp_path, CLIPPING.format(statement))
    assert w_of(replay(tmp_path, name, {}, 1)) == 7
    monkeypatch.setattr(support, "_MAX_HELD_BYTES", 0)
    settings = {"workload.name": QUADRATIC, "workload.macs": 1, "algorithm.name": name}
    with pytest.raises(lowtide.Failed, match=r"read-only|does not support item assignment"):
        run_tiny(tmp_path / "large", settings)


def test_a_correction_that_the_workload_drops_and_a_misspelt_method_are_named(tmp_path):
    body = "def local(self, model, extras, train, context):\n context.steps.correction = {'v': 1}\n return train(model)"
    with pytest.raises(lowtide.Refused, match=r"through context\.step"):
        replay(tmp_path, rule(tmp_path, body), {}, 1)
    with pytest.raises(lowtide.Refused, match="Did you mean aggregate"):
        replay(tmp_path, rule(tmp_path, "def agregate(self, model, updates, context): ..."), {}, 1)


def test_a_built_in_baseline_is_not_given_the_arguments_of_the_files_algorithm():
    assert load_experiment(FEDDYN / "experiment.toml", {"algorithm.name": "fedavg"}).algorithm.args == {}
    assert load_experiment(FEDDYN / "experiment.toml", {"algorithm.name": "v2.py:New"}).algorithm.args == {"alpha": 0.1}
