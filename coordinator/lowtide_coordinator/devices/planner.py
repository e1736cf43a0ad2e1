"""Runs the strategy for the open round, and ahead of time, to learn how long each device may sleep."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.selection.base import FleetView, StrategyState, Traffic
from lowtide_coordinator.storage.progress import Progress
from lowtide_core.errors import Failed


@dataclass(frozen=True)
class _Planned:
    round: int
    selected: tuple[int, ...]
    state: StrategyState  # as the strategy left it


class Planner:
    """Predicts the coming rounds' selections, for the leases. Each round's real selection is made afresh.

    A device under a lease cannot be reached, so it is skipped if the selection turns out to differ from the plan.
    """

    def __init__(self, resolved: ResolvedExperiment, devices: list[DeviceRecord], progress: Progress) -> None:
        self.resolved, self.devices, self.progress = resolved, devices, progress
        self._traffic = Traffic(resolved.codec.update_bytes, resolved.codec.model_bytes, resolved.accountant)
        self._plan: deque[_Planned] = deque()  # from the open round on
        self._times: list[int] = []  # the counts at the plan's end
        self._turns: dict[int, deque[int]] = {}  # each device's planned rounds

    def view(self) -> FleetView:
        """The fleet as it truly is at the open round."""
        progress, times = self.progress, [device.trainings for device in self.devices]
        return self._view(progress.round, times, progress.previous, progress.strategy_state)

    def choose(self, fleet: FleetView) -> tuple[tuple[int, ...], StrategyState]:
        selected, state = self._ask_strategy(fleet)
        if any(self.devices[index].until > fleet.round for index in selected):
            reachable = [index for index in fleet.available if self.devices[index].until <= fleet.round]
            return self._ask_strategy(replace(fleet, available=reachable))
        return selected, state

    def advance(self) -> None:
        """Takes in the open round's schedule, and plans as far ahead as every device's estimates reach."""
        progress, config = self.progress, self.resolved.config
        assert progress.selected is not None
        while self._plan and self._plan[0].round < progress.round:
            for index in self._plan.popleft().selected:
                self._turns[index].popleft()
        if not self._plan or self._plan[0].selected != progress.selected:
            self._plan, self._turns = deque(), {}
            self._times = [device.trainings - (device.began_in == progress.round) for device in self.devices]
            self._append(_Planned(progress.round, progress.selected, progress.strategy_state))
        if config.sleeps and self.resolved.strategy.foreseeable and self.resolved.mode.selects:
            end = min((device.valid_until for device in self.devices if device.active), default=0)
            for round in range(self._plan[-1].round + 1, min(end, config.rounds, progress.round + 2 * config.horizon)):
                last = self._plan[-1]
                self._append(_Planned(round, *self.choose(self._view(round, self._times, last.selected, last.state))))

    def next_turn(self, device_index: int, first: int) -> int:
        """The first round from `first` on in which the device may be selected."""
        unplanned = max(first, self._plan[-1].round + 1) if self._plan else first
        return next((round for round in self._turns.get(device_index, ()) if round >= first), unplanned)

    def _append(self, planned: _Planned) -> None:
        self._plan.append(planned)
        for index in planned.selected:
            self._times[index] += 1
            self._turns.setdefault(index, deque()).append(planned.round)

    def _view(self, round: int, times: Sequence[int], previous: tuple[int, ...], state: StrategyState) -> FleetView:
        experiment, devices = self.resolved.experiment, self.devices
        grams = [device.estimate(round) for device in devices]
        available = [d.device_index for d, g in zip(devices, grams, strict=True) if math.isfinite(g) and d.active]
        run, history = (experiment.rounds, experiment.seed, experiment.selection), (tuple(times), frozenset(previous))
        validation = self.progress.validation
        anew = any(device.estimates.made_in == round for device in devices if device.estimates)
        return FleetView(round, *run, available, grams, *history, devices, validation, state, self._traffic, anew)

    def _ask_strategy(self, fleet: FleetView) -> tuple[tuple[int, ...], StrategyState]:
        fleet = replace(fleet, memory={key: list(values) for key, values in fleet.memory.items()})
        name = self.resolved.experiment.selection.strategy
        try:
            chosen = list(self.resolved.strategy.select(fleet)) if fleet.available else []
            state = {str(key): [float(value) for value in values] for key, values in fleet.memory.items()}
        except Exception as error:
            raise Failed(f"The strategy {name} failed in round {fleet.round}: {error!r}") from error
        distinct = all(isinstance(index, Integral) for index in chosen) and len(set(chosen)) == len(chosen)
        if not distinct or set(chosen).difference(fleet.available):
            raise Failed(f"The strategy {name} must return distinct devices from fleet.available, not {chosen}.")
        return tuple(sorted(map(int, chosen))), state
