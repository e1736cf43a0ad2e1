"""Users' models that draw numbers, keep state, hold odd buffers, or differ between two machines."""

import random

import numpy as np
import pytest
import safetensors.numpy

from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from lowtide_core.learning.settings import LocalFiles, Model, TaskConfig, Training
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.protocol import records
from lowtide_core.runtime.policy import TESTBED
from tests.support import run_tiny

SOURCE = """
import itertools, random
import numpy as np, torch
from torch import nn
{top}
class Net(nn.Module):
    shared = []
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.out = nn.BatchNorm1d(784), nn.Dropout(), nn.Linear(784, 10)
        {init}
    def forward(self, x):
        x = x.flatten(1)
        {forward}
        return self.out(self.drop(self.norm(x)))
    {methods}
def build():
    return Net()
def blocks():
    return nn.Sequential(Net(), nn.Linear(10, 10))
"""


def model_file(path, top="", init="pass", forward="pass", methods=""):
    path.write_text(SOURCE.format(top=top, init=init, forward=forward, methods=methods))
    return str(path)


def workload_of(model):
    return build_workload(TaskConfig(0, 2, Data(samples_per_device=20), Model(model), Training(epochs=1)), TESTBED)


def trained(workload, device):
    update = workload.train(workload.initial(workload.context()), workload.context(0, device))
    return update.tensors["out.weight"].tobytes()


def join(coordinator, model):
    spec = records.unpack(records.pack(coordinator.spec), type(coordinator.spec))
    open_workload(coordinator.config.with_local_files(LocalFiles(model)), spec).check_own_copy()


UNREPEATABLE = {
    "random": {"forward": "x = x + random.random() * x.flip(1)"},
    "numpy": {"forward": "x = x + float(np.random.rand()) * x.flip(1)"},
    "unseeded generators": {
        "init": "self.a, self.b = np.random.default_rng(), random.Random()",
        "forward": "x = x + float(self.a.random() + self.b.random()) * x.flip(1)",
    },
    "drawn on import": {"top": "MASK = torch.rand(784) > float(np.random.rand())", "forward": "x = x * MASK"},
    "attribute": {"init": "self.calls = 0", "forward": "self.calls += 1; x = x.roll(self.calls, 1)"},
    "iterator": {"init": "self.calls = (i for i in itertools.count())", "forward": "x = x.roll(next(self.calls), 1)"},
    "class attribute": {"forward": "self.shared.append(1); x = x.roll(len(self.shared), 1)"},
    "global": {"top": "CALLS = [0]", "forward": "CALLS[0] += 1; x = x.roll(CALLS[0], 1)"},
    "unsaved buffer": {
        "init": "self.register_buffer('seen', torch.zeros(784), persistent=False)",
        "forward": "self.seen += x.mean(0); x = x * self.seen",
    },
    "frozen weight": {
        "init": "self.seen = nn.Parameter(torch.zeros(784), requires_grad=False)",
        "forward": "self.seen.data.add_(x.mean(0)); x = x * self.seen",
    },
}


@pytest.mark.parametrize("parts", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_a_training_does_not_depend_on_what_the_process_did_before(tmp_path, parts):
    model = model_file(tmp_path / "model.py", **parts)
    alone, shared = trained(workload_of(model_file(tmp_path / "copy.py", **parts)), 1), workload_of(model)
    random.random(), np.random.rand(), trained(shared, 0)
    assert trained(shared, 1) == alone
    join(shared, model)


def test_workers_do_not_change_the_model(tmp_path):
    model = model_file(tmp_path / "model.py", **UNREPEATABLE["unseeded generators"])
    runs = [run_tiny(tmp_path / str(n), {"model.name": model, "rounds": 2}, workers=n) for n in (1, 2)]
    assert runs[0].model_sha256 == runs[1].model_sha256


def test_each_batch_of_a_split_training_has_draws_of_its_own(tmp_path):
    model = model_file(tmp_path / "model.py", forward="return torch.full((len(x), 10), random.random())")
    workload = workload_of(f"{model}:blocks")
    cut, context = workload.cuts()[0], workload.context(0, 0)

    def last_activations():
        head = workload.open_head(cut, workload.initial(context), context)
        return [head.advance(reply)[-4:] for reply in (b"", bytes(cut.down_bytes(10)))]

    first, second = last_activations()
    assert first != second and last_activations() == [first, second]


def test_training_leaves_the_callers_generators_alone(tmp_path):
    workload = workload_of(model_file(tmp_path / "model.py", **UNREPEATABLE["numpy"]))
    before = random.getstate(), np.random.get_state()[1].tolist()
    trained(workload, 0)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    draws = []
    for _ in range(2):
        random.seed(0)
        draws.append((np.random.default_rng().random(), random.Random().random()))
    random.setstate(before[0])
    assert draws[0][0] != draws[1][0] and draws[0][1] != draws[1][1]


def test_a_model_that_keeps_nothing_is_built_once(tmp_path):
    workload = workload_of(model_file(tmp_path / "model.py", init="self.rnn = nn.LSTM(2, 2)"))
    built = workload.torch_model()
    trained(workload, 0)
    assert workload.torch_model() is built


def test_a_file_that_is_edited_during_a_run_has_no_effect(tmp_path):
    workload = workload_of(model_file(tmp_path / "model.py", **UNREPEATABLE["attribute"]))
    before = trained(workload, 0)
    model_file(tmp_path / "model.py")
    assert trained(workload, 0) == before


HIDDEN = "self.register_buffer('mask', torch.tensor(np.random.default_rng({}).random(784)).float(), persistent=False)"
FROZEN = "self.base = nn.Parameter(torch.full([9], {}), requires_grad=False)"


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({}, {"forward": "x = x.flip(1)"}, "in what it computes:"),
        ({}, {"forward": "x = x * 255"}, "in what it computes:"),
        ({}, {"forward": "x = 1 - x if self.training else x"}, "while training"),
        (
            {"init": "self.out.weight.data.zero_()"},
            {"init": "self.out.weight.data.zero_()", "forward": "x = -x"},
            "computes",
        ),
        (
            {"init": HIDDEN.format(1), "forward": "x = x * self.mask"},
            {"init": HIDDEN.format(2), "forward": "x = x * self.mask"},
            "computes",
        ),
        ({"init": FROZEN.format(1.0)}, {"init": FROZEN.format(1.01)}, "in its frozen values"),
        ({}, {"init": "self.norm = nn.LayerNorm(784)"}, "in its layers"),
    ],
)
def test_a_device_whose_model_behaves_differently_is_refused_before_it_trains(tmp_path, ours, theirs, cause):
    coordinator = workload_of(model_file(tmp_path / "ours.py", **ours))
    with pytest.raises(Refused, match=cause):
        join(coordinator, model_file(tmp_path / "theirs.py", **theirs))


NOISY = "x = nn.functional.dropout(x, 0.02)"
CHAOTIC = "for _ in range(40): x = 3.9 * x * (1 - x)"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"forward": "x = (x.double() / 3).float() * 3"}),
        ({}, {"init": "self.out.reset_parameters()"}),
        ({"init": FROZEN.format(1.0)}, {"init": FROZEN.format(1.0000002)}),
        ({"forward": NOISY}, {"forward": f"torch.rand(1); {NOISY}"}),
        ({"forward": CHAOTIC}, {"forward": f"x = x * 1.0000002\n        {CHAOTIC}"}),
    ],
    ids=["rounding", "initial weights", "frozen rounding", "random stream", "chaotic"],
)
def test_what_differs_between_processors_and_versions_raises_no_alarm(tmp_path, ours, theirs):
    coordinator = workload_of(model_file(tmp_path / "ours.py", **ours))
    join(coordinator, model_file(tmp_path / "theirs.py", **theirs))
    with pytest.raises(Refused, match="layers"):
        join(coordinator, model_file(tmp_path / "other.py", init="self.more = nn.ReLU()"))


def test_constants_that_cannot_be_averaged_and_extra_state_stay_at_home(tmp_path):
    init = (
        "self.register_buffer('mask', torch.tensor([0, -torch.inf])); self.register_buffer('turn', torch.tensor([1j]))"
    )
    methods = "get_extra_state, set_extra_state = lambda self: {'version': 2}, lambda self, state: None"
    model = model_file(tmp_path / "model.py", init=init, forward="x = x * self.mask.exp().sum()", methods=methods)
    assert run_tiny(tmp_path / "run", {"model.name": model, "rounds": 1}).final_accuracy > 0.2
    saved = safetensors.numpy.load_file(tmp_path / "run" / "model.safetensors")
    assert (saved["mask"].tolist(), saved["turn"].tolist()) == ([0, -np.inf], [1j])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"init": "self.out.bias.data[0] = -torch.inf"}, "out.bias must start as finite"),
        ({"init": "self.words = nn.Embedding(2, 2)", "forward": "self.words(x)"}, r"x\.long\(\)"),
        (
            {
                "init": "self.register_buffer('low', torch.tensor(torch.inf))",
                "forward": "if self.training: self.low = x.min()",
            },
            "buffer low changes in training",
        ),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(tmp_path, parts, cause):
    with pytest.raises(Refused, match=cause):
        trained(workload_of(model_file(tmp_path / "model.py", **parts)), 0)
