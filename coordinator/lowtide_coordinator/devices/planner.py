"""Runs the strategy for the open round, and ahead of time, to learn how long each device may sleep."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.devices.registry import DeviceRegistry
from lowtide_coordinator.selection.base import DeviceView, FleetView, StrategyState, Traffic
from lowtide_coordinator.selection.support.array_list import ArrayList
from lowtide_coordinator.storage.progress import Progress
from lowtide_core.errors import Failed
from lowtide_core.processes.watchdog import watched


@dataclass
class Plan:
    """The selections that are predicted, from round `first` on."""

    first: int = 0
    selections: list[tuple[int, ...]] = field(default_factory=list)
    state: StrategyState = field(default_factory=dict)  # as the last of them left the strategy
    counts: tuple[tuple[int, int], ...] = ()  # in a snapshot: devices' trainings after the last of them, unless 0

    @property
    def end(self) -> int:
        return self.first + len(self.selections)


class Planner:
    """Predicts the coming rounds' selections, for the leases. Each round's real selection is made afresh.

    A device under a lease cannot be reached, so it is skipped if the selection turns out to differ from the plan.
    """

    def __init__(self, resolved: ResolvedExperiment, registry: DeviceRegistry, progress: Progress, plan: Plan) -> None:
        self.resolved, self.registry, self.devices, self.progress = resolved, registry, registry.devices, progress
        self._columns, self._views = registry.columns, _DeviceViews(registry)
        self._traffic = Traffic(resolved.codec.update_bytes, resolved.codec.model_bytes, resolved.accountant)
        times, counts = np.zeros(len(self.devices), np.int64), np.array(plan.counts, np.int64).reshape(-1, 2)
        times[counts[:, 0]] = counts[:, 1]
        self._adopt(plan, times)

    def snapshot(self) -> Plan:
        counted = np.flatnonzero(self._times)
        return replace(self.plan, counts=tuple(zip(counted.tolist(), self._times[counted].tolist(), strict=True)))

    def view(self) -> FleetView:
        """The fleet as it truly is at the open round."""
        progress, times = self.progress, self._columns.by_device(self._columns["trainings"])
        return self.view_of(progress.round, times, progress.previous, progress.strategy_state)

    def missed_sleepers(self, fleet: FleetView, selected: Sequence[int]) -> list[int]:
        """If their leases have left this selection short, the devices that would have filled it."""
        if len(selected) >= fleet.per_round or len(wanted := self.ask_strategy(fleet)[0]) <= len(selected):
            return []
        return [index for index in wanted if self.devices[index].until > fleet.round]

    def choose(self, fleet: FleetView) -> tuple[tuple[int, ...], StrategyState]:
        selected, state = self.ask_strategy(fleet)
        if any(self.devices[index].until > fleet.round for index in selected):
            available = np.asarray(fleet.available)
            reachable = available[self._columns.by_device(self._columns["until"] <= fleet.round)[available]]
            return self.ask_strategy(replace(fleet, available=ArrayList[int](reachable)))
        return selected, state

    def advance(self) -> None:
        """Takes in the open round's schedule, and plans as far ahead as every device's estimates reach."""
        progress, config = self.progress, self.resolved.config
        assert progress.selected is not None
        plan, columns = self.plan, self._columns
        while plan.selections and plan.first < progress.round:
            plan.first += 1
            for index in plan.selections.pop(0):
                self._turns[index].popleft()
        if plan.selections[:1] != [progress.selected]:
            times = columns.by_device(columns["trainings"] - (columns["began_in"] == progress.round))
            self._adopt(plan := Plan(progress.round), times)
            self._append(progress.selected, progress.strategy_state)
        if config.sleeps and self.resolved.foreseeable and self.resolved.mode.selects:
            valid_until = columns["valid_until"][columns["active"]]
            end = int(valid_until.min()) if len(valid_until) else 0
            for round in range(plan.end, min(end, config.rounds, progress.round + 2 * config.horizon)):
                self._append(*self.choose(self.view_of(round, self._times.copy(), plan.selections[-1], plan.state)))

    def next_turn(self, device_index: int, first: int) -> int:
        """The first round from `first` on in which the device may be selected."""
        turns = self._turns.get(device_index, ())
        if (turn := next((round for round in turns if round >= first), None)) is not None:
            return turn
        unplanned = first if self.resolved.experiment.is_one_shot else max(first, self.plan.end)  # it is owed a turn
        device = self.devices[device_index]
        usable = (round for round in range(unplanned, device.valid_until) if device.estimate(round) != math.inf)
        return next(usable, max(unplanned, device.valid_until))

    def _adopt(self, plan: Plan, times: NDArray[np.int64]) -> None:
        self.plan, self._times = plan, times  # each device's trainings after the plan's last round
        self._turns: defaultdict[int, deque[int]] = defaultdict(deque)  # each device's planned rounds
        for round, selected in enumerate(plan.selections, plan.first):
            for index in selected:
                self._turns[index].append(round)

    def _append(self, selected: tuple[int, ...], state: StrategyState) -> None:
        self.registry.separate(selected)
        self._times[list(selected)] += 1
        for index in selected:
            self._turns[index].append(self.plan.end)
        self.plan.selections.append(selected)
        self.plan.state = state

    def view_of(self, round: int, times: ArrayLike, previous: tuple[int, ...], state: StrategyState) -> FleetView:
        experiment, columns = self.resolved.experiment, self._columns
        estimates = columns.estimates(round)
        usable = columns.by_device(np.isfinite(estimates) & columns["active"])
        if experiment.is_one_shot:  # nobody goes twice
            usable[np.flatnonzero(np.frombuffer(self.progress.counted, bool))] = False
            usable[[index for index, turns in self._turns.items() if turns and round > self.progress.round]] = False
        available = ArrayList[int](np.flatnonzero(usable))
        run, grams = (experiment.rounds, experiment.seed, experiment.selection.widened), columns.by_device(estimates)
        fleet = FleetView(round, *run, available, ArrayList(grams), ArrayList(times), frozenset(previous), self._views)
        validation, anew = self.progress.validation, columns.has_estimates_made_in(round)
        return replace(fleet, validation=validation, memory=state, traffic=self._traffic, new_forecast=anew)

    def ask_strategy(self, fleet: FleetView) -> tuple[tuple[int, ...], StrategyState]:
        """Its checked choice, and its memory afterwards. It is given copies of what it might change."""
        name, available = self.resolved.experiment.selection.strategy, np.asarray(fleet.available, np.intp)
        memory = {key: list(values) for key, values in fleet.memory.items()}
        fleet = replace(fleet, available=ArrayList(available), memory=memory)
        try:
            with watched("The strategy", loading=True):
                chosen = list(self.resolved.strategy.select(fleet)) if fleet.available else []
            state = {str(key): [float(value) for value in values] for key, values in fleet.memory.items()}
        except Exception as error:
            raise Failed(f"The strategy {name} failed in round {fleet.round + 1}: {error!r}") from error
        distinct = all(isinstance(index, Integral) for index in chosen) and len(set(chosen)) == len(chosen)
        if not (distinct and _are_among(chosen, available)):
            raise Failed(f"The strategy {name} must return distinct devices from fleet.available, not {chosen}.")
        return tuple(sorted(map(int, chosen))), state


def _are_among(indices: Sequence[int], ascending: NDArray[np.intp]) -> bool:
    if not indices or min(indices) < ascending[0] or max(indices) > ascending[-1]:
        return not indices
    return bool((ascending[ascending.searchsorted(indices)] == indices).all())


@dataclass(frozen=True)
class _DeviceViews(Sequence[DeviceView]):
    """`fleet.devices`, in which a device of a cohort has its own name."""

    registry: DeviceRegistry

    def __len__(self) -> int:
        return len(self.registry.devices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        device = self.registry.devices[index]
        return device if device.stands_for == 1 else _Member(device, self.registry.name_of(index % len(self)))


@dataclass(slots=True)
class _Member:
    cohort: DeviceRecord
    name: str

    def __getattr__(self, name: str) -> object:
        return getattr(self.cohort, name)
