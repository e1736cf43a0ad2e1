"""The two common kinds of meter: one that tells the power, and one that counts energy."""

import contextlib
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from device_agent.meters.base import Energy, Meter, Unreadable
from device_agent.meters.support.window import MAX_JOULES

Sample = tuple[float, float]  # an instant, and the watts then

_COUNTER_GLANCE_S = 0.5
_LONGEST_SILENCE = 0.5  # of a window


class Poller:
    """Calls `poll` on a thread of its own until stopped, or until it raises."""

    def __init__(self, poll: Callable[[], object], period_s: float) -> None:
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(poll, period_s), daemon=True, name="lowtide-meter")
        self._thread.start()

    def stop(self) -> None:
        """Waits for the poll under way, and raises what a poll raised."""
        self._stopping.set()
        self._thread.join()
        if self._failure is not None:
            raise self._failure

    def _run(self, poll: Callable[[], object], period_s: float) -> None:
        try:
            while not self._stopping.wait(period_s):
                poll()
        except Exception as error:
            self._failure = error


def integrate(samples: Sequence[Sample], began: float, ended: float) -> float:
    """Trapezoids. Samples outside the window saw another load, so the first and last inside it are held."""
    inside = [sample for sample in samples if began <= sample[0] <= ended]
    if len(inside) < 2:
        raise Unreadable(f"{len(inside)} samples in {ended - began:.3g} s are too few.")
    steps = list(pairwise([(began, inside[0][1]), *inside, (ended, inside[-1][1])]))
    silence_s = max(end - start for (start, _), (end, _) in steps)
    if silence_s > _LONGEST_SILENCE * (ended - began):
        raise Unreadable(f"The meter was silent for {silence_s:.3g} s of {ended - began:.3g} s.")
    return sum((end - start) * (before + after) / 2 for (start, before), (end, after) in steps)


def increase(before: Sequence[float], after: Sequence[float], ranges: Sequence[float]) -> float | None:
    """Summed over counters that wrap at these ranges. Without ranges, None if one fell: it was reset."""
    steps = [now - last for now, last in zip(after, before, strict=True)]
    if ranges:
        return sum(step % span for step, span in zip(steps, ranges, strict=True))
    return sum(steps) if min(steps) >= 0 else None


@dataclass(frozen=True, slots=True)
class Readout:
    """What a meter shows at one instant: its power, its counters, or both."""

    watts: float | None = None
    counters_joules: tuple[float, ...] = ()

    def checked(self) -> Self:
        if not all(0 <= figure < MAX_JOULES for figure in (self.watts or 0, *self.counters_joules)):
            raise Unreadable("The meter gave an impossible figure.")
        return self


class ContinuousMeter(Meter):
    """A meter that can also be read without a break. If it sees the whole device, it is read through the whole run."""

    period_s: float
    ranges_joules: Sequence[float] = ()  # at which each counter wraps; without, one that falls was reset
    step_joules = 0.0  # of its counters, where it also tells the power

    @abstractmethod
    def readouts(self) -> AbstractContextManager[Callable[[], Readout]]:
        """Gives a function that reads the meter at once, or raises Unreadable."""


class SampledMeter(ContinuousMeter):
    """A meter that gives the power. Implement `watts`, which is sampled and integrated."""

    period_s = 0.1
    shortest_s = 1.0

    @abstractmethod
    def watts(self) -> float: ...

    @contextlib.contextmanager
    def readouts(self) -> Iterator[Callable[[], Readout]]:
        yield lambda: Readout(float(self.watts()))

    def start(self) -> None:
        samples: list[Sample] = []

        def sample() -> None:
            samples.append((self.place.clock(), self.watts()))

        self._samples, self._poller = samples, Poller(sample, self.period_s)

    def stop(self, began: float, ended: float) -> Energy:
        self._poller.stop()
        return Energy(integrate(self._samples, began, ended))


class CountingMeter(ContinuousMeter):
    """A meter that counts energy. Implement `counters_joules`, whose increase is summed."""

    period_s = 5.0  # two reads cannot tell one wrap from two

    @abstractmethod
    def counters_joules(self) -> Sequence[float]: ...

    @contextlib.contextmanager
    def readouts(self) -> Iterator[Callable[[], Readout]]:
        yield lambda: Readout(None, tuple(map(float, self.counters_joules())))

    def start(self) -> None:
        self._last, self._joules = self.counters_joules(), 0.0
        self._poller = Poller(self._advance_if_readable, self.period_s)

    def stop(self, began: float, ended: float) -> Energy:
        self._poller.stop()
        self._advance()
        if self._joules == 0:
            raise Unreadable("The counter did not move.")
        return Energy(self._joules)

    def watts(self) -> float:
        self.start()
        began = self.place.clock()
        time.sleep(_COUNTER_GLANCE_S)
        ended = self.place.clock()
        return self.stop(began, ended).joules / (ended - began)

    def _advance_if_readable(self) -> None:
        with contextlib.suppress(Unreadable):  # the next read makes up for it
            self._advance()

    def _advance(self) -> None:
        counters = self.counters_joules()
        if (joules := increase(self._last, counters, self.ranges_joules)) is None:
            raise Unreadable("The counter was reset.")
        self._last, self._joules = counters, self._joules + joules
