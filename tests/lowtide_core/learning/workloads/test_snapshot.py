import threading
from types import SimpleNamespace

import numpy as np
import psutil
import torch

from lowtide_core.learning.workloads.custom.snapshot import Snapshot


def test_a_copy_may_change_anything_and_keeps_its_views_and_closures():
    original = SimpleNamespace(flat=np.zeros(300_000), lock=threading.Lock(), seen=[])
    original.part, original.total = original.flat[10:20:2], lambda: original.flat.sum()
    snapshot = Snapshot(original)
    first = snapshot.copy().value
    first.part += 1
    first.seen.append(0)
    second = snapshot.copy().value
    assert (first.total(), second.total(), original.total(), second.seen) == (5, 0, 0, [])
    assert second.lock is original.lock


def test_a_copied_optimiser_trains_its_own_copy_of_the_module():
    module = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(module.weight)
    snapshot = Snapshot((module, torch.optim.SGD(module.parameters(), 0.25, momentum=0.9)))
    for _ in range(2):
        copy, optimiser = snapshot.copy().value
        copy.weight.sum().backward()
        optimiser.step()
        assert (copy.weight.item(), module.weight.item()) == (0.75, 1)


def test_copies_take_no_memory_for_what_they_leave_alone():
    snapshot, process = Snapshot([np.ones(2_500_000), torch.ones(5_000_000)]), psutil.Process()
    before = process.memory_info().rss
    copies = [snapshot.copy().value for _ in range(10)]
    assert all(copy[0][-1] == copy[1][-1] == 1 for copy in copies)
    assert process.memory_info().rss - before < 40e6  # each is 40 MB
