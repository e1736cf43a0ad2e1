"""What a graph cannot compute is named, and never traced wrongly."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowtide_core.learning.backends.torch.graph.lowering import LOWERINGS
from lowtide_core.learning.backends.torch.graph.tracer import Untraceable, trace
from tests.support.graph.steps import assert_same_step, on_numpy, trace_step

CALLS = []


class Part(nn.Linear):
    """Its forward is one of the methods below."""

    def __init__(self, method):
        super().__init__(2, 2)
        self.method, self.steps, self.kept = method, 0, None
        self.references = [self.weight.detach().T]
        self.memory, self.rng = torch.zeros(2), np.random.default_rng(0)

    def forward(self, x):
        return getattr(self, self.method)(super().forward(x))

    def branches(self, x):
        return x if x.sum() > 0 else -x

    def takes_an_item(self, x):
        return x / x.max().item()

    def uses_numpy(self, x):
        return x * np.abs(x.detach().numpy()).max()

    def selects(self, x):
        return x[x > 0]

    def packs(self, x):
        return nn.utils.rnn.pack_padded_sequence(x.T, (x[:, 0] > 0) + 1, enforce_sorted=False).data

    def inverts(self, x):
        return x @ torch.linalg.inv(self.weight)

    def halves(self, x):
        return x.half().float()

    def rarely_skips(self, x):
        return x * 0 if random.random() < 1e-9 else x

    def adds_noise(self, x):
        return x + np.random.normal()

    def makes_a_generator(self, x):
        return x + np.random.default_rng().normal()

    def seeds_torch(self, x):
        return x + torch.randn(2, generator=torch.Generator().manual_seed(1))

    def writes_a_constant(self, x):
        return x + self.memory.add_(x.detach().mean(0))

    def constrains_its_weight(self, x):
        return x + self.weight.data.clamp_(-9, 9)[0]

    def recomputes_dropout(self, x):
        return checkpoint(nn.functional.dropout, x, use_reentrant=False)

    def reseeds(self, x):
        return x + (torch.manual_seed(1) and torch.randn(2))

    def replaces_its_weight(self, x):
        self.weight.data = self.weight.data.clamp(-9, 9)
        return x

    def keeps_a_reference(self, x):
        return x @ self.references[0]

    def keeps_a_generator(self, x):
        return x + self.rng.normal()

    def counts(self, x):
        self.steps += 1
        return x * (self.steps < 1000)

    def counts_globally(self, x):
        CALLS.append(1)
        return x * (len(CALLS) < 1000)

    def drifts(self, x):
        self.memory = self.memory + 1e-9
        return x + self.memory

    def calibrates_once(self, x):
        if self.kept is None:
            self.kept = x.detach().mean(0)
        return x - self.kept

    def reads_entropy(self, x):
        return x * int.from_bytes(os.urandom(4)) / 2**32

    def keeps_its_output(self, x):
        self.kept = x.tanh()
        return self.kept


def refusal(method):
    with pytest.raises(Untraceable) as caught:
        trace_step(nn.Sequential(nn.Identity(), Part(method)), torch.tensor([[1.0, 2], [-3, 1], [2, -5]]))
    return str(caught.value)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("branches", "reads a tensor's value"),
        ("takes_an_item", "reads a tensor's value"),
        ("uses_numpy", "reads a tensor's value"),
        ("selects", "shape depends on the data"),
        ("packs", "packs or pads sequences"),
        ("inverts", "linalg_inv_ex"),
        ("halves", "float16"),
        ("rarely_skips", "draws from `random` or NumPy"),
        ("adds_noise", "draws from `random` or NumPy"),
        ("makes_a_generator", "draws from `random` or NumPy"),
        ("seeds_torch", "randn.generator"),
        ("writes_a_constant", "not a saved buffer"),
        ("constrains_its_weight", "changes a weight"),
        ("reseeds", "sets torch's generator"),
    ],
)
def test_the_module_and_the_line_are_named(method, cause):
    message = refusal(method)
    assert (
        f"in Part '1' at test_tracer.py, line {getattr(Part, method).__code__.co_firstlineno + 1} (`return" in message
    )
    assert cause in message


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("keeps_a_generator", "changes Sequential.1.rng"),
        ("recomputes_dropout", "sets torch's generator"),
        ("replaces_its_weight", "changes a weight"),
        ("keeps_a_reference", "reads Sequential.1.weight through a reference"),
        ("counts", "changes Sequential.1.steps"),
        ("counts_globally", "changes a variable that Part uses"),
        ("drifts", "changes Sequential.1.memory"),
        ("calibrates_once", "than its trace does"),
        ("reads_entropy", "on each call with the same inputs"),
    ],
)
def test_state_that_a_trace_would_freeze_is_found(method, cause):
    assert cause in refusal(method)


def test_a_hook_on_a_gradient_is_not_dropped_in_silence():
    model = nn.Linear(2, 2)
    model.bias.register_hook(torch.zeros_like)
    with pytest.raises(Untraceable, match=r"hook on the gradient of Linear\.bias"):
        trace_step(model, torch.ones(3, 2))


def test_a_wrong_lowering_is_caught_by_the_comparison_with_torch(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "tanh", LOWERINGS["sin"])
    assert "than its trace does" in refusal("keeps_its_output")


def test_a_module_may_keep_an_output_that_it_does_not_read_again():
    assert_same_step(part := Part("keeps_its_output"), torch.randn(3, 2))
    assert part.kept is None


def test_tracing_leaves_the_model_and_every_generator_as_they_were():
    def snapshot():
        tensors = [tensor.tolist() for tensor in itertools.chain(model.state_dict().values(), [torch.get_rng_state()])]
        return tensors, random.getstate(), np.random.get_state()[1].tolist(), torch.backends.mkldnn.enabled

    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), torch.randn(4, 2)
    before = snapshot()
    trace_step(model, x)
    assert snapshot() == before


def test_named_inputs_of_any_dtype_and_fresh_draws_on_each_call():
    def function(given):
        total = (given["table"][given["ids"]] * given["mask"]).sum()
        return {"total": total, "kept": nn.functional.dropout(torch.ones(1000), 0.25)}

    inputs = {"table": np.float32([1, 10, 100]), "ids": np.int32([2, 0, 1]), "mask": np.array([True, True, False])}
    program, rng = on_numpy(trace(function, inputs)), np.random.default_rng(0)
    first, second = program(inputs, rng), program(inputs | {"ids": np.int32([1, 1, 2])}, rng)
    assert (first["total"], second["total"]) == (101, 20)
    assert (first["kept"] == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert first["kept"].max() == pytest.approx(4 / 3)
    assert not np.array_equal(first["kept"], second["kept"])


def test_a_layer_that_is_used_twice_keeps_its_own_parameters():
    shared = nn.Linear(2, 2)
    weight = shared.weight
    trace_step(nn.Sequential(shared, nn.Tanh(), shared), torch.randn(3, 2))
    assert shared.weight is weight
