"""A cell as work to be done, and the news of it."""

from dataclasses import dataclass
from pathlib import Path

from lowtide.runner.handle import Observer
from lowtide.runner.supervised import warm_context
from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.description import describe
from lowtide_coordinator.storage.record import Description
from lowtide_core.errors import Failed, Refused
from lowtide_core.plugins import names_code
from lowtide_core.processes.supervisor import supervise
from lowtide_core.runtime.policy import RunPolicy
from lowtide_core.settings import as_table


@dataclass(frozen=True)
class CellJob:
    """The run of one cell."""

    experiment: Experiment
    policy: RunPolicy
    folder: Path
    cache: Path | None = None  # stands in for the machine's own cache of data sets

    def describe(self) -> Description:
        """Raises Refused if it cannot run, and Failed if users' code crashes or stalls as it is loaded."""
        if names_code(as_table(self.experiment)):
            return supervise(self._describe, Observer(), warm_context(self.experiment))
        return self._describe()

    def _describe(self, _: Observer | None = None) -> Description:
        return describe(prepare(self.experiment, self.policy))


@dataclass(frozen=True)
class Advanced:
    """A cell has committed another round."""

    job: CellJob
    share: float  # of its rounds


@dataclass(frozen=True)
class Ended:
    """A cell has finished, or failed."""

    job: CellJob
    error: str = ""


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, Refused | Failed) else f"{type(error).__name__}: {error}"
