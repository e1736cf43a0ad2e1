import numpy as np
import pytest

from lowtide_core.data.location import DataLocation
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from tests.support import run_tiny


def read(path, **settings):
    return DataLocation(str(path)).open(Data(**{"max_length": 4} | settings))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts(examples):
    return [bytes(row).rstrip(b"\0").decode() for row in examples.inputs]


def test_documents_are_packed_and_each_label_is_the_next_byte(tmp_path):
    dataset = read(write(tmp_path, {"1.txt": "abc", "2.txt": "de", "README.txt": "not data", "x.toml": "nor this"}))
    assert dataset.train.inputs.tolist() == [[97, 98, 99, 0], [100, 101, 0, 0]]
    assert dataset.train.labels.tolist() == [[98, 99, 0, 100], [101, 0, -100, -100]]
    assert dataset.classes == 256


@pytest.mark.parametrize(
    "content",
    [
        "café\r\nau lait".encode("utf-8-sig"),
        "café\r\nau lait".encode("utf-16"),
        "café\nau lait".encode("cp1252"),
        "cafe\u0301\nau lait".encode(),
    ],
    ids=["notepad", "powershell", "windows-1252", "macos"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_tokens(tmp_path, content):
    (tmp_path / "saved.txt").write_bytes(content)
    assert "".join(texts(read(tmp_path / "saved.txt", max_length=64).train)) == "café\nau lait"


@pytest.mark.parametrize(
    ("files", "task"),
    [
        (
            {"train/no/1.txt": "bad\n", "train/yes/1.txt": "fine day", "train/yes/2.txt": "ok", "test/yes/1.txt": "a"},
            None,
        ),
        ({"train/no.txt": "bad\r\n\r\n", "train/yes.txt": "fine day\nok", "test/yes.txt": "a"}, "classification"),
        ({"no.txt": "bad", "yes.txt": "fine day\nok", "test/yes.txt": "a"}, "classification"),
    ],
    ids=["a file for each example", "a line for each example", "no train folder"],
)
def test_labelled_text(tmp_path, files, task):
    dataset = read(write(tmp_path, files), task=task)
    assert (texts(dataset.train), dataset.train.labels.tolist()) == (["bad", "fine", "ok"], [0, 1, 1])
    assert (texts(dataset.test), dataset.test.labels.tolist(), dataset.names) == (["a"], [1], ("no", "yes"))


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [(" \n", {}, "has no text"), ("words", {"task": "regression"}, "text without labels")],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, text, settings, cause):
    with pytest.raises(Refused, match=cause):
        read(write(tmp_path, {"a.txt": text}) / "a.txt", **settings)


BIGRAMS = "from torch import nn\ndef build(shape, classes): return nn.Embedding(classes, classes)"


def test_a_users_model_learns_the_next_byte_from_a_file_on_each_device(tmp_path):
    write(tmp_path, {"model.py": BIGRAMS, "text/one.txt": "abc" * 200, "text/two.txt": "xyz" * 200})
    settings = {"data.dataset": str(tmp_path / "text"), "data.partition": "local", "data.max_length": 8}
    settings |= {"model.name": f"{tmp_path}/model.py", "fleet.devices": 2, "training.learning_rate": 30.0}
    summary = run_tiny(tmp_path / "run", settings | {"training.metrics": ["perplexity"]})
    assert 1 < summary.metrics["perplexity"] < np.e  # each byte has one successor, and a guess scores 256


@pytest.mark.parametrize(
    ("returned", "labels"),
    [("['ab', 'c'], ['yes', 'no']", [1, 0]), ("['ab', 'c']", [[98, 0, 99, 0]])],
    ids=["labelled", "unlabelled"],
)
def test_a_function_may_return_strings(tmp_path, returned, labels):
    write(tmp_path, {"data.py": f"def load(): return {returned}"})
    assert read(tmp_path / "data.py").train.labels.tolist() == labels


def test_with_a_tokenizer_a_tables_only_text_column_is_its_text(tmp_path):
    write(tmp_path, {"rows.csv": "id,word,label\n" + "1,yes,1\n2,no,0\n" * 3})
    assert texts(read(tmp_path / "rows.csv", tokenizer="bytes").train)[:2] == ["yes", "no"]
