"""The parts of a run that are code of the user's, which a device must be given or sent."""

from dataclasses import dataclass

from lowtide_core.data.datasets import CUSTOM
from lowtide_core.learning.algorithms.support import ResolvedAlgorithm
from lowtide_core.learning.settings import LocalFiles, TaskConfig, own_name
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.plugins import is_file_reference
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import RunConfig

WORKLOAD, ALGORITHM, MODEL, ENVIRONMENT = "workload", "algorithm", "model", "environment"
REPLACEABLE = WORKLOAD, ALGORITHM, MODEL, ENVIRONMENT  # each is also an agent's option, and a key of its join file
FLOWER_APP = "Flower app"
FUNCTION = "function "  # followed by the name of a loss or a metric


@dataclass(frozen=True)
class CodeConfig:
    """All of a run's settings that delivered code is given or is called by. They are authenticated with it."""

    task_config: TaskConfig
    model_spec: ModelSpec
    algorithm: ResolvedAlgorithm
    mode: str
    device_index: int


def packed_config(config: RunConfig, device_index: int) -> bytes:
    """Unpacked once, so that it is the same before and after the wire, which makes a float of a whole number."""
    own = CodeConfig(config.task_config, config.model_spec, config.algorithm, config.mode, device_index)
    return records.pack(records.unpack(records.pack(own), CodeConfig))


def is_traced(part: str) -> bool:
    """Whether it comes as a graph, and not as code, when the run's model can be traced."""
    return part == MODEL or part.startswith(FUNCTION)


def missing_parts(config: RunConfig, own: LocalFiles) -> list[str]:
    """Those that a device with these files lacks."""
    task = config.task_config
    wanted = {ALGORITHM: not (config.algorithm.is_built_in or own.algorithm)}
    if task.flower.app:
        wanted[FLOWER_APP] = True
    elif task.workload.name:
        wanted[WORKLOAD] = not own.workload
    else:
        wanted[MODEL] = task.model.name == CUSTOM and not own.model
        wanted[ENVIRONMENT] = task.reinforcement.environment == CUSTOM and not own.environment
        names = filter(None, map(own_name, (task.loss, *task.training.metrics)))
        wanted |= {FUNCTION + name: not (own.model and is_file_reference(own.model)) for name in names}
    return [part for part, is_missing in wanted.items() if is_missing]


def replaced_parts(config: RunConfig, own: LocalFiles) -> tuple[str, ...]:
    """Those of the run's for which a device with these files runs its own copy."""
    return tuple(part for part in missing_parts(config, LocalFiles()) if part in REPLACEABLE and getattr(own, part))
