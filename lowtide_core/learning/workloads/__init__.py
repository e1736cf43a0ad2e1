"""What is trained, one kind a file. Each provides `WORKLOAD`, a subclass of Workload."""

from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads._torch import TorchWorkload, forget_models
from lowtide_core.learning.workloads.base import Workload
from lowtide_core.plugins import Registry
from lowtide_core.runtime.policy import RunPolicy

WORKLOADS: Registry[type[TorchWorkload]] = Registry("workload", __name__, "WORKLOAD")


def build_workload(config: TaskConfig, policy: RunPolicy) -> Workload:
    """On the coordinator: reads the data and builds the model. Raises Refused if the two do not fit."""
    forget_models()
    return WORKLOADS.load(config.workload).build(config, policy)


def open_workload(config: TaskConfig, spec: ModelSpec) -> Workload:
    """On a device, from what the coordinator found. It loads nothing yet."""
    forget_models()
    return WORKLOADS.load(config.workload)(config, spec)
