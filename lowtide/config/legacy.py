"""A run that release 0.1.0 began goes on with the settings, and the reading of traces, that it had then."""

import contextlib
import functools
import operator
from pathlib import Path
from typing import Any

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.storage.record import DATABASE, Record
from lowtide_core.errors import Refused
from lowtide_core.format_1 import mark_traces
from lowtide_core.settings import as_table, parse_table


def with_legacy_traces(experiment: Experiment) -> Experiment:
    return parse_table(mark_traces(as_table(experiment)), Experiment)


def began_with(runs: Path, key: str, value: object) -> bool:
    """Whether that release began a run in or under the folder with this value, for which it had no bound."""
    for database in (found for depth in range(3) for found in runs.glob("*/" * depth + DATABASE)):
        with contextlib.suppress(Refused, KeyError), Record.open(database.parent) as record:
            description = record.description()
            stored: Any = functools.reduce(operator.getitem, key.split("."), description.experiment)
            if description.format == 1 and value in (stored if isinstance(stored, list) else [stored]):
                return True
    return False


def as_begun(experiment: Experiment, folder: Path) -> Experiment:
    """The experiment, for the run in `folder` if there is one."""
    with contextlib.suppress(Refused), Record.open(folder) as record:
        if record.description().format == 1:
            return with_legacy_traces(experiment)
    return experiment
