import zlib

import pytest
import torch
from torch import nn

from lowtide_core.learning.backends.torch.hidden_state import checksum
from lowtide_core.learning.backends.torch.models import MODELS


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


@pytest.mark.parametrize("code", ["import counter\ndef build():\n    {}", "def build():\n    import counter\n    {}"])
def test_a_change_to_a_global_of_a_file_beside_the_models_is_noticed(tmp_path, code):
    (tmp_path / "counter.py").write_text("calls = 0")
    (tmp_path / "model.py").write_text(code.format("counter.calls += 1"))
    build = MODELS.load(str(tmp_path / "model.py"))
    package = build.__module__.partition(".")[0]
    build()
    before = checksum(build, (), package)
    assert checksum(build, (), package) == before is not None
    build()
    assert checksum(build, (), package) != before
