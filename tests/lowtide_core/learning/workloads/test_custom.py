"""A user's own workload: its isolation, its data, and what is refused."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from lowtide.advise.question import Question, answer
from lowtide_core.errors import Refused
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.learning.workloads import open_workload
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.processes import watchdog
from tests.support.learning.workloads import FIRST_LINE, resolve, run, write

PINNED = {"workload.macs": 1e6}


def trained(workload, device=0, round=0):
    return workload.train({"w": np.zeros(1)}, workload.context(round, device)).tensors["w"][0]


def test_no_device_finds_what_another_left_in_self_and_the_user_is_told(tmp_path):
    body = """
    built = []
    def __init__(self):
        self.calls = np.zeros(1)
        self.built.append(1)
    def train(self, model, context):
        self.calls += 1
        return lowtide.Update({"w": self.calls * len(self.built)}, 1)
    """
    resolved = resolve(write(tmp_path, body))
    assert [trained(resolved.workload, device) for device in (0, 1, 0)] == [1, 1, 1]
    assert any("self.calls" in warning and "context.state" in warning for warning in resolved.warnings)


def test_nor_what_it_left_in_a_global(tmp_path):
    body = """
    seen = []
    def train(self, model, context):
        self.seen.append(1)
        return lowtide.Update({"w": [len(self.seen)]}, 1)
    """
    resolved = resolve(write(tmp_path, body))
    assert [trained(resolved.workload, device) for device in (0, 1, 0)] == [1, 1, 1]
    assert any("global variable" in warning for warning in resolved.warnings)


def test_a_generator_in_self_draws_anew_for_each_device_and_round_and_repeats(tmp_path):
    body = """
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def train(self, model, context):
        return lowtide.Update({"w": self.rng.random(1)}, 1)
    """
    resolved = resolve(write(tmp_path, body))
    draws = [trained(resolved.workload, *place) for place in ((0, 0), (1, 0), (0, 1), (0, 0))]
    assert len(set(draws)) == 3 and draws[0] == draws[3] and not resolved.warnings


def test_a_trial_leaves_no_state_and_an_edit_has_no_effect(tmp_path):
    body = """
    def train(self, model, context):
        context.state["n"] = context.state.get("n", 0) + 1
        open(__file__, "w").write("broken(")
        return lowtide.Update({"w": [context.state["n"]]}, 1)
    """
    run(tmp_path / "out", write(tmp_path, body) | {"rounds": 3})
    assert load_file(tmp_path / "out/model.safetensors")["w"] == 3


def test_a_numpy_workload_never_imports_torch_and_one_that_does_so_late_is_seeded(tmp_path):
    script = f"""
import sys, lowtide
from lowtide_core.learning.isolation import isolating
lowtide.replay(settings={write(tmp_path)!r}, out="out", workers=1)
with isolating(7):
    import torch
print(torch.seeds)
"""
    (tmp_path / "torch.py").write_text("seeds = []\nmanual_seed = seeds.append")  # too little for any other use
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.stdout.strip() == "[7]", done.stderr


def returning(result, method="train"):
    return f"def {method}(self, model, context):\n    return {result}"


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        (returning("model"), {}, rf"train \(mine.py, line {FIRST_LINE}\) must return a lowtide.Update"),
        ("undefined", {}, rf"NameError.* at mine.py, line {FIRST_LINE}"),
        (returning("1 / 0"), {}, rf"mine.py, line {FIRST_LINE + 1} \(ZeroDivisionError"),
        (returning("lowtide.Update({'v': 0}, 1)"), {}, "unknown tensor 'v'"),
        (returning("lowtide.Update(model, 0)"), {}, "weight from train .* is 0"),
        (returning("0.5", "evaluate"), {}, "metrics from evaluate .* must be a dict"),
        (returning(r"{'a\nb': 1}", "evaluate"), {}, "one line"),
        (returning("{str(n): n for n in range(999)}", "evaluate"), {}, "over the limit"),
        ("pass", {"algorithm.name": "scaffold"}, "never calls context.step"),
        ("pass", {"selection.strategy": "oort"}, "train reports none"),
        ("pass", {"selection.strategy": "power-of-choice"}, "Define `probe"),
        ("pass", {"stop.loss": 0.1}, "method `evaluate"),
        ("pass", {"mode": "split"}, "cannot run in this mode"),
        ("pass", {"mode": "centralized"}, "cannot run in this mode"),
        ("pass", {"data.dataset": "/no/such/data"}, "no file or folder"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, body, settings, message):
    with pytest.raises(Refused, match=message):
        resolve(write(tmp_path, body) | PINNED | settings)


@pytest.mark.parametrize("strategy", ["power-of-choice", "cefl"])
def test_a_strategy_that_goes_by_loss_prefers_the_device_with_the_highest(tmp_path, strategy):
    body = """
    def train(self, model, context):
        return lowtide.Update(model, 1, self.probe(model, context))
    def probe(self, model, context):
        return {"loss": 100.0 if context.device == 1 else 0.01}
    """
    choice = {"selection.strategy": strategy, "selection.per_round": 1, "fleet.grids": [100]}
    summary = run(tmp_path / "out", write(tmp_path, body) | PINNED | choice)
    assert summary.selections["device-1"] == 2


def test_oorts_utility_follows_from_the_loss(tmp_path):
    settings = write(tmp_path, returning("lowtide.Update(model, 30, {'loss': 0.5})")) | {"selection.strategy": "oort"}
    workload = resolve(settings | PINNED).workload
    assert workload.train({"w": np.zeros(1)}, workload.context(0, 0)).metrics["utility"] == 15


def test_each_party_gets_its_own_entry_of_a_folder_and_otherwise_the_path(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("pi-10.csv", "pi-2.csv", "test.csv", "README.md"):
        (data / name).write_text(name)
    settings = write(tmp_path) | PINNED | {"data.dataset": str(data)}
    workload = resolve(settings).workload
    assert [workload.context(0, d).data.name for d in (0, 1, None)] == ["pi-2.csv", "pi-10.csv", "test.csv"]
    with pytest.raises(Refused, match=r"each of 2 devices, and the fleet has 3.*data\.dir"):
        resolve(settings | {"fleet.devices": 3})
    assert resolve({key: settings[key] for key in settings.keys() - {"fleet.devices"}}).experiment.fleet.devices == 2
    assert resolve(write(tmp_path) | PINNED | {"data.dir": str(data)}).workload.context(0, 1).data == data
    assert resolve(write(tmp_path) | PINNED).workload.context(0, 0).data is None
    before = workload.data_sha256()
    (data / "pi-2.csv").write_text("other")
    assert resolve(settings).workload.data_sha256() != before


def on_device(resolved, **files):
    config = resolved.config
    return open_workload(config.task_config.with_local_files(LocalFiles(**files)), config.model_spec).on_device(1)


def test_a_device_sizes_a_workload_that_the_coordinator_has_no_data_to_try(tmp_path):
    settings = write(tmp_path, returning("lowtide.Update(model, len(context.data.read_text()))"))
    resolved = resolve(settings, "testbed")
    assert any("could not be tried here" in warning for warning in resolved.warnings)
    (tmp_path / "own.txt").write_text("seven..")
    workload = on_device(resolved, workload=settings["workload.name"], data=str(tmp_path / "own.txt"))
    assert (workload.prepare(1), workload.work.origin) == (7, "calibrated")


@pytest.mark.parametrize(("initial", "part"), [("np.zeros(2)", "shapes"), ("np.ones(1)", "initial values")])
def test_a_device_with_another_model_is_refused_and_one_with_another_comment_is_not(tmp_path, initial, part):
    resolved = resolve(write(tmp_path) | PINNED, "testbed")
    on_device(resolved, workload=write(tmp_path, "pass  # a remark", "alike.py")["workload.name"])
    other = write(tmp_path, f"def initial(self, context):\n    return {{'w': {initial}}}", "other.py")
    with pytest.raises(Refused, match=part):
        on_device(resolved, workload=other["workload.name"])


@pytest.mark.parametrize("codec", ["half", "blocks:8", "rotated:4"])
def test_tensors_of_any_real_type_and_rank_pass_through_a_codec(tmp_path, codec):
    body = """
    def initial(self, context):
        return {f"{t}{s}": np.zeros(s, t) for t in ("f2", "f4", "f8", "i1", "u8", "?") for s in ((), (0,), (2, 3))}
    def train(self, model, context):
        return lowtide.Update({name: np.ones_like(tensor) for name, tensor in model.items()}, 1)
    """
    run(tmp_path / "out", write(tmp_path, body) | PINNED | {"compression.upload": codec, "rounds": 3})
    for name, tensor in load_file(tmp_path / "out/model.safetensors").items():
        assert tensor.dtype == name.partition("(")[0] and str(tensor.shape) in name
        assert np.allclose(tensor, 1, atol=0.1), name


@pytest.mark.parametrize("mode", ["fa-d", "cfa"])
def test_fractional_weights_weigh_the_average(tmp_path, mode):
    body = """
    def train(self, model, context):
        start = [8.0 * context.device] if context.round == 0 else model["w"]
        metrics = {f"m{n}": n or np.nan for n in range(99)}
        return lowtide.Update({"w": start}, [0.75, 0.25][context.device], metrics)
    """
    run(tmp_path / "out", write(tmp_path, body) | PINNED | {"mode": mode})
    assert load_file(tmp_path / "out/model.safetensors")["w"] == pytest.approx(2)


def test_advice_ranks_the_federated_modes_and_with_a_data_size_centralized_training_too(tmp_path):
    (experiment := tmp_path / "empty.toml").touch()
    for figures, modes in (({}, set()), ({"data_bytes": 1e6}, {"centralized"})):
        advice = answer(Question(str(experiment), write(tmp_path) | PINNED, figures, {})).advice
        assert {option.mode for option in advice.options} == {"fa", "fa-d", "cfa"} | modes


def test_a_step_restarts_the_timeout(monkeypatch):
    class Pipe(list):
        send = list.append

    monkeypatch.setattr(watchdog, "WATCHDOG", replace(watchdog.WATCHDOG, pipe=Pipe()))
    monkeypatch.setattr(watchdog, "_HEARTBEAT_S", -1)
    Context(0, 1).step({}, 0.1)
    assert len(watchdog.WATCHDOG.pipe) == 1


@pytest.mark.parametrize(("name", "more"), [("1.running_var", ""), ("s", "def buffers(self, model): return ['s']")])
def test_a_variance_passes_through_neither_a_codec_nor_the_servers_momentum(tmp_path, name, more):
    body = f"""
    def initial(self, context): return {{"w": np.zeros(2), "{name}": np.array([1.0, 50])}}
    def train(self, model, context): return lowtide.Update(model | {{"{name}": np.array([0.01, 40])}}, 1)
    {more}
    """
    run(tmp_path / "run", write(tmp_path, body) | PINNED | {"recipe": "frugal", "selection.strategy": "random"})
    assert load_file(tmp_path / "run/model.safetensors")[name] == pytest.approx([0.01, 40])


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("def evalute(self, model, context): return {}", {}, "evalute, which nothing calls. Did you mean evaluate"),
        (
            "def initial(self, c): return {'w': [0]}\ndef train(s, m, c): return lowtide.Update({'w': [0.4]}, 1)",
            {},
            "as floats",
        ),
        ("pass", {"workload.name": "mine:Mine"}, r"no workload 'mine:Mine'\. Write it as FILE\.py:NAME"),
        ("pass", {"training.proximal": 0.1}, "for the built-in trainer"),
    ],
)
def test_an_ordinary_mistake_is_refused_with_its_cure(tmp_path, body, more, message):
    with pytest.raises(Refused, match=message):
        resolve(write(tmp_path, body) | PINNED | more)


def test_settings_that_a_workload_never_sees_are_named(tmp_path):
    settings = write(tmp_path) | PINNED
    (warning,) = resolve(settings | {"training.epochs": 2, "data.partition": "dirichlet"}).warnings
    assert "reads data.partition, training.epochs." in warning and not resolve(settings).warnings


def test_a_device_that_proves_larger_than_the_trials_is_late_in_its_first_round(tmp_path):
    settings = write(tmp_path, "def train(s, m, c): return lowtide.Update(m, 1 + 10**5 * c.device)")
    summary = run(tmp_path / "run", settings | {"workload.macs": 1e9, "timing.deadline": "60s", "rounds": 1})
    assert summary.flagged_rounds["late"] == 1
