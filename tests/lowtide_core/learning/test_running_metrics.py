import weakref

import pytest
import torch

from lowtide_core.learning.backends.torch.arrays import TorchOps
from lowtide_core.learning.backends.torch.training.losses import Loss
from lowtide_core.learning.backends.torch.training.scoring import TorchScorer
from lowtide_core.learning.trainer.metrics import RunningMetrics


def test_few_batches_outputs_stay_on_the_heap_and_all_are_scored():
    running = RunningMetrics(TorchOps(), TorchScorer(Loss(), ["accuracy"]), "classification", ["accuracy"])
    references = []
    for batch in range(100):
        references.append(weakref.ref(outputs := torch.eye(2)))
        running.add(outputs, torch.tensor([0, int(batch < 50)]))
    assert sum(reference() is not None for reference in references) < 8
    assert running.metrics(200)["accuracy"] == pytest.approx(0.75)
