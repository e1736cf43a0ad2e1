"""Calls a user's function as each round commits."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TypeAlias

from lowtide.runner.handle import Observer
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.errors import Failed, Refused

OnRound: TypeAlias = Callable[[RoundRecord, float], object]


class _Callback(Observer):
    """Its exception crosses the engine as Failed, which stops the run resumably in any process."""

    def __init__(self, function: OnRound) -> None:
        self._function = function
        self.error: Exception | None = None

    def committed(self, round: RoundRecord, grams: float) -> None:
        try:
            self._function(round, grams)
        except Exception as error:
            self.error = error
            raise Failed(f"The progress function raised {error!r} after round {round.round + 1}.") from error


@contextlib.contextmanager
def calling(function: OnRound) -> Iterator[Observer]:
    """An observer that calls the function. What that raises leaves this block as it was raised."""
    try:
        inspect.signature(function).bind(None, 0.0)
    except TypeError:
        raise Refused("progress is called as progress(round, grams), so give it two parameters.") from None
    except ValueError:
        pass  # some of Python's own functions have no signature
    callback = _Callback(function)
    try:
        yield callback
    except Failed:
        if callback.error is None:
            raise
    if callback.error is not None:
        raise callback.error
