"""A user's own Workload, as the engine uses it."""

import functools
from dataclasses import dataclass
from typing import Self

from lowtide_core.errors import Refused, require
from lowtide_core.learning import user_code
from lowtide_core.learning.settings import OwnWorkload, TaskConfig
from lowtide_core.learning.tensors import ModelSpec, TensorSpec, is_finite
from lowtide_core.learning.workloads.base import ResolvedWorkload
from lowtide_core.learning.workloads.interface import Context, Metrics, Update, Workload
from lowtide_core.plugins import Registry, call_with
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import RunPolicy

_OWN: Registry[object] = Registry("workload", "", "WORKLOAD", "lowtide.workloads")


@dataclass(frozen=True)
class CustomWorkload(ResolvedWorkload):
    """Calls the user's class with seeded generators, and checks what it returns."""

    config: TaskConfig
    spec: ModelSpec

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        _instance.cache_clear()
        unbuilt = cls(config, ModelSpec(()))
        tensors = TensorSpec.all_of(unbuilt.initial(unbuilt.context()))
        parameters, buffers = (tuple(t for t in tensors if t.is_float == floats) for floats in (True, False))
        return cls(config, ModelSpec(parameters, buffers, round(config.workload.macs or 1e6)))

    def why_no_steps(self) -> str:
        return ""

    def prepare(self, device_index: int) -> int:
        return 1

    def initial(self, context: Context) -> Tensors:
        with user_code.running("The workload's initial", context, loading=True):
            model = user_code.as_tensors(self._instance().initial(context), "The model from initial")
        require(model and is_finite(model), "The workload's initial must return at least one array, of finite numbers.")
        user_code.settle_state(context)
        return model

    def train(self, model: Tensors, context: Context) -> Update:
        return user_code.as_update(self._call("train", model, context), model, "train")

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate", model, context)

    def validate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("validate", model, context)

    def evaluate_locally(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate_locally", model, context)

    def probe(self, model: Tensors, context: Context) -> Metrics:
        return self._score("probe", model, context)

    def _instance(self) -> Workload:
        return _instance(self.config.workload)

    def _score(self, method: str, model: Tensors, context: Context) -> Metrics:
        return user_code.as_metrics(self._call(method, model, context), f"The metrics from {method}")

    def _call(self, method: str, model: Tensors, context: Context) -> object:
        user_code.settle_state(context)  # which makes it writable
        with user_code.running(f"The workload's {method}", context):
            result = getattr(self._instance(), method)(user_code.as_tensors(model, "The model"), context)
        user_code.settle_state(context)
        return result


@functools.cache
def _instance(settings: OwnWorkload) -> Workload:
    kind = _OWN.load(str(settings.name))
    if not (isinstance(kind, type) and issubclass(kind, Workload)):
        raise Refused(f"The workload {settings.name} is not a subclass of lowtide.Workload.")
    return call_with(kind, settings.args, "workload.args")


WORKLOAD = CustomWorkload
