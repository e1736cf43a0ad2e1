"""The cheapest schedule under the fairness rules, as an integer programme for HiGHS.

Its linear relaxation is nearly whole, so the search for whole numbers needs only a few variables.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

_WHOLE = 1e-6  # how near to a whole number the solver's values come
_SEARCH_NODES = 200  # a limit in seconds would make the schedule depend on the machine


@dataclass(frozen=True)
class Problem:
    """Some rounds to fill one by one, and after them perhaps an interval for which turns are only set aside."""

    grams: Floats  # by device and round; infinite where the device cannot train
    per_round: int
    owed: NDArray[np.int64]  # the least turns that each device must still take
    room: NDArray[np.int64]  # and the most
    later_rounds: int = 0
    later_grams: Floats | None = None  # by device


@dataclass(frozen=True)
class Solution:
    """A schedule, and whether it fills every round and is proven to be the cheapest."""

    turns: NDArray[np.bool_]  # by device and round
    complete: bool  # whether every round is full, and every device has its least turns
    proven: bool  # whether no schedule is cheaper by more than the tolerance


def cheapest(problem: Problem, tolerance: float) -> Solution:
    """Never breaks the cap or picks a device twice running. It leaves a place empty only if it must."""
    programme = _Programme(problem)
    relaxed, reduced_costs = programme.relax()
    bound, best, proven = programme.costs @ relaxed, relaxed.round(), True
    if (fractional := np.abs(relaxed - best) > _WHOLE).any():
        undecided = np.isin(programme.owners, programme.owners[fractional]) | programme.is_shortfall
        best, _ = programme.search(relaxed, undecided, tolerance)
        if (gap := programme.costs @ best - bound) > tolerance * abs(bound):
            # To move a variable costs at least its reduced cost, so no better schedule moves any of the others.
            found, proven = programme.search(relaxed, undecided | (reduced_costs <= gap), tolerance)
            best = min(best, found, key=programme.costs.dot)
    turns = best[: programme.offered.size].reshape(programme.offered.shape)[:, : problem.grams.shape[1]]
    return Solution(turns > 0, not best[programme.is_shortfall].any(), proven)


class _Programme:
    """Minimise `costs @ x` where `rows @ x <= limits`.

    x holds the turns by device and period, then each period's empty places, then each device's missing turns.
    A period is one round, or all the later rounds together.
    """

    def __init__(self, problem: Problem) -> None:
        from scipy import sparse  # slow to import, and most runs never need it

        devices, rounds = problem.grams.shape
        grams, lengths = problem.grams, np.ones(rounds)
        if problem.later_rounds and problem.later_grams is not None:
            grams, lengths = np.column_stack([grams, problem.later_grams]), np.append(lengths, problem.later_rounds)
        periods, places = len(lengths), problem.per_round * lengths
        self.offered = np.isfinite(grams)
        grams = np.where(self.offered, grams, 0.0)
        cut_costs = grams / (np.abs(grams).max() or 1.0)
        # Filling one more place can shift a turn in every period. A missing turn is worse still.
        empty = 2.0 * (periods + 1)
        self.costs = np.concatenate([cut_costs.ravel(), np.full(periods, empty), np.full(devices, 2 * empty)])
        # Turns for at most half of the later rounds can always be spread out, whoever trained just before them.
        most = self.offered * np.maximum(1, lengths // 2)
        self._most = np.concatenate([most.ravel(), places, problem.owed])
        self.owners = np.concatenate([np.arange(devices).repeat(periods), np.full(periods + devices, -1)])
        self.is_shortfall = self.owners < 0

        each_device, each_period = sparse.identity(devices), sparse.identity(periods)
        by_period = sparse.kron(np.ones((1, devices)), each_period)
        by_device = sparse.kron(each_device, np.ones((1, periods)))
        neighbours = (each_period + sparse.eye(periods, k=1)).tocsr()[: rounds - 1]
        blocks = [
            [by_period, None, None],
            [-by_period, -each_period, None],
            [by_device, None, None],
            [-by_device, None, -each_device],
            [sparse.kron(each_device, neighbours), None, None],
        ]
        self._rows: Any = sparse.bmat(blocks, format="csc")
        self._limits = np.concatenate([places, -places, problem.room, -problem.owed, np.ones(devices * (rounds - 1))])

    def relax(self) -> tuple[Floats, Floats]:
        """The optimum in fractions, and each variable's reduced cost."""
        from scipy.optimize import linprog

        bounds = np.column_stack([np.zeros_like(self._most), self._most])
        result = linprog(self.costs, self._rows, self._limits, bounds=bounds, method="highs-ds")
        return result.x, np.abs(result.lower.marginals + result.upper.marginals)

    def search(self, relaxed: Floats, free: NDArray[np.bool_], tolerance: float) -> tuple[Floats, bool]:
        """The best whole numbers for the free variables, and whether they are proven so."""
        from scipy.optimize import milp

        values = np.where(free, 0.0, relaxed.round())
        result = milp(
            self.costs[free],
            integrality=1,
            bounds=(0, self._most[free]),
            constraints=(self._rows[:, free], -np.inf, self._limits - self._rows @ values),
            options={"mip_rel_gap": tolerance, "node_limit": _SEARCH_NODES},
        )
        if result.x is None:  # it gave up empty-handed; rounding down leaves places empty, but breaks no rule
            return np.where(self.is_shortfall, self._most, np.floor(relaxed + _WHOLE)), False
        values[free] = result.x.round()
        return values, result.success
