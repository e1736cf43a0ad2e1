"""A run that release 0.1.0 began goes on reading its traces as that release did."""

import contextlib
from pathlib import Path

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.storage.record import Record
from lowtide_core.errors import Refused
from lowtide_core.format_1 import mark_traces
from lowtide_core.settings import as_table, parse_table


def with_legacy_traces(experiment: Experiment) -> Experiment:
    return parse_table(mark_traces(as_table(experiment)), Experiment)


def as_begun(experiment: Experiment, folder: Path) -> Experiment:
    """The experiment, for the run in `folder` if there is one."""
    with contextlib.suppress(Refused), Record.open(folder) as record:
        if record.description().format == 1:
            return with_legacy_traces(experiment)
    return experiment
