"""A tenth of Fashion-MNIST (Zalando SE, MIT), which ships in the package. scripts/make_sample.py cuts it."""

from pathlib import Path

from lowtide_core.data.datasets import DatasetLoader
from lowtide_core.data.readers.idx import read_folder

SOURCE = DatasetLoader(lambda _: read_folder(Path(__file__).parent))
