"""The built-in trainer on regressions, tokens, dicts of inputs, and users' losses and metrics."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn

from lowtide_core.data.examples import Examples, LazyExamples, Scale
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from lowtide_core.learning.backends.torch.behaviour import difference, observe
from lowtide_core.learning.backends.torch.model import TorchModel, exclusive
from lowtide_core.learning.backends.torch.trainer import ModuleNetwork
from lowtide_core.learning.backends.torch.training.losses import Loss
from lowtide_core.learning.settings import LocalFiles, TaskConfig, Training
from lowtide_core.learning.trainer import batching, loops
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.learning.workloads.interface import Context
from lowtide_core.runtime.policy import REPLAY, TESTBED
from tests.support import run_tiny, tiny

OWN = """
import torch
from os import system
from torch import nn

def absolute(outputs, targets): return (outputs - targets).abs().mean()
def squeezed(outputs, targets): return (outputs.squeeze(-1) - targets).abs().mean()
def by_torch(outputs, targets): return nn.functional.l1_loss(outputs.view(-1), targets)
def detached(outputs, targets): return absolute(outputs.detach(), targets)
def worst(outputs, targets): return (outputs - targets).abs().max()
def double(shape, classes): return nn.Linear(shape[0], classes).double()
def sized(width): return nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
def tagger(shape, classes): return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, classes))
"""


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.words, self.out, self.run = nn.Embedding(256, 5), nn.Linear(5, 5), run

    def forward(self, x):
        return self.run(self, x)


class Masked(Net):
    def forward(self, ids, mask):
        return SimpleNamespace(logits=self.out((self.words(ids) * mask[..., None]).sum(1)))


def model_for(module, examples, task="classification", classes=5):
    info = examples.info(classes)
    with exclusive(0):
        return TorchModel(module, info.shape, classes, torch.device("cpu"), inputs=info.inputs, task=task)


def scored(module, examples, task="classification", classes=5, metrics=(), scale=None):
    config = TaskConfig(0, 1, Data(task=task, target_scale=scale), training=Training(metrics=metrics))
    return loops.evaluate(ModuleNetwork(model_for(module, examples, task, classes), config), examples)


def identity(width):
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


@pytest.fixture
def amounts(tmp_path, rng):
    x = rng.normal(size=(400, 3)).astype("f4")
    np.savez(tmp_path / "amounts.npz", x=x, y=x @ [1, -2, 0.5])
    return {"data.dataset": str(tmp_path / "amounts.npz"), "data.partition": "iid"}


def test_regression_metrics_equal_scikit_learns_in_the_users_unit(rng):
    guess, truth = rng.normal(size=(2, 2500, 2)).astype("f4")  # three batches, the last one short
    scale = Scale((100, -5), (30, 2))
    found = scored(identity(2), Examples(guess, truth), "regression", 2, ("r2", "mae", "mse", "rmse"), scale)
    pair = truth * [30, 2] + [100, -5], guess * [30, 2] + [100, -5]
    mse = sklearn.mean_squared_error(*pair)
    expected = {"r2": sklearn.r2_score(*pair), "mae": sklearn.mean_absolute_error(*pair), "mse": mse, "rmse": mse**0.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["loss"] == pytest.approx(mse) and "accuracy" not in found


def test_macro_f1_equals_scikit_learns_with_a_class_that_is_only_predicted_and_one_that_is_absent(rng):
    scores, labels = rng.normal(size=(2500, 5)).astype("f4") - np.float32([0, 0, 99, 0, 0]), rng.choice([0, 1, 3], 2500)
    found = scored(identity(5), Examples(scores, labels), metrics=("macro-f1",))
    assert found["macro-f1"] == pytest.approx(sklearn.f1_score(labels, scores.argmax(1), average="macro"))
    assert found["accuracy"] == sklearn.accuracy_score(labels, scores.argmax(1))


def test_perplexity_is_over_the_counted_tokens_and_few_scores_are_held_at_once(rng, monkeypatch):
    monkeypatch.setattr(batching, "_EVALUATION_SCORES", 40_000)
    ids, labels = rng.integers(9, size=(2, 12, 16))
    labels[:9, 3:] = -100
    module, sizes = nn.Embedding(9, 500), []
    module.register_forward_hook(lambda *call: sizes.append(call[-1].numel()))
    found = scored(module, Examples(ids, labels), "tokens", 9)
    chances = module.weight.detach().double().log_softmax(1).numpy()[ids, labels][labels >= 0]
    assert found["perplexity"] == pytest.approx(math.exp(-chances.mean()), rel=1e-4)
    assert max(sizes) <= 40_000


@pytest.mark.parametrize(
    ("dtype", "run", "expected"),
    [
        ("i8", lambda net, x: net.words(x).mean(1), 200),
        ("u1", lambda net, x: net.words(x).mean(1), 200),
        ("u1", lambda net, x: net.words(x.long()).mean(1), 200),
        ("u1", lambda net, x: net.out(nn.functional.one_hot(x.long() % 5, 5).float().mean(1)), 200),
        ("i8", lambda net, x: net.out(x), 200.0),
        ("u1", lambda net, x: net.out(x), 200 / 255),
        ("u1", lambda net, x: net.words((x * 255).long()).mean(1), 200 / 255),
        ("u1", lambda net, x: net.out(x.float()) + net.words(torch.arange(3)).sum(0), 200 / 255),
    ],
)
def test_whole_numbers_are_ids_only_where_the_model_looks_them_up(dtype, run, expected):
    examples, module, seen = Examples(np.full((2, 5), 200, dtype), np.arange(2)), Net(run), []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0].item()))
    scored(module, examples)
    assert seen[-1] == pytest.approx(expected) and type(seen[-1]) is type(expected)


@pytest.mark.parametrize(
    "build", [lambda: Masked(None), lambda: Net(lambda n, x: {"logits": n.words(x["ids"]).sum(1)})]
)
def test_a_dict_of_inputs_trains_is_counted_and_is_compared_between_machines(build, rng):
    ids = rng.integers(5, size=(40, 1))
    examples = Examples({"ids": ids.astype("i4"), "mask": np.ones((40, 1), bool), "unused": ids}, ids[:, 0])
    with exclusive(0):
        model, other = model_for(build(), examples), model_for(build(), examples)
        loops.train(ModuleNetwork(model), examples, Training(epochs=10, learning_rate=0.5), Context(0, 1))
    assert loops.evaluate(ModuleNetwork(model), examples)["accuracy"] == 1 and not model.step.assumed
    behaviour = observe(lambda: model)
    assert not difference(lambda: other, behaviour)
    other.module.words.register_forward_hook(lambda *call: -call[-1])
    assert "what it computes" in difference(lambda: other, behaviour)


def test_lazy_examples_are_read_anew_in_each_epoch():
    whole, read = Examples(np.ones((6, 5), "f4"), np.arange(6) % 5), []
    lazy = LazyExamples(whole.inputs[:0], whole.labels, fetch=lambda r: read.extend(r) or whole[r], rows=np.arange(6))
    loops.train(ModuleNetwork(model_for(identity(5), whole)), lazy, Training(epochs=3), Context(0, 1))
    assert sorted(read) == sorted([*range(6)] * 3)


def trained(settings):
    workload = build_workload(tiny(settings).task_config, REPLAY)
    model = workload.train(workload.initial(workload.context()), workload.context(0, 0)).tensors
    return model, workload.evaluate(model, workload.context())


@pytest.mark.parametrize("name", ["absolute", "squeezed", "by_torch"])
def test_a_users_absolute_error_trains_as_the_built_in_one(amounts, own, name):
    settings = amounts | {"training.metrics": ["mae", f"{own}:{name}", f"{own}:worst"]}
    (expected, _), (model, found) = (trained(settings | {"training.loss": loss}) for loss in ("mae", f"{own}:{name}"))
    np.testing.assert_allclose(model["1.weight"], expected["1.weight"], atol=1e-6)
    assert found["loss"] == pytest.approx(found["mae"]) == found[name] and found["worst"] > 2 * found["mae"]


def test_a_regression_that_no_setting_announces_gets_its_own_default_rate(amounts):
    configs = (tiny(amounts | given).task_config for given in ({}, {"training.learning_rate": 0.1}))
    assert [build_workload(config, REPLAY).config.training.learning_rate for config in configs] == [0.01, 0.1]


def test_a_device_takes_the_loss_from_its_own_file_and_needs_no_metric(amounts, own):
    settings = amounts | {"training.loss": f"{own}:absolute", "training.metrics": [f"{own}:worst"]}
    workload = build_workload(tiny(settings).task_config, TESTBED)
    sent = workload.config.for_devices()
    assert "own.py" not in repr(sent) and "worst" not in repr(sent)
    assert "--model FILE.py, whose file defines absolute" in sent.with_local_files(LocalFiles()).why_no_code()
    device = open_workload(sent.with_local_files(LocalFiles(model=str(own))), workload.spec)
    device = device.with_partition(workload.export_partition(0))
    updates = [each.train(workload.initial(workload.context()), each.context(0, 0)) for each in (workload, device)]
    np.testing.assert_array_equal(*(update.tensors["1.weight"] for update in updates))


def test_a_name_from_the_network_cannot_reach_what_the_devices_file_imports(own):
    config = TaskConfig(0, 1, training=Training(loss="/elsewhere/theirs.py:system"))
    with pytest.raises(Refused, match=r"own\.py:system must be defined in that file"):
        Loss.of(config.with_local_files(LocalFiles(model=str(own))), torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"training.loss": "maee"}, "Did you mean 'mae'"),
        ({"training.loss": "{own}:detached"}, "has no gradient"),
        ({"training.metrics": "{own}:missing"}, "defines no 'missing'"),
        ({"training.metrics": "accuracy"}, "regression, which has no accuracy"),
        ({"model.args.width": 3}, "It takes hidden"),
        ({"mode": "split", "training.optimizer": "lbfgs"}, "needs the whole model"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(amounts, own, tmp_path, settings, cause):
    settings = {key: value.format(own=own) if isinstance(value, str) else value for key, value in settings.items()}
    with pytest.raises(Refused, match=cause):
        run_tiny(tmp_path / "run", amounts | settings)


def test_token_labels_of_another_length_than_the_scores_are_refused(amounts, own, rng):
    np.savez(amounts["data.dataset"], x=rng.integers(9, size=(400, 4)), y=rng.integers(9, size=(400, 3)))
    with pytest.raises(Refused, match=r"shape \(3, 9\) for each, and not \(4, 9\)"):
        trained(amounts | {"model.name": f"{own}:tagger", "data.task": "tokens"})


def test_models_take_arguments(amounts, own):
    assert trained(amounts | {"model.args.hidden": [7]})[0]["3.weight"].shape == (1, 7)
    assert trained(amounts | {"model.name": f"{own}:sized", "model.args.width": 6})[0]["1.weight"].shape == (1, 6)


@pytest.mark.parametrize("mode", ["fa-d", "centralized"])
def test_a_float64_regression_is_learnt(amounts, own, tmp_path, mode):
    settings = {"mode": mode, "model.name": f"{own}:double", "training.learning_rate": 0.2, "rounds": 3}
    assert run_tiny(tmp_path / "run", amounts | settings | {"training.epochs": 2}).metrics["mae"] < 0.01


@pytest.mark.parametrize("task", ["regression", "tokens"])
def test_split_learning_gives_the_unsplit_model(amounts, own, tmp_path, rng, task):
    settings = amounts | {"rounds": 3, "model.name": f"{own}:sized", "model.args.width": 4, "training.loss": "mae"}
    if task == "tokens":
        ids = rng.integers(9, size=(400, 4))
        np.savez(amounts["data.dataset"], x=ids, y=np.where(ids, ids, -100))
        settings = amounts | {"rounds": 3, "model.name": f"{own}:tagger", "data.task": task}
    settings |= {"selection.strategy": "round-robin", "training.warmup_rounds": 2}
    whole = run_tiny(tmp_path / "whole", settings)
    split = run_tiny(tmp_path / "split", settings | {"mode": "split", "split.cut": 1})
    assert split.model_sha256 == whole.model_sha256


def test_a_device_is_scored_on_test_examples_of_its_own_labels():
    workload = build_workload(tiny({"data.partition": "labels", "data.labels_per_device": 2}).task_config, REPLAY)
    model, labels = workload.initial(workload.context()), workload.partitions.partition(1, 0).labels
    always = model | {"5.bias": 1e3 * np.eye(10, dtype="f4")[labels[0]]}
    found = workload.evaluate_locally(always, workload.context(0, 1))
    assert found["accuracy"] == pytest.approx((labels == labels[0]).mean(), abs=0.01) and found["samples"] <= 500


def test_token_ids_are_the_first_argument_of_a_model_that_names_them_otherwise(rng):
    class Takes(Net):
        def forward(self, x, attention_mask):
            return self.words(x) * attention_mask[..., None]

    class Needs(Net):
        def forward(self, x, lengths):
            return self.words(x)

    ids, mask = rng.integers(5, size=(2, 4, 3))
    examples = Examples({"input_ids": ids, "attention_mask": mask}, ids)
    for module, factor in ((Net(lambda net, x: net.words(x)), 1), (Takes(None), mask[..., None])):
        model = model_for(module, examples, "tokens")
        found = model.scores(model.feed.tensors(examples.inputs)).detach()
        np.testing.assert_allclose(found, module.words.weight.detach().numpy()[ids] * factor, rtol=1e-6)
    with pytest.raises(Refused, match=r"forward\(self, input_ids, attention_mask\)"):
        model_for(Needs(None), examples, "tokens")
