"""Learns a device's idle power, and the power of work too short for its meter, from the run itself."""

from device_agent.energy.tally import Mark, Stretch, Tally

_QUIET_STRETCHES = 16
_MOST_TRAFFIC = 0.02  # of a quiet stretch's energy
_LONGEST_POOL = 10  # in the meter's shortest windows


class Calibration:
    """`given_watts` is an idle power that the owner has set. `assumed_watts` holds until one is measured."""

    def __init__(self, tally: Tally, shortest_s: float, given_watts: float | None, assumed_watts: float) -> None:
        self._tally, self._shortest_s = tally, shortest_s
        self._given_watts, self._assumed_watts = given_watts, assumed_watts
        self._pool_start: Mark | None = None
        self._pool_s = self._pool_joules = self._last_ended = 0.0

    @property
    def knows_idle(self) -> bool:
        return self._given_watts is not None or bool(self._tally.quiet_watts)

    @property
    def idle_watts(self) -> float:
        """The lower quartile of the quiet stretches, since other programs can only add to one."""
        if self._given_watts is not None:
            return self._given_watts
        quiet = sorted(self._tally.quiet_watts)
        return quiet[len(quiet) // 4] if quiet else self._assumed_watts

    @property
    def short_watts(self) -> float | None:
        """Above idle. None until a pool has been measured."""
        tally = self._tally
        return tally.short_joules / tally.short_s if tally.short_s and tally.short_joules > 0 else None

    def note_rest(self, stretch: Stretch, *, alone: bool) -> None:
        """Of a stretch without work. Where other devices may have worked in it, it can only lower the idle power."""
        joules = stretch.joules_without_traffic
        if not stretch.watched or joules <= 0 or self._pool_start is not None:
            return
        quiet = stretch.traffic_joules <= _MOST_TRAFFIC * joules
        if not self.knows_idle or (quiet and (alone or joules / stretch.seconds < self.idle_watts)):
            self._tally.quiet_watts = [*self._tally.quiet_watts, joules / stretch.seconds][-_QUIET_STRETCHES:]

    def note_short_work(self, stretch: Stretch, recorded_joules: float) -> None:
        """Adds it to the pool: a window that is long enough for the meter, with all the short work inside it."""
        self._pool_start, self._last_ended = self._pool_start or stretch.start, stretch.end.count.at
        self._pool_s += stretch.seconds
        self._pool_joules += recorded_joules

    def close_pool(self, mark: Mark, *, alone: bool) -> None:
        """Once a meter that lags has caught up, or the pool is so long that its lag matters little."""
        if self._pool_start is None:
            return
        pool, caught_up = Stretch(self._pool_start, mark), mark.count.at - self._last_ended >= self._shortest_s
        if caught_up or pool.seconds >= _LONGEST_POOL * self._shortest_s:
            if alone and pool.watched:
                other_work = pool.work_joules - self._pool_joules
                self._tally.short_joules += pool.joules_without_traffic - self.idle_watts * pool.seconds - other_work
                self._tally.short_s += self._pool_s
            self._pool_start, self._pool_s, self._pool_joules = None, 0.0, 0.0
