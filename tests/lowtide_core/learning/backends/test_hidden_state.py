import zlib

import pytest
import torch
from torch import nn

from lowtide_core.learning.backends.torch.hidden_state import checksum


@pytest.fixture
def base():
    return nn.Embedding(5000, 64).requires_grad_(False)


def test_a_large_frozen_base_is_not_read_whole(base, monkeypatch):
    read, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data, *start: read.append(len(data)) or crc32(data, *start))
    assert checksum(base) == checksum(base) is not None
    assert sum(read) < base.weight.nbytes / 10


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[7, 3].add_(1),
        lambda weight: weight.data.mul_(0.99),
        lambda weight: weight.data[4321].zero_(),
        lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
    ],
    ids=["one value", "a moving average", "a row of a memory bank", "other storage"],
)
def test_a_change_to_a_large_frozen_base_is_noticed(base, change):
    before = checksum(base)
    change(base.weight)
    assert checksum(base) != before
