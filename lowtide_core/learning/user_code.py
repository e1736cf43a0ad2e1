"""Runs a user's workload or algorithm, and checks what it returns."""

import contextlib
import difflib
import inspect
import math
import numbers
import traceback
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from lowtide_core import seeds
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.learning.isolation import isolating
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.plugins import is_users_module
from lowtide_core.processes.watchdog import watched
from lowtide_core.protocol.arrays import DType, Tensors

_MAX_WEIGHT = 1e9
_MAX_METRICS, _LONGEST_NAME = 250, 100


class UserCodeError(Refused):
    """A user's code raised an error, as opposed to returning something that fails a check."""


@contextlib.contextmanager
def running(what: str, context: Context, *, loading: bool = False) -> Iterator[None]:
    """With the global generators seeded, and under the timeout. An error becomes a UserCodeError, with its line."""
    seed = seeds.derive(context.seed, what, context.round, -1 if context.device is None else context.device)
    with isolating(seed), watched(what, loading=loading):
        try:
            yield
        except Failed:
            raise
        except Refused as error:
            place = place_of(error.__cause__) if loading and error.__cause__ else ""
            if not place or place in str(error):
                raise
            raise Refused(f"{str(error).rstrip('.')},{place}.") from error.__cause__
        except Exception as error:
            raise UserCodeError(f"{what} failed{place_of(error)} ({type(error).__name__}: {error}).") from error


def place_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in frames if is_users_module(frame.f_globals.get("__name__", ""))]
    return f" at {Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]}" if own else ""


def refuse_misspelt_methods(kind: type, interface: type) -> None:
    """Those that nothing calls, and that are named nearly as one of the interface's that the class does not define."""
    methods = {name: member for name, member in vars(kind).items() if inspect.isfunction(member)}
    members = [member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    called = {name for member in members for name in _names_in(member.__code__)}
    undefined = [name for name in vars(interface) if not name.startswith("_") and name not in methods]
    for name in sorted(methods.keys() - called - set(dir(interface))):
        for meant in difflib.get_close_matches(name, undefined, 1, 0.85) * (not name.startswith("_")):
            raise Refused(f"{kind.__name__} has a method {name}, which nothing calls. Did you mean {meant}?")


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def as_tensors(value: object, what: str) -> Tensors:
    """Copies of them. Numbers, lists and torch tensors become arrays."""
    if not isinstance(value, Mapping):
        raise Refused(f"{what} must be a dict of NumPy arrays, and is a {type(value).__name__}.")
    tensors = {}
    for name, tensor in value.items():
        require(isinstance(name, str) and name, f"{what} has the key {name!r}. Its keys must be text.")
        try:
            array = _as_array(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Refused(f"In {what[0].lower() + what[1:]}, '{name}' is not an array: {error}.") from None
        if array.dtype.newbyteorder("<").str not in get_args(DType):
            kind = type(tensor).__name__ if array.dtype == object else f"{array.dtype} array"
            raise Refused(f"In {what[0].lower() + what[1:]}, '{name}' is a {kind}. Give an array of real numbers.")
        tensors[name] = np.array(array, array.dtype.newbyteorder("="), order="C")
    return tensors


def _as_array(value: Any) -> NDArray[Any]:
    """bfloat16, which NumPy lacks, becomes float32."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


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
    require(len(arrays) <= _MAX_METRICS, f"{what} are {len(arrays)}, which is over the limit of {_MAX_METRICS}.")
    for name, array in arrays.items():
        require(
            len(name) <= _LONGEST_NAME and name.isprintable(),
            f"{what} have the name {name[:_LONGEST_NAME]!r}. A name is one line of up to {_LONGEST_NAME} characters.",
        )
        require(array.size == 1, f"{what} must be single numbers, and '{name}' has {array.size}.")
    metrics = {name: float(array.item()) for name, array in arrays.items()}
    accuracy = metrics.get("accuracy", 0.0)
    require(
        math.isnan(accuracy) or 0 <= accuracy <= 1,
        f"An accuracy is from 0 to 1, and {what[0].lower() + what[1:]} have {accuracy:g}.",
    )
    return metrics


def as_weight(value: Any, what: str) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not (isinstance(number, numbers.Real) and 0 < float(number) <= _MAX_WEIGHT):
        raise Refused(f"{what} is {value!r}. It must be above 0 and up to 1e9, such as the sample count.")
    return float(number)


def as_update(value: object, like: Tensors, what: str) -> Update:
    """`what` names the method that returned it."""
    if not isinstance(value, Update):
        raise Refused(f"{what} must return a lowtide.Update(tensors, weight), and gave a {type(value).__name__}.")
    return replace(
        value,
        tensors=as_model(value.tensors, like, f"The model from {what}"),
        weight=as_weight(value.weight, f"The weight from {what}"),
        metrics=as_metrics(value.metrics, f"The metrics from {what}"),
        extras=as_tensors(value.extras, f"The extras from {what}"),
    )


def settle_state(context: Context) -> None:
    """Gives the state the form in which it is stored, so that a restart changes nothing."""
    context.state.update(as_tensors(context.state, "context.state"))
