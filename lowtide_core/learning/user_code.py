"""Runs a user's workload or algorithm, and checks what it returns."""

import contextlib
import math
import numbers
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from lowtide_core import seeds
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.plugins import is_users_module
from lowtide_core.processes.watchdog import watched
from lowtide_core.protocol.arrays import DType, Tensors

_MOST_WEIGHT = 1e9


@contextlib.contextmanager
def running(what: str, context: Context, *, loading: bool = False) -> Iterator[None]:
    """With the global generators seeded, and under the timeout. An error becomes Refused, with the user's line."""
    seed = seeds.derive(context.seed, what, context.round, -1 if context.device is None else context.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeds.seeding_globals(seed))
        if "torch" in sys.modules:
            from lowtide_core.learning.backends.torch.model import exclusive_torch

            stack.enter_context(exclusive_torch(seed))
        stack.enter_context(watched(what, loading=loading))
        try:
            yield
        except (Refused, Failed):
            raise
        except Exception as error:
            raise Refused(f"{what} failed{_place_of(error)} ({type(error).__name__}: {error}).") from error


def _place_of(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in frames if is_users_module(frame.f_globals.get("__name__", ""))]
    return f" at {Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]}" if own else ""


def as_tensors(value: object, what: str) -> Tensors:
    """Copies of them. Numbers, lists and torch tensors become arrays."""
    if not isinstance(value, Mapping):
        raise Refused(f"{what} must be a dict of NumPy arrays, and is a {type(value).__name__}.")
    tensors = {}
    for name, tensor in value.items():
        require(isinstance(name, str) and name, f"{what} has the key {name!r}. Its keys must be text.")
        try:
            array = np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)
        except (TypeError, ValueError) as error:
            raise Refused(f"In {what[0].lower() + what[1:]}, '{name}' is not an array: {error}.") from error
        if array.dtype.newbyteorder("<").str not in get_args(DType):
            kind = type(tensor).__name__ if array.dtype == object else f"{array.dtype} array"
            raise Refused(f"In {what[0].lower() + what[1:]}, '{name}' is a {kind}. Give an array of real numbers.")
        tensors[name] = np.array(array, array.dtype.newbyteorder("="), order="C")
    return tensors


def as_model(value: object, like: Tensors, what: str) -> Tensors:
    """In the order and the types of `like`, whose names and shapes it must have."""
    tensors = as_tensors(value, what)
    for name in sorted(tensors.keys() ^ like.keys()):
        raise Refused(f"{what} {'lacks' if name in like else 'has the unknown tensor'} '{name}'.")
    for name, tensor in like.items():
        if tensors[name].shape != tensor.shape:
            raise Refused(f"{what} has '{name}' in the shape {tensors[name].shape}, and the model in {tensor.shape}.")
        rounded = tensors[name].round() if tensors[name].dtype.kind == "f" != tensor.dtype.kind else tensors[name]
        with np.errstate(over="ignore"):  # callers refuse what is not finite
            tensors[name] = np.asarray(rounded, tensor.dtype)
    return {name: tensors[name] for name in like}


def as_metrics(value: object, what: str) -> Metrics:
    if not isinstance(value, Mapping):
        raise Refused(f"{what} must be a dict of numbers, such as {{'loss': 0.3}}, and is a {type(value).__name__}.")
    arrays = as_tensors(value, what)
    for name, array in arrays.items():
        require(array.size == 1, f"{what} must be single numbers, and '{name}' has {array.size}.")
    metrics = {name: float(array.item()) for name, array in arrays.items()}
    accuracy = metrics.get("accuracy", 0.0)
    require(math.isnan(accuracy) or 0 <= accuracy <= 1, f"An accuracy is from 0 to 1, and {what} have {accuracy:g}.")
    return metrics


def as_update(value: object, like: Tensors, what: str) -> Update:
    """`what` names the method that returned it."""
    if not isinstance(value, Update):
        raise Refused(f"{what} must return a lowtide.Update(tensors, weight), and gave a {type(value).__name__}.")
    require(
        isinstance(value.weight, numbers.Real) and 0 < float(value.weight) <= _MOST_WEIGHT,
        f"{what} gave the weight {value.weight!r}. It must be above 0 and up to 1e9, such as the sample count.",
    )
    return replace(
        value,
        tensors=as_model(value.tensors, like, f"The model from {what}"),
        weight=float(value.weight),
        metrics=as_metrics(value.metrics, f"The metrics from {what}"),
        extras=as_tensors(value.extras, f"The extras from {what}"),
    )


def settle_state(context: Context) -> None:
    """Gives the state the form in which it is stored, so that a restart changes nothing."""
    context.state.update(as_tensors(context.state, "context.state"))
