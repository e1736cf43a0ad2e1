"""When rounds open, and so how long a device that is not needed may sleep."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lowtide_core.runtime.coroutines import Coroutine, nothing
from lowtide_core.runtime.port import Port

_SHORTEST_SLEEP_S = 0.25  # below this, reconnecting costs more than staying


class Pace:
    """Says when rounds open, and so how long a device may sleep."""

    # In a replay: the seconds from the assignment of a device's task in a round to its outcome.
    task_s: Callable[[int, int], float] | None = None

    def opens_at(self, round: int) -> float:
        raise NotImplementedError

    def sleep_s(self, until: int, round: int, now: float) -> float:
        """How long to sleep so as to be back for `until`, or 0 to stay awake. `round` is the open one."""
        raise NotImplementedError

    def opened(self, now: float) -> None: ...

    def expect(self, first: int, openings: Sequence[float]) -> None:
        """A mode's own guess of when the rounds from `first` on will open."""

    def wait_for_messages(self, port: Port) -> Coroutine[None]:
        """In a replay, waits until no message is under way. Only then can a device be taken out of its cohort."""
        yield from nothing()

    def wait_before_commit(self, port: Port) -> Coroutine[None]:
        """Waits for whatever must end before the open round is committed."""
        yield from nothing()

    def closed(self, now: float, working_s: float) -> None:
        """`working_s` leaves out the wait for sleeping devices, or oversleeping would feed on itself."""


@dataclass(frozen=True)
class FixedPace(Pace):
    """Rounds open at set times: on the wall clock, and on a replay's virtual one."""

    origin: float
    round_s: float
    margin_s: float  # for a device to wake and connect

    def opens_at(self, round: int) -> float:
        return self.origin + round * self.round_s

    def sleep_s(self, until: int, round: int, now: float) -> float:
        seconds = self.opens_at(until) - self.margin_s - now
        return seconds if seconds >= _SHORTEST_SLEEP_S else 0.0


@dataclass
class BackToBackPace(Pace):
    """Each round opens as soon as the last has closed. Devices wake early rather than late."""

    _recent_s: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    _opened_at: float | None = None
    _closed: int = 0
    _expected: dict[int, float] = field(default_factory=dict)  # openings, by round

    def opens_at(self, round: int) -> float:
        return -math.inf

    def sleep_s(self, until: int, round: int, now: float) -> float:
        if self._expected:
            seconds = self._expected.get(min(until, next(reversed(self._expected))), now) - now
            return seconds if seconds >= _SHORTEST_SLEEP_S else 0.0
        running_s = 0.0 if self._opened_at is None else now - self._opened_at
        if not self._recent_s:  # nothing to go by yet
            return max(2 * _SHORTEST_SLEEP_S, running_s / 2) if until > round + 1 else 0.0
        round_s = min(self._recent_s)
        # The first rounds are slowed by imports and downloads, so after n of them a device sleeps n² + 1 at most.
        rounds = min(until - round, self._closed**2 + 1)
        seconds = 0.9 * (rounds * round_s - min(running_s, round_s))
        return seconds if seconds >= _SHORTEST_SLEEP_S else 0.0

    def opened(self, now: float) -> None:
        self._opened_at = now

    def expect(self, first: int, openings: Sequence[float]) -> None:
        self._expected = dict(enumerate(openings, first))

    def closed(self, now: float, working_s: float) -> None:
        self._recent_s.append(working_s)
        self._closed += 1
        self._opened_at = now
