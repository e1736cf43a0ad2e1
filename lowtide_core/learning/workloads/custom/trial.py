"""Tries a user's training before a run: what it returns, how much it computes, and whether it repeats."""

import contextlib
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lowtide_core.errors import require
from lowtide_core.learning import user_code
from lowtide_core.learning.workloads.custom.instances import Instances
from lowtide_core.learning.workloads.custom.snapshot import Copy, checksum
from lowtide_core.learning.workloads.interface import Context, LocalSteps, Update
from lowtide_core.protocol.arrays import Tensors


@dataclass(frozen=True)
class Trial:
    """What one device's training of the initial model showed."""

    context: Context  # as the training left it
    update: Update
    seconds: float  # of CPU time
    macs: int = 0  # in torch
    steps: int = 0
    mutated: tuple[str, ...] = ()  # attributes that it changes, if a second call on the instance gives another result
    deterministic: bool = True  # whether a second instance gives the same model


def try_training(instances: Instances, model: Tensors, context: Context) -> Trial:
    """Trains twice on one instance. If the results differ, a new instance tells whether the cause lies in `self`."""
    counts = "torch" in sys.modules
    with instances.borrow() as copy:
        first = train_once(instances, copy, model, context, counts=counts)
        if counts or "torch" not in sys.modules:
            if not (changed := _differences(first, train_once(instances, copy, model, context, counts=counts))):
                return first
            with instances.borrow() as new:
                attributes = vars(new.value)
                left = [k for k, v in vars(copy.value).items() if k not in attributes or _differ(v, attributes[k])]
                anyway = _differences(first, train_once(instances, new, model, context, counts=counts))
            deterministic = all(part == "metrics" and name != "loss" for part, name in anyway)  # one may well be a time
            return replace(first, mutated=tuple(left) if changed - anyway else (), deterministic=deterministic)
    return try_training(instances, model, context)  # it has only now imported torch, so nothing was counted


def train_once(instances: Instances, copy: Copy, model: Tensors, context: Context, *, counts: bool = False) -> Trial:
    context = replace(context, state={}, steps=LocalSteps())
    with contextlib.ExitStack() as stack:
        count = None
        if counts:
            from lowtide_core.learning.backends.torch.counting import counting_training

            count = stack.enter_context(counting_training())
        times: list[float] = []
        result = call(copy, "train", context, model, around=lambda: times.append(time.process_time()))
    update = checked_update(result, model, instances)
    macs, steps = (count.macs, count.backward_passes) if count else (0, 0)
    return Trial(context, update, times[1] - times[0], macs, steps or context.steps.count)


def checked_update(result: object, model: Tensors, instances: Instances) -> Update:
    update = user_code.as_update(result, model, instances.label("train"))
    assert isinstance(result, Update)
    counts = {name: result.tensors[name] for name, tensor in model.items() if tensor.dtype.kind != "f"}
    for name, tensor in user_code.as_tensors(counts, "The model").items():
        require(
            np.array_equal(tensor, update.tensors[name]),
            f"The workload's initial makes '{name}' an array of {model[name].dtype}, which cannot hold what "
            f"{instances.label('train')} returns. Start it as floats.",
        )
    return update


def call(
    copy: Copy, method: str, context: Context, *model: Tensors, around: Callable[[], None] = lambda: None
) -> object:
    """One method of the user's, with a model of its own. `around` is called just before it and just after."""
    user_code.settle_state(context)  # which makes it writable
    arguments = [user_code.as_tensors(each, "The model") for each in model]
    if method != "initial":
        copy.reseed(int(context.stream(f"generators in {method}").integers(1 << 62)))
    with user_code.running(f"The workload's {method}", context, loading=not model):
        around()
        result = getattr(copy.value, method)(*arguments, context)
        around()
    user_code.settle_state(context)
    return result


def _differ(one: object, other: object) -> bool:
    try:
        return checksum(one) != checksum(other)
    except Exception:  # a user's object may hold anything
        return True


def _differences(one: Trial, other: Trial) -> set[tuple[str, str]]:
    return {key for key, _ in _results(one) ^ _results(other)}


def _results(trial: Trial) -> set[tuple[tuple[str, str], int]]:
    update, state = trial.update, trial.context.state
    parts: dict[str, Mapping[str, object]] = {"tensors": update.tensors, "metrics": update.metrics, "state": state}
    return {
        ((part, name), zlib.crc32(np.asarray(value).tobytes()))
        for part, values in parts.items()
        for name, value in values.items()
    }
