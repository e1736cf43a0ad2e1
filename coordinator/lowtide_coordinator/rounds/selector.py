"""Gets each round its devices: waits for their estimates, runs the strategy, and publishes the schedule."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lowtide_coordinator.aggregation.global_model import GlobalModel
from lowtide_coordinator.devices.manager import REVOKED, DeviceManager
from lowtide_coordinator.devices.planner import Planner
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes.base import Round
from lowtide_coordinator.rounds.budget import Budget
from lowtide_coordinator.rounds.dispatcher import WAKING_S, Dispatcher, TaskSpec, gather
from lowtide_coordinator.rounds.pace import Pace
from lowtide_coordinator.selection.base import StrategyState
from lowtide_coordinator.selection.support.array_list import ArrayList
from lowtide_core.errors import Failed
from lowtide_core.grid.clock import parse_duration
from lowtide_core.limits import MAX_PACKET_BYTES
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.messages import PROBE, Message, Schedule, ScheduleTable, Task
from lowtide_core.runtime import events
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_core.runtime.machine import Machine


class Selector:
    """Selects devices, and stores the choice, so that a restart in mid-round finds the same ones."""

    def __init__(
        self,
        machine: Machine,
        planner: Planner,
        manager: DeviceManager,
        dispatcher: Dispatcher,
        model: GlobalModel,
        pace: Pace,
    ) -> None:
        self._machine, self._planner, self._manager = machine, planner, manager
        self._dispatcher, self._model, self._pace, self._registry = dispatcher, model, pace, planner.registry
        self._resolved, self._progress, self._devices = planner.resolved, planner.progress, planner.devices

    def wait_for_fleet(self) -> Coroutine[None]:
        """Before the first round. Real devices that take too long may join later."""
        join_s = parse_duration(self._resolved.experiment.timing.join)
        deadline = self._machine.port.now + join_s if self._resolved.policy.real_devices else math.inf
        awaited = (device.device_index for device in self._registry.records)
        yield from self._manager.wait_for(awaited, lambda d: d.active or d.problem, deadline)
        if missing := [device.name or "a device not yet enrolled" for device in self._devices if not device.active]:
            self._machine.notify(f"Going ahead without {', '.join(missing[:10])}, which may join later.")
        self._progress.fleet_joined, self._progress.unsaved = len(missing) < len(self._devices), True
        self.publish(with_table=True)

    def open_round(self, budget: Budget) -> Coroutine[Round | None]:
        """None if the round could overrun the carbon budget, which ends the run."""
        progress = self._progress
        if progress.selected is None:
            yield from self.wait_for_estimates()
            if self._resolved.mode.selects:
                yield from self._probe(budget)
                yield from self._pace.wait_for_messages(self._machine.port)
            if progress.ended:
                return None
            selected, state = (yield from self._choose()) if self._resolved.mode.selects else ((), {})
            progress.ended, progress.unsaved = budget.refusal(self.round_of(selected)), True
            if progress.ended:
                return None
            progress.strategy_state = state
            self._select(selected)
        self._planner.advance()
        self.publish()
        return self.round_of(progress.selected or ())

    def estimated_until(self) -> int:
        """The first round for which some device that is free has no estimate yet."""
        valid_until, soonest = self._registry.columns["valid_until"][self._free()], self._progress.round + 1
        return max(soonest, int(valid_until.min())) if len(valid_until) else soonest

    def select_ahead(
        self, round: int, count: int, first_turn: int, at_work: Collection[int], queued: Collection[int]
    ) -> tuple[int, ...]:
        """Asks the strategy for `count` further devices, to start in that round. Turns already given count as taken."""
        progress, devices, columns = self._progress, self._devices, self._registry.columns
        times = columns.by_device(columns["trainings"])
        times[[*queued, *(i for i in at_work if devices[i].began_in < devices[i].selected_in)]] += 1
        fleet = self._planner.view_of(round, times, progress.previous, progress.strategy_state)
        available = np.asarray(fleet.available)
        free = ArrayList[int](available[np.isin(available, [*at_work, *queued], invert=True)])
        fleet = replace(fleet, available=free, settings=replace(fleet.settings, per_round=count), first_turn=first_turn)
        selected, progress.strategy_state = self._planner.ask_strategy(fleet)
        return selected

    def select_now(self, device_index: int) -> None:
        """Adds it to the open round."""
        progress, device = self._progress, self._devices[device_index]
        progress.selected = (*(progress.selected or ()), device_index)
        device.select(progress.round)
        self._manager.changed(device)
        if self._resolved.policy.real_time and not device.awake:
            self._manager.wake(device)

    def release_others(self, but: Collection[int] = ()) -> None:
        """Call it once the round's tasks are assigned: every device without one may now sleep, `but` for these."""
        self._progress.assigned_round, self._manager.held_awake = self._progress.round, set(but)
        self._manager.release_idle()

    def select_latecomers(self) -> Coroutine[bool]:
        """Waits for a device that was absent as the round opened, and adds it. False if there is none to wait for."""
        progress, manager, selected = self._progress, self._manager, set(self._progress.selected or ())
        absent = [d.device_index for d in self._devices if not (d.active or d.problem or d.device_index in selected)]
        if absent and set(self._planner.view().available) <= selected:
            manager.held_awake.update(absent)
            yield from manager.wait_for(absent, lambda d: d.active or d.problem, math.inf, spare=len(absent) - 1)
        added = set(self._planner.view().available) - selected
        self._select(tuple(sorted(selected | added)))
        manager.held_awake, progress.unsaved = selected | added, True
        return bool(absent or added)

    def estimates(self, round: Round, chosen: Sequence[int]) -> tuple[float, float]:
        """The chosen devices' grams, and the expected grams of as many drawn at random."""
        columns = self._registry.columns
        offered = columns.by_device(columns.estimates(round.number))[np.asarray(round.active, int)]
        offered = offered[np.isfinite(offered)]
        own = [grams for index in chosen if math.isfinite(grams := self._devices[index].estimate(round.number))]
        return math.fsum(own), len(own) * float(offered.sum()) / max(1, len(offered))

    def publish(self, *, with_table: bool = False) -> None:
        progress, experiment = self._progress, self._resolved.experiment
        if with_table:
            rows = (
                self._resolved.strategy.table(experiment.selection.widened, len(self._devices), experiment.rounds) or []
            )
            names = tuple(map(self._registry.name_of, range(len(self._devices)))) if rows else ()
            table = ScheduleTable(progress.run, experiment.rounds, names, tuple(map(tuple, rows)))
            self._retain(topics.TABLE, table, lasting=bool(rows))
        names = tuple(self._devices[index].name for index in progress.selected or ())
        schedule = Schedule(progress.run, progress.round, names, progress.finished)
        self._retain(topics.SCHEDULE, schedule, lasting=progress.finished)

    def wait_for_estimates(self, patience_s: float = math.inf) -> Coroutine[None]:
        """Those that this round needs, from enough devices to make a quorum. Devices at work are not waited for."""
        port, devices, manager = self._machine.port, self._devices, self._manager
        columns = self._registry.columns
        experiment, grace_s = self._resolved.experiment, min(patience_s, self._resolved.grace_s)
        needed = experiment.timing.quorum_of(self._resolved.mode.updates_per_merge(experiment))

        def is_ready(device: DeviceRecord) -> bool:
            return device.valid_until > self._progress.round or not device.active

        while True:
            late = [device for device in self._registry.absent() if device.participation == "late" and device.awake]
            for device in late:
                manager.instruct(device)
            if late:
                yield from manager.wait_for([d.device_index for d in late], lambda d: d.active, port.now + WAKING_S)
            if behind := columns.where(self._free() & (columns["valid_until"] <= self._progress.round)):
                for device in behind:
                    if device.awake:
                        manager.instruct(device)
                deadline = max(port.now, *(device.due for device in behind)) + grace_s
                for index in (yield from manager.wait_for([d.device_index for d in behind], is_ready, deadline)):
                    devices[index].apply("misses a deadline")
                    manager.changed(devices[index])
            if (active := self._registry.count_active()) >= needed:
                return
            if all(device.problem for device in devices):
                raise Failed(f"No device can take part. {devices[0].name}: {devices[0].problem}")
            if sum(device.problem != REVOKED for device in devices) < needed:
                raise Failed(f"A round needs {needed} devices, and too many of the run's have been revoked.")
            self._machine.notify(f"Waiting for devices: {active} are present, and a round needs {needed}.")
            yield from self._wait_for_an_absent_device(needed)

    def _wait_for_an_absent_device(self, needed: int) -> Coroutine[None]:
        """Until one comes or refuses. If too many have refused, their owners have `timing.join` to mend the cause."""
        absent = {d.device_index: d.problem for d in self._registry.absent() if d.problem != REVOKED}
        refusing = [device for device in self._devices if device.problem]
        too_few = len(self._devices) - len(refusing) < needed
        wait_s = parse_duration(self._resolved.experiment.timing.join) if too_few else math.inf

        def has_changed(device: DeviceRecord) -> bool:
            return (
                device.active or device.problem == REVOKED or bool(device.problem) > bool(absent[device.device_index])
            )

        deadline = self._machine.port.now + wait_s
        unchanged = yield from self._manager.wait_for(absent, has_changed, deadline, spare=len(absent) - 1)
        if too_few and len(unchanged) == len(absent):
            raise Failed(
                f"A round needs {needed} devices, and {len(refusing)} of the {len(self._devices)} cannot take part. "
                f"{refusing[0].name}: {refusing[0].problem}"
            )

    def _free(self) -> NDArray[np.bool_]:
        """For each row of the columns, whether its device is active and has no task."""
        columns = self._registry.columns
        free = columns["active"].copy()
        free[columns.rows[list(self._manager.tasks)]] = False
        return free

    def _probe(self, budget: Budget) -> Coroutine[None]:
        """Ends the run instead, if the budget leaves no room for the probes and the cheapest round after them."""
        strategy, progress = self._resolved.strategy, self._progress
        if strategy.probes:
            yield from self._pace.wait_for_messages(self._machine.port)
        if not (strategy.probes and (fleet := self._planner.view()).available):
            return
        if candidates := tuple(map(int, strategy.candidates(fleet))):
            cheapest = tuple(sorted(candidates, key=fleet.grams.__getitem__)[: fleet.per_round])
            progress.ended, progress.unsaved = budget.refusal(self.round_of(cheapest), candidates), True
        if candidates and not progress.ended:
            self._registry.separate(candidates)
            version = yield from compute(lambda: self._model.publish(fleet.round))
            probe = TaskSpec(Task(fleet.round, PROBE, version.payload.ref, scheduled=False), version)
            probes = dict.fromkeys(candidates, probe)
            awake_by = yield from self._dispatcher.assign(probes)
            yield from gather(self._dispatcher, probes, awake_by + self._resolved.grace_s)

    def _choose(self) -> Coroutine[tuple[tuple[int, ...], StrategyState]]:
        """In a live run, a round that would be short waits for the sleepers that can fill it."""
        resolved, now = self._resolved, self._machine.port.now
        chosen = self._planner.choose(fleet := self._planner.view())
        if not (resolved.policy.real_time and (sleepers := self._planner.missed_sleepers(fleet, chosen[0]))):
            return chosen
        for index in sleepers:
            self._manager.wake(self._devices[index])
        due = now if resolved.config.clock.wall else max(self._devices[index].due for index in sleepers)
        self._manager.held_awake.update(sleepers)
        yield from self._manager.wait_for(sleepers, lambda device: device.awake, max(now, due) + WAKING_S)
        self._manager.held_awake.difference_update(sleepers)
        return self._planner.choose(self._planner.view())

    def _select(self, selected: tuple[int, ...]) -> None:
        self._progress.selected = selected
        self._registry.separate(selected)
        for index in selected:
            self._devices[index].select(self._progress.round)
            self._manager.changed(self._devices[index])

    def round_of(self, selected: tuple[int, ...]) -> Round:
        columns = self._registry.columns
        active = ArrayList[int](np.flatnonzero(columns.by_device(columns["active"])))
        return Round(self._progress.round, selected, self._progress.previous, active)

    def _retain(self, topic: str, message: Message, *, lasting: bool) -> None:
        """Runs side by side overwrite one another's. What a device may need later also gets a topic of this run's."""
        if self._machine.port.online and len(packet := wire.encode(message)) < MAX_PACKET_BYTES - 100:
            self._machine.port.emit(events.Publish(topic, packet, retain=True))
            if lasting and self._manager.has_neighbours:
                self._machine.port.emit(events.Publish(f"{topic}/{self._progress.run}", packet, retain=True))
