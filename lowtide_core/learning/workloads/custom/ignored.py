"""Finds what an experiment sets in vain, since a user's workload does its own training on its own data."""

from collections.abc import Iterator

from lowtide_core.errors import require
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.workloads.custom.paths import data_paths

_USED = {"data": ("dataset", "dir", "stages", "stage_rounds"), "model": ("start_from",), "training": ()}


def ignored_settings(config: TaskConfig, *, simulated: bool) -> Iterator[str]:
    """Warnings. Raises Refused where to ignore a setting would give another algorithm, or devices the wrong data."""
    require(
        not config.training.proximal,
        "training.proximal is for the built-in trainer. Add that term to the gradients in the workload's train.",
    )
    plain = TaskConfig(config.seed, config.devices)
    keys = [
        f"{table}.{key}"
        for table, used in _USED.items()
        for key, value in vars(getattr(config, table)).items()
        if key not in used and value != getattr(getattr(plain, table), key) and (key, value) != ("partition", "local")
    ]
    if keys:
        yield f"Only the built-in trainer reads {', '.join(keys)}. Give your workload its settings in workload.args."
    paths = data_paths(config)
    if simulated and (entries := len(paths.devices)):
        found = (
            f"{paths.whole} has a file or subfolder for each of {entries} devices, and the fleet has {config.devices}."
        )
        require(
            entries >= config.devices,
            f"{found} Set fleet.devices = {entries}; or to give each device the whole folder, name it as data.dir.",
        )
        if entries > config.devices:
            yield f"{found} The others are left out."
