"""Labels that repeat the inputs."""

import numpy as np
import pytest
import torch

from lowtide_core.data.readers.arrays import from_mapping, from_pairs
from lowtide_core.data.readers.indexed import from_indexed

IDS = np.array([[9, 1, 2], [3, 4, 5]])
NEXT = [[1, 2, -100], [4, 5, -100]]


@pytest.mark.parametrize(
    "read",
    [
        lambda: from_mapping({"input_ids": IDS, "labels": IDS}, "data", None),
        lambda: from_pairs([(IDS.astype(np.uint8), IDS.astype(np.uint8))], "data"),
        lambda: from_pairs([({"words": IDS, "mask": IDS > 0}, IDS)], "data"),
        lambda: from_pairs([(IDS, np.array(NEXT))], "data"),
        lambda: from_indexed([torch.utils.data.TensorDataset(torch.tensor(IDS), torch.tensor(IDS))], "data", None),
    ],
)
def test_a_language_model_is_given_the_next_tokens_however_its_ids_come(read):
    train = read().train
    assert train.read().labels.tolist() == NEXT and train[:1].read().labels.tolist() == NEXT[:1]


@pytest.mark.parametrize(("values", "task"), [(IDS.astype(np.float32), None), (IDS, "regression")])
def test_an_autoencoders_targets_stay(values, task):
    assert from_pairs([(values, values)], "data", task).train.labels.tolist() == IDS.tolist()
