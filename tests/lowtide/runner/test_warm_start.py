import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import lowtide
from lowtide.config.experiment_file import load_experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.data.location import stage_location
from lowtide_core.data.schema import infer_schema
from lowtide_core.runtime.policy import REPLAY, TESTBED

FLEET = {"rounds": 1, "fleet.devices": 2, "selection.per_round": 2}
WORKLOAD = """
import lowtide, numpy as np

class Adding(lowtide.Workload):
    def initial(self, context):
        return {"body": np.zeros(2, "f4"), "head": np.zeros(1, "f4")}

    def train(self, model, context):
        return lowtide.Update({"body": model["body"] + 1, "head": model["head"] + 1 + context.device}, 1)

class OwnHead(lowtide.FedAvg):
    def personal(self, model, context):
        return ["head"]
"""
START = {"body": torch.tensor([10.0, 20.0]), "head": torch.tensor([30.0])}
SAVERS = {
    "w.npz": lambda path, tensors: np.savez(path, **{name: t.numpy() for name, t in tensors.items()}),
    "w.pt": lambda path, tensors: torch.save({"epoch": 3, "state_dict": tensors}, path),
    "w.safetensors": lambda path, tensors: safetensors.torch.save_file(
        {name: t.bfloat16() for name, t in tensors.items()}, path
    ),
}


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "adding.py").write_text(WORKLOAD)
    return FLEET | {"workload.name": f"{tmp_path}/adding.py:Adding", "workload.macs": 1000}


def saved(tmp_path, tensors=START, name="w.npz"):
    SAVERS[name](tmp_path / name, tensors)
    return {"model.start_from": str(tmp_path / name)}


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_file_gives_the_initial_model(tmp_path, settings, name):
    resolved = prepare(load_experiment(None, settings | saved(tmp_path, name=name)), REPLAY)
    initial = resolved.start(resolved.workload.initial(resolved.workload.context()))
    assert {name: array.tolist() for name, array in initial.items()} == {"body": [10, 20], "head": [30]}


def test_a_run_starts_from_a_file_and_another_from_that_run_and_a_changed_file_is_noticed(tmp_path, settings):
    first = lowtide.replay(settings | saved(tmp_path), out=tmp_path / "first", workers=1)
    second = lowtide.replay(settings | {"model.start_from": first, "mode": "cfa"}, out=tmp_path / "second", workers=1)
    assert (first.weights()["body"].tolist(), second.weights(0)["body"].tolist()) == ([11, 21], [12, 22])
    with pytest.raises(lowtide.Refused, match=r"its model\.start_from has changed"):
        lowtide.replay(settings | saved(tmp_path, START | {"head": torch.ones(1)}), out=tmp_path / "first")


def table_run(tmp_path, earlier, rows):
    (tmp_path / "data.json").write_text(json.dumps(earlier))
    (tmp_path / "new.csv").write_text(rows)
    return FLEET | {"model.start_from": str(tmp_path), "data.dataset": str(tmp_path / "new.csv")}


def test_new_rows_are_read_as_the_source_run_read_its_own(tmp_path):
    earlier = {
        "target": ["kind"],
        "task": "classification",
        "class_names": ["crow", "kite", "wren"],
        "encoding": [{"name": "size"}, {"name": "roof", "categories": ["flat", "tiled"]}],
        "input_scale": {"mean": [10, 0, 0], "std": [2, 1, 1]},
    }
    settings = table_run(tmp_path, earlier, "roof,kind,size\ntiled,wren,16\n")
    data = infer_schema(load_experiment(None, settings).data, 2, needs_device_files=True, as_images=False)
    train = stage_location(data, 0).open_as(data).train
    assert (train.inputs.tolist(), train.labels.tolist()) == ([[3, 0, 1]], [2])
    for key, value in (("features", ["size"]), ("class_names", ["wren", "kite", "crow"]), ("target", "size")):
        with pytest.raises(lowtide.Refused, match=rf"start_from.*data\.{key}"):
            load_experiment(None, settings | {f"data.{key}": value})


@pytest.mark.parametrize(("target", "mean"), [("y", 500), ("z", 8)])
def test_a_targets_scale_is_inherited_for_that_target_alone(tmp_path, target, mean):
    earlier = {"target": ["y"], "task": "regression", "encoding": [{"name": "a"}]}
    earlier["target_scale"] = {"mean": [500], "std": [10]}
    settings = table_run(tmp_path, earlier, "a,y,z\n1,1.5,7.5\n2,2.5,8.5") | {"data.target": target}
    data = infer_schema(load_experiment(None, settings).data, 2, needs_device_files=True, as_images=False)
    assert data.target_scale.mean == (mean,)


def test_personal_tensors_start_warm_and_each_devices_are_in_the_result(tmp_path, settings):
    settings |= saved(tmp_path) | {"algorithm.name": f"{tmp_path}/adding.py:OwnHead"}
    result = lowtide.replay(settings, out=tmp_path / "run", workers=2)
    assert [result.weights(device)["head"].item() for device in (None, 0, "device-1")] == [30, 31, 32]
    with pytest.raises(lowtide.Refused, match="no device 2"):
        result.weights(2)
    with pytest.raises(lowtide.Refused, match="real devices make their own"):
        prepare(load_experiment(None, settings), TESTBED)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"body": START["body"], "top": START["head"]}, "lacks the model's 'head'. It has 'top'"),
        (START | {"head": torch.ones(3)}, r"'head' in the shape \(3,\), and the model in \(1,\)"),
        (START | {"tail": torch.ones(1)}, "has 'tail', and the model has no such tensor"),
        (START | {"head": torch.tensor([torch.nan])}, "NaN"),
        (nn.Linear(1, 1), "holds more than tensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(tmp_path, settings, tensors, message):
    with pytest.raises(lowtide.Refused, match=message):
        prepare(load_experiment(None, settings | saved(tmp_path, tensors, "w.pt")), REPLAY)


def test_frozen_weights_that_differ_are_refused_since_they_would_be_ignored(tmp_path):
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 2).requires_grad_(False), nn.Linear(2, 10))

    with pytest.raises(lowtide.Refused, match=r"other values for '1\.bias', which is frozen"):
        lowtide.replay({"model.name": build, "model.start_from": build()}, out=tmp_path)


def test_a_file_that_the_workload_imports_guards_the_run(tmp_path, settings):
    (tmp_path / "adding.py").write_text(f"import constants\n{WORKLOAD}")
    (tmp_path / "constants.py").write_text("STEP = 1")
    lowtide.replay(settings, out=tmp_path / "run", workers=1)
    (tmp_path / "constants.py").write_text("STEP = 2")
    with pytest.raises(lowtide.Refused, match=r"import constants\.py has changed"):
        lowtide.replay(settings | {"rounds": 2}, out=tmp_path / "run")
