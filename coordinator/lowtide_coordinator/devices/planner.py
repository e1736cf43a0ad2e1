"""Runs the strategy for the open round, and ahead of time, to learn how long each device may sleep."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.selection.base import FleetView, StrategyState, Traffic
from lowtide_coordinator.storage.progress import Progress
from lowtide_core.errors import Failed
from lowtide_core.processes.watchdog import watched


@dataclass
class Plan:
    """The selections that are predicted, from round `first` on."""

    first: int = 0
    selections: list[tuple[int, ...]] = field(default_factory=list)
    state: StrategyState = field(default_factory=dict)  # as the last of them left the strategy
    times: list[int] = field(default_factory=list)  # each device's count after the last of them

    @property
    def end(self) -> int:
        return self.first + len(self.selections)


class Planner:
    """Predicts the coming rounds' selections, for the leases. Each round's real selection is made afresh.

    A device under a lease cannot be reached, so it is skipped if the selection turns out to differ from the plan.
    """

    def __init__(
        self, resolved: ResolvedExperiment, devices: list[DeviceRecord], progress: Progress, plan: Plan
    ) -> None:
        self.resolved, self.devices, self.progress = resolved, devices, progress
        self._traffic = Traffic(resolved.codec.update_bytes, resolved.codec.model_bytes, resolved.accountant)
        self._adopt(plan)

    def view(self) -> FleetView:
        """The fleet as it truly is at the open round."""
        progress, times = self.progress, [device.trainings for device in self.devices]
        return self._view(progress.round, times, progress.previous, progress.strategy_state)

    def missed_sleepers(self, fleet: FleetView, selected: Sequence[int]) -> list[int]:
        """If their leases have left this selection short, the devices that would have filled it."""
        if len(selected) >= fleet.per_round or len(wanted := self._ask_strategy(fleet)[0]) <= len(selected):
            return []
        return [index for index in wanted if self.devices[index].until > fleet.round]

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
        plan = self.plan
        while plan.selections and plan.first < progress.round:
            plan.first += 1
            for index in plan.selections.pop(0):
                self._turns[index].popleft()
        if plan.selections[:1] != [progress.selected]:
            times = [device.trainings - (device.began_in == progress.round) for device in self.devices]
            self._adopt(plan := Plan(progress.round, times=times))
            self._append(progress.selected, progress.strategy_state)
        if config.sleeps and self.resolved.strategy.foreseeable and self.resolved.mode.selects:
            end = min((device.valid_until for device in self.devices if device.active), default=0)
            for round in range(plan.end, min(end, config.rounds, progress.round + 2 * config.horizon)):
                self._append(*self.choose(self._view(round, plan.times, plan.selections[-1], plan.state)))

    def next_turn(self, device_index: int, first: int) -> int:
        """The first round from `first` on in which the device may be selected."""
        return next((round for round in self._turns[device_index] if round >= first), max(first, self.plan.end))

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        self._turns: defaultdict[int, deque[int]] = defaultdict(deque)  # each device's planned rounds
        for round, selected in enumerate(plan.selections, plan.first):
            for index in selected:
                self._turns[index].append(round)

    def _append(self, selected: tuple[int, ...], state: StrategyState) -> None:
        for index in selected:
            self.plan.times[index] += 1
            self._turns[index].append(self.plan.end)
        self.plan.selections.append(selected)
        self.plan.state = state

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
            with watched("The strategy", loading=True):
                chosen = list(self.resolved.strategy.select(fleet)) if fleet.available else []
            state = {str(key): [float(value) for value in values] for key, values in fleet.memory.items()}
        except Exception as error:
            raise Failed(f"The strategy {name} failed in round {fleet.round + 1}: {error!r}") from error
        distinct = all(isinstance(index, Integral) for index in chosen) and len(set(chosen)) == len(chosen)
        if not distinct or set(chosen).difference(fleet.available):
            raise Failed(f"The strategy {name} must return distinct devices from fleet.available, not {chosen}.")
        return tuple(sorted(map(int, chosen))), state
