"""Builds a finished run's torch module again, without its data."""

import contextlib
import hashlib
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.storage.record import Record
from lowtide_core import seeds
from lowtide_core.data.scaling import undo_scaling
from lowtide_core.errors import refusing_failure, require
from lowtide_core.learning.backends.torch.model import TorchModel
from lowtide_core.learning.backends.torch.pretrained.module import Pretrained
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads import build_workload
from lowtide_core.learning.workloads._torch import forget_models, model_of
from lowtide_core.plugins import split_reference
from lowtide_core.plugins.objects import FOLDER, is_object_reference, object_folder
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import REPLAY
from lowtide_core.settings import parse_table


def trained_model(folder: Path, weights: Tensors) -> nn.Module:
    """On the CPU, in evaluation mode. It takes and gives values in the data's own units."""
    with Record.open(folder) as record:
        description, stored = record.description(), record.value("workload")
    if stored is None:  # release 0.1.0 kept no layout, so it is found from the data
        workload = build_workload(parse_table(description.experiment, Experiment).task_config, REPLAY)
        config, spec = workload.config, workload.spec
    else:
        config, spec = records.unpack(stored, tuple[TaskConfig, ModelSpec])
    model = replace(config.model, name=description.experiment["model"]["name"])  # a cluster's worker had another path
    _warn_if_edited(model.name, description.hashes.get("model.name file"))
    config = replace(config, model=model, training=replace(config.training, device="cpu"))
    built = _build(folder, config, spec, weights)
    if config.head_only:  # the algorithm froze the other layers, and the caller may want to train them
        for parameter in built.module.parameters():
            parameter.requires_grad = parameter.is_floating_point()
    undo_scaling(module := built.module, config.data, built.feed.dtype)
    inner: nn.Module = module.model if isinstance(module, Pretrained) else module
    return inner.eval()


def _build(folder: Path, config: TaskConfig, spec: ModelSpec, weights: Tensors) -> TorchModel:
    with contextlib.ExitStack() as stack:
        if is_object_reference(name := config.model.name):
            require((copy := folder / FOLDER / f"{name}.pickle").is_file(), f"The model's code, {copy}, is missing.")
            shutil.copy(copy, stack.enter_context(object_folder()))
        stack.enter_context(seeds.LOCK)
        stack.callback(forget_models)  # this one is the caller's alone
        forget_models()
        built = model_of(config, spec.shape, spec.classes)
    with refusing_failure(f"The run's weights do not fit the model {name}, as it is now"):
        built.module.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()}, strict=False)
        built.load(weights)  # which lets none be missing
    return built


def _warn_if_edited(name: str, sha256: str | None) -> None:
    path = split_reference(name)[0]
    if sha256 and path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
        warnings.warn(f"{path} has been edited since the run, and the model is built as it is now.", stacklevel=4)
