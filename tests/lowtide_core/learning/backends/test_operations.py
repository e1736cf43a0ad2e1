"""Expected counts are closed forms. A product costs as much again for each of its factors that needs a gradient."""

import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lowtide_core.accounting.cost import TrainingStep
from lowtide_core.learning.backends.torch.model import TorchModel
from lowtide_core.learning.backends.torch.split.cut_points import find_cuts


class Net(nn.Module):
    """Its forward pass is `run(net, inputs)`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, inputs):
        return self.run(self, inputs)


def spec_of(module, *shape):
    return TorchModel(module, shape, 2, torch.device("cpu")).spec(0)


def two_layers(run=lambda net, x: net.head(net.base(x)), *, frozen=False):
    return Net(run, base=nn.Linear(100, 50, bias=False).requires_grad_(not frozen), head=nn.Linear(50, 2, bias=False))


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
@pytest.mark.parametrize("length", [7, 28])
def test_a_recurrent_layer_counts_at_every_position(kind, gates, length):
    spec = spec_of(Net(lambda net, x: net.rnn(x)[0][:, -1], rnn=kind(28, 64, batch_first=True)), length, 28)
    fed, recurrent = gates * 64 * 28, gates * 64 * 64
    assert spec.macs == length * (fed + recurrent)
    assert spec.step.sample_macs == length * (2 * fed + 3 * recurrent) - recurrent  # the first state is a constant


@pytest.mark.parametrize("length", [16, 128])
@pytest.mark.parametrize("dropout", [0.0, 0.1])  # torch fuses attention only without it
def test_attention_grows_with_the_square_of_the_length(length, dropout):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)
    words = nn.Embedding(100_000, 32)
    spec = spec_of(Net(lambda net, x: net.layer(net.words(x.long())).mean(1), words=words, layer=layer), length)
    forward = length * (4 * 32 * 32 + 2 * 32 * 64) + 2 * length * length * 32
    assert (spec.macs, spec.step.sample_macs) == (forward, 3 * forward)
    assert spec.step.update_macs > 100_000 * 32  # the table costs only in the optimiser's step


def test_a_frozen_base_costs_its_forward_pass_alone():
    assert spec_of(two_layers(), 100).step == TrainingStep(2 * 5000 + 3 * 100, 0, 5100)
    spec = spec_of(two_layers(frozen=True), 100)
    assert (spec.step, spec.frozen_bytes) == (TrainingStep(5000 + 2 * 100, 0, 100, frozen=True), 4 * 5000)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_base_that_runs_without_gradients_counts_as_frozen(mode):
    def run(net, inputs):
        with mode():
            features = net.base(inputs)
        return net.head(features.clone())

    assert spec_of(two_layers(run), 100).step == TrainingStep(5000 + 2 * 100, 0, 100, frozen=True)


def test_a_frozen_base_may_be_bfloat16():
    net = two_layers(lambda net, x: net.head(net.base(x.bfloat16()).float()), frozen=True)
    net.base.bfloat16()
    assert spec_of(net, 100).frozen_bytes == 2 * 5000


def low_rank(run):
    net = two_layers(run).requires_grad_(False)
    net.down, net.up = nn.Linear(100, 4, bias=False), nn.Linear(4, 50, bias=False)
    return spec_of(net, 100).step


def test_lora_passes_gradients_through_frozen_layers_but_computes_none_for_them():
    step = low_rank(lambda net, x: net.head(net.base(x) + net.up(net.down(x))))
    assert step == TrainingStep(5000 + 2 * 400 + 3 * 200 + 2 * 100, 0, 600, frozen=True)


def test_a_product_of_weights_counts_once_for_the_batch():
    step = low_rank(lambda net, x: net.head(functional.linear(x, net.base.weight + net.up.weight @ net.down.weight)))
    assert (step.sample_macs, step.batch_macs) == (2 * 5000 + 2 * 100, 3 * 50 * 4 * 100)


def test_a_checkpointed_layer_counts_its_second_forward_pass():
    def run(net, inputs):
        return checkpoint(net.head, net.base(inputs), use_reentrant=True) if net.training else inputs

    assert spec_of(two_layers(run), 100).step.sample_macs == 2 * 5000 + 4 * 100


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [lambda module: module, torch.jit.script], ids=["eager", "scripted"])
def test_convolutions_count_whether_grouped_transposed_or_scripted(wrap):
    layers = nn.Conv2d(2, 8, 3, groups=2), nn.ConvTranspose2d(8, 3, 2, stride=2), nn.Flatten()
    spec = spec_of(wrap(nn.Sequential(*layers)), 2, 12, 12)
    first, second = 10 * 10 * 8 * 9, 10 * 10 * 8 * 3 * 4
    assert (spec.macs, spec.step.sample_macs) == (first + second, 2 * first + 3 * second)


def test_a_bilinear_layer_counts_each_weight_once_a_pass():
    spec = spec_of(Net(lambda net, x: net.pair(x, x), pair=nn.Bilinear(6, 6, 5, bias=False)), 6)
    assert spec.step.sample_macs == 2 * 6 * 6 * 5


def test_counting_changes_no_state_and_draws_from_no_generator():
    def run(net, inputs):
        if net.training:
            net.calls += 1
            inputs = inputs + random.random() + np.random.rand() + torch.rand_like(inputs)
        return net.head(net.norm(inputs))

    def state():
        generators = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        return repr((generators, model.tensors(), net.calls, net.head.weight.grad, torch.backends.mkldnn.enabled))

    net = Net(run, norm=nn.BatchNorm1d(4), head=nn.Linear(4, 2), calls=0)
    model = TorchModel(net, (4,), 2, torch.device("cpu"))
    before = state()
    assert model.step == TrainingStep(3 * 8, 0, 18)
    assert state() == before


def test_a_model_that_cannot_be_copied_is_still_counted():
    net = two_layers(frozen=True)
    net.lock = threading.Lock()
    assert spec_of(net, 100).step.sample_macs == 5000 + 2 * 100


def test_a_step_that_fails_is_taken_for_three_forward_passes():
    net = two_layers(lambda net, x: 1 / 0 if net.training else net.head(net.base(x)))
    assert spec_of(net, 100).step == TrainingStep(3 * 5100, 0, 5100, assumed=True)


def test_a_cuts_share_counts_the_backward_pass_that_its_head_really_makes():
    blocks = nn.Linear(100, 50, bias=False).requires_grad_(False), nn.ReLU(inplace=True), nn.Linear(50, 50, bias=False)
    model = TorchModel(nn.Sequential(*blocks), (100,), 2, torch.device("cpu"))
    assert [cut.share for cut in find_cuts(model)] == [0.5, 0.5, 1]  # 5,000 once, and 2,500 twice


def test_counting_does_not_import_the_compiler():
    code = """
import sys
from lowtide_core.learning.backends.torch.model import clean_model
from lowtide_core.learning.settings import Model, TaskConfig
from lowtide_core.learning.backends.torch.split.cut_points import find_cuts
model = clean_model(TaskConfig(0, 1, model=Model("lenet")), (1, 28, 28), 10)
assert model.step.sample_macs < 3 * model.macs and find_cuts(model)
print(*{"torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
