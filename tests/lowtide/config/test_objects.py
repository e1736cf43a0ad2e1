import os
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lowtide
from lowtide.comparison.grid import value_names
from lowtide_core.files import cache_folder

FLEET = {"rounds": 2, "fleet.devices": 2, "selection.per_round": 2, "training.epochs": 1}
X = np.random.default_rng(0).normal(size=(60, 3)).astype("f4")
Y = (X[:, 0] > 0).astype(int)

CELL = """
import dataclasses, enum, functools, numpy as np, torch
WORDS = {"tide", "moon", "sea", "salt"}
Kind = enum.Enum("Kind", "LOW HIGH")
@dataclasses.dataclass
class Sizes:
    hidden: int = 4
@functools.cache
def width():
    return Sizes().hidden + len(WORDS) + Kind.LOW.value
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, width())
    def forward(self, x):
        return self.layer(x).relu()
torch.manual_seed(0)
settings = {"model.name": Net(), "data.dataset": (np.ones((4, 3)), torch.arange(4)), "training.loss": lambda a, b: Net}
"""
STORING = """
from lowtide.config.objects import ObjectStore
store = ObjectStore()
names = list(store.settings(settings).values())
store.close()
"""


def references(cell, file="cell"):
    exec(compile(cell + STORING, file, "exec"), scope := {"__name__": "__main__"})
    return scope["names"]


def test_an_objects_name_is_the_same_in_another_process_and_at_other_lines():
    command = [sys.executable, "-c", f"\n\n{CELL}{STORING}print(*names)"]
    other = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert other.stdout.split() == references(CELL), other.stderr
    assert [name.partition("@")[0] for name in references(CELL)] == ["Net", "arrays", "lambda"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("relu()", "tanh()", [True, False, True]),
        ("int = 4", "int = 5", [True, False, True]),
        ('"salt"', '"sand"', [True, False, True]),
        ("manual_seed(0)", "manual_seed(1)", [True, False, False]),
        ("np.ones", "np.zeros", [False, True, False]),
    ],
)
def test_a_real_change_gives_another_name(old, new, changed):
    assert [a != b for a, b in zip(references(CELL), references(CELL.replace(old, new)), strict=True)] == changed


class Net(nn.Sequential):
    def __init__(self, hidden=4, bias=True):
        super().__init__(nn.Linear(3, hidden, bias), nn.Dropout(), nn.Linear(hidden, 2))


def test_objects_give_the_run_that_files_do_and_the_model_comes_back(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2))"
    )
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    files = {"model.name": tmp_path / "net.py", "data.dataset": tmp_path / "data.npz"}
    expected = lowtide.replay(FLEET | files, out=tmp_path / "files", workers=1)

    def hits(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    objects = {"model": {"name": Net}, "data": {"dataset": (X, Y)}, "selection.strategy": lambda fleet: [0, 1]}
    objects["training"] = {"loss": nn.CrossEntropyLoss(), "metrics": ["accuracy", hits], "optimizer": torch.optim.SGD}
    result = lowtide.replay(FLEET | objects, out=tmp_path / "objects", workers=2)
    for name, array in expected.weights().items():
        np.testing.assert_allclose(result.weights()[name], array, atol=1e-6)
    assert result.rounds[-1].metrics["hits"] == pytest.approx(result.summary.final_accuracy)
    assert not list((cache_folder() / "objects").iterdir())
    assert [path.name.partition("@")[0] for path in (result.folder / "objects").iterdir()] == ["Net"]

    w = result.weights()
    scores = (X @ w["0.weight"].T + w["0.bias"]) @ w["2.weight"].T + w["2.bias"]
    np.testing.assert_allclose(result.model()(torch.from_numpy(X)).detach(), scores, atol=1e-5)
    assert Net.__init__.__globals__ is globals()  # loading the stored class left this one alone


class Counting(lowtide.Workload):
    def __init__(self, step):
        self.step = step

    def initial(self, context):
        return {"count": np.zeros(1, "f4")}

    def train(self, model, context):
        return lowtide.Update({"count": model["count"] + self.step}, 1)


class Scaled(lowtide.Algorithm):
    def __init__(self, factor):
        self.factor = factor

    def aggregate(self, model, updates, context):
        return {"count": self.factor * updates[0].tensors["count"]}


def test_instances_are_compared_by_name_and_a_comparison_is_extended(tmp_path):
    settings, vary = (
        FLEET | {"workload.name": Counting(np.array([1.0])), "workload.macs": 1000},
        {"algorithm.name": ["fedavg", Scaled(2)]},
    )
    lowtide.compare(settings, vary=vary, out=tmp_path)
    comparison = lowtide.compare(settings | {"rounds": 3}, vary=vary, out=tmp_path)
    results = [comparison.result(cell) for cell in comparison.cells]
    assert [result.weights()["count"].item() for result in results] == [3, ((2 + 1) * 2 + 1) * 2]
    assert list(value_names(comparison.vary["algorithm.name"]).values()) == ["fedavg", "Scaled"]
    with pytest.raises(lowtide.Refused, match=r"weights\(\)"):
        results[0].model()
    with pytest.raises(lowtide.Refused, match=r"workload\.name was .Counting@"):
        lowtide.compare(settings | {"workload.name": Counting(2), "rounds": 3}, vary=vary, out=tmp_path)


def test_a_data_frame_is_a_table_and_the_model_takes_and_gives_its_units(tmp_path):
    table = pd.DataFrame({"volts": 230 + 10 * X[:, 0], "watts": 5000 + 300 * X[:, 0]})
    settings = {"data.dataset": table, "data.target": "watts", "model.name": lambda: nn.Linear(1, 1)}
    result = lowtide.replay(
        FLEET | settings | {"training.loss": "mse", "training.epochs": 20, "training.learning_rate": 0.1},
        out=tmp_path,
        workers=1,
    )
    assert result.model()(torch.tensor([[240.0]])).item() == pytest.approx(5300, abs=1)


def test_reading_a_run_never_loads_its_code(tmp_path):
    result = lowtide.replay(FLEET | {"model.name": Net(), "data.dataset": (X, Y)}, out=tmp_path / "run", workers=1)
    [stored] = (result.folder / "objects").iterdir()
    stored.write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    assert lowtide.read(result.folder).weights() and not (tmp_path / "ran").exists()
    with pytest.raises(lowtide.Refused):
        result.model()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workload.args": {"table": [X]}}, r"workload\.args\.table is a ndarray.*Give an instance"),
        ({"model.args.activation": nn.ReLU}, "only numbers, text"),
        ({"model": Net}, "Did you mean 'model.name'"),
        ({"data": (X, Y)}, r"data\.dataset"),
        ({"rounds": Net}, "takes no Python object"),
        ({"workload.name": Counting(threading.Lock())}, r"workload\.name cannot be sent.*lock"),
        ({"model.name": "Net@0123456789ab"}, "Give the object itself again"),
    ],
)
def test_what_cannot_be_sent_is_refused_with_the_cure(tmp_path, settings, message):
    with pytest.raises(lowtide.Refused, match=message):
        lowtide.replay(settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_what_a_killed_process_left_in_the_cache_is_deleted():
    (left := cache_folder() / "objects" / "killed").mkdir(parents=True)
    os.utime(left, (time.time() - 3600,) * 2)
    references(CELL)
    assert not left.exists()
