"""Reads a run's folder."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Description, Record
from lowtide_coordinator.storage.status import RunStatus, run_status
from lowtide_coordinator.storage.summary import Summary, scored_rounds, summarise
from lowtide_core.accounting.ledger import Entry
from lowtide_core.errors import require

__all__ = ["Entry", "Result", "RoundRecord", "Summary", "read"]


@dataclass(frozen=True)
class Result:
    """A run. Its totals are read at once, and the rest when it is asked for."""

    folder: Path
    summary: Summary
    description: Description = field(repr=False)  # the experiment as resolved, with versions and hashes

    @functools.cached_property
    def rounds(self) -> list[RoundRecord]:
        with Record.open(self.folder) as record:
            return scored_rounds(record)

    def status(self) -> RunStatus:
        """As it is now. Unlike the summary, it tells a run that goes on from one that was killed."""
        return run_status(self.folder)

    def ledger(self) -> Iterator[Entry]:
        """Every row, by round, device and activity."""
        with Record.open(self.folder) as record:
            yield from record.ledger()

    def weights(self) -> dict[str, NDArray[Any]]:
        """The final model, under the names of its `state_dict`."""
        path = self.folder / "model.safetensors"
        require(path.is_file(), f"The run in {self.folder} has no model: it is unfinished, or did not train.")
        return safetensors.numpy.load_file(path)


def read(folder: str | Path) -> Result:
    """The run in `folder`, finished or not."""
    folder = Path(folder).absolute()
    with Record.open(folder) as record:
        return Result(folder, summarise(record), record.description())
