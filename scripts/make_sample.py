"""Cuts the `sample` data set: the first 480 training and 120 test images of each Fashion-MNIST class.

Usage: python scripts/make_sample.py FOLDER_WITH_THE_OFFICIAL_FILES
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from lowtide_core.data.datasets import sample
from lowtide_core.data.readers import idx as _idx


def main(folder: Path) -> None:
    full = _idx.read_folder(folder)
    assert full.test is not None
    arrays = []
    for examples, per_class in ((full.train, 480), (full.test, 120)):
        rows = np.sort(np.concatenate([np.flatnonzero(examples.labels == c)[:per_class] for c in range(10)]))
        arrays += [examples.inputs[rows, 0], examples.labels[rows].astype(np.uint8)]
    for name, array in zip(_idx.NAMES, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path(sample.__file__).with_name(name).write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
