"""Ends a run before a round that could overrun its carbon budget, or its budget of epsilon."""

import math
from collections.abc import Iterable, Mapping, Sequence

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes.base import Mode, Round, Transfer
from lowtide_core.accounting import units
from lowtide_core.accounting.cost import SLEEP_WATTS, WorkSize
from lowtide_core.grid.signal import Uncovered
from lowtide_core.learning.workloads.base import CollectsData

_CONTROL_BYTES = 3_000  # allowed for each device's check-ins that are not recorded yet
_QUEUED_TASKS = 2  # of the slowest, for which a device may wait awake for an asynchronous turn
_FIRST_MARGIN = 1.3  # before any round has shown how good the forecasts are
_MARGIN = 1.1  # over the worst of the latest trainings


class Budget:
    """Estimates a round, and what closing the run after it would take, with each part on the grid that it is on."""

    def __init__(self, mode: Mode) -> None:
        self._mode, self._context, self._resolved = mode, mode.context, mode.resolved

    def refusal(self, round: Round, probed: Sequence[int] = ()) -> str:
        """Why the round may not run, or nothing. `probed` have yet to evaluate the model for it."""
        progress, ledger, budget = self._context.progress, self._context.ledger, self._resolved.experiment.stop.grams
        if (too_revealing := self._context.privacy.refusal(round.selected)) or budget is None:
            return too_revealing
        spent = progress.grams + sum(entry.grams or 0 for entry in ledger.unsaved if entry.boundary == "extra")
        try:
            estimated, closing = self.round_grams(round, probed), self._closing_grams(round)
        except Uncovered as error:
            return f"the budget of {budget:g} g cannot be kept without a forecast: {error}"
        tasks, unreported = self._context.manager.tasks, 0
        for device in self._context.registry.records:
            task = tasks.get(device.device_index)
            assigned = task is not None and device.ledger.last_training < task.round
            unreported += max(assigned, len(device.ledger.owed) * (device.connection != "offline"))
        estimated *= 1 + unreported / max(1, len(self._mode.trainers(round)))  # still at work, or held for a meter
        margin = _MARGIN * max([1.0, *progress.overruns])
        steady = all(signal.info.origin == "constant" for signal in self._resolved.signals.values())
        if not progress.overruns and (self._resolved.policy.real_time or not steady):
            margin = _FIRST_MARGIN
        needed = spent + margin * (estimated + closing)
        return f"the next round could overrun the budget of {budget:g} g, with {needed:.3g} g" * (needed > budget)

    def round_grams(self, round: Round, probed: Sequence[int]) -> float:
        mode, resolved, ledger, devices = self._mode, self._resolved, self._context.ledger, self._context.devices
        size = resolved.workload.work_size(samples := self._context.registry.typical_samples())
        collector = resolved.workload.optional(CollectsData)
        trainings = 1 + (self._in_trainings(collector.collection_size(samples), size) if collector else 0)
        work = [(index, trainings - 1 + mode.training_share(index)) for index in mode.trainers(round)]
        work += [(index, self._in_trainings(size.forward_only(samples), size)) for index in probed]
        active = self._context.registry.distinct(round.active)
        highest = max((g for i in active if math.isfinite(g := devices[i].estimate(round.number))), default=0.0)
        grams = units.grams(mode.server_joules(round), self._server_rate(round))
        for index, amount in work:
            estimate = devices[index].estimate(round.number)
            grams += amount * max(0.0, estimate if math.isfinite(estimate) else highest) / self._efficiency(index)

        downloads = [Transfer(index, "download", resolved.codec.model_bytes) for index in probed]
        grams += self._traffic_grams(round, [*mode.transfers(round), *downloads])
        at_work = {index for index, _ in work}
        following = min(round.number + 1, resolved.config.rounds - 1)
        working = self._context.registry.distinct(list(at_work))
        waking = {index: count for index, count in active.items() if round.number < devices[index].until <= following}
        grams += self._check_in_grams(round, working | waking)

        seconds = {
            d.device_index: d.details.seconds for d in map(devices.__getitem__, working) if d.details and d.active
        }
        typical_s = max(profile.cost(size).seconds for profile in resolved.profiles)
        longest_s = trainings * max((seconds.get(index, typical_s) for index in working), default=0.0)
        longest_s += resolved.links.longest_s(*mode.task_traffic(resolved))
        clock = resolved.config.clock
        for index, count in active.items():
            power, awake_s = ledger.power_of(index), 0.0
            # A real phone may need its lock for all of any round.
            if power is not None and (power.wake_lock or (power.awake_watts and resolved.policy.real_devices)):
                awake_s = ledger.round_s(longest_s)
            elif clock.wall and not mode.sleeps:
                awake_s = clock.round_s
            elif index in working or not mode.sleeps:  # it waits for the slowest, and then for the next round
                awake_s, count = 1.2 * longest_s + 1, working[index] if mode.sleeps else count
            grams += self._awake_grams(index, round, count * awake_s)
        return grams

    def _closing_grams(self, round: Round) -> float:
        """Each device connects once more, and reports what it has not yet."""
        resolved, devices = self._resolved, self._context.devices
        grams = self._check_in_grams(round, active := self._context.registry.distinct(round.active))
        if resolved.config.counts_sleep:
            watts = max(SLEEP_WATTS, *(profile.sleep_watts for profile in resolved.profiles))
            for index, count in active.items():
                rounds = count * max(0, round.number + 1 - devices[index].ledger.accounted_until)
                grams += units.grams(watts * rounds * resolved.config.clock.round_s, self._rate(devices[index], round))
        return grams + self._unreported_waiting_grams(round)

    def _unreported_waiting_grams(self, round: Round) -> float:
        """A device is awake while it uploads, or waits for its turn, and reports that only when it next connects."""
        resolved, context, grams = self._resolved, self._context, 0.0
        traffic, size = (
            self._mode.task_traffic(resolved),
            resolved.workload.work_size(context.registry.typical_samples()),
        )
        training_s = [profile.cost(size).seconds for profile in resolved.profiles]
        slowest_s = max(*training_s, resolved.experiment.fleet.slowest_over_fastest * min(training_s))
        for device in context.registry.records:
            index = device.device_index
            if self._mode.tasks_outlast_rounds and device.awake:
                grams += self._awake_grams(index, round, _QUEUED_TASKS * slowest_s)
            if device.began_in > device.reported_in or index in context.manager.tasks or not self._mode.sleeps:
                speed = resolved.links.of(index).speed
                seconds = speed.seconds(*traffic) if self._mode.sleeps else resolved.links.longest_s(*traffic)
                grams += self._awake_grams(index, round, seconds)
        return grams

    def _awake_grams(self, index: int, round: Round, seconds: float) -> float:
        power = self._context.ledger.power_of(index)
        watts = power.awake_watts if power else max(profile.idle_watts for profile in self._resolved.profiles)
        return units.grams(watts * seconds / self._efficiency(index), self._rate(self._context.devices[index], round))

    def _check_in_grams(self, round: Round, counts: Mapping[int, int]) -> float:
        """Of so many devices like each of these."""
        grams = 0.0
        for index, count in counts.items():
            joules = self._context.ledger.link_of(index).connection_joules / self._efficiency(index)
            control = Transfer(index, "upload", _CONTROL_BYTES), Transfer(index, "download", _CONTROL_BYTES // 4)
            grams += count * units.grams(joules, self._rate(self._context.devices[index], round))
            grams += count * self._traffic_grams(round, control)
        return grams

    def _traffic_grams(self, round: Round, transfers: Iterable[Transfer]) -> float:
        grams, devices = 0.0, self._context.devices
        for index, direction, size in transfers:
            link, rate = self._context.ledger.link_of(index), self._rate(devices[index], round)
            if direction == "download" and not link.receiver_pays:
                rate = self._server_rate(round)
            elif direction == "peer" and link.receiver_pays:  # it may go to any of the round's devices
                rate = (rate + max(self._rate(devices[other], round) for other in (index, *round.selected))) / 2
            joules = link.whole_joules(direction, size, self._resolved.config.pue, self._efficiency(index))
            grams += units.grams(joules, rate)
        return grams

    def _rate(self, device: DeviceRecord, round: Round) -> float:
        """The g/kWh that its estimate implies. All but a private device's work is priced on the server's grid."""
        if device.details and device.details.joules and math.isfinite(grams := device.estimate(round.number)):
            return max(0.0, grams) / units.grams(device.details.joules, 1)
        return self._server_rate(round)

    def _server_rate(self, round: Round) -> float:
        if math.isnan(rate := self._resolved.accountant.intensity.forecast(round.number)):
            return self._resolved.accountant.intensity.signal.forecast(
                *self._resolved.config.clock.interval(round.number)
            )
        return rate

    def _efficiency(self, device_index: int) -> float:
        power = self._context.ledger.power_of(device_index)
        return power.efficiency if power else 1.0

    def _in_trainings(self, work: WorkSize, training: WorkSize) -> float:
        costs = ((profile.cost(work).joules, profile.cost(training).joules) for profile in self._resolved.profiles)
        return max((part / whole for part, whole in costs if part and whole), default=0.0)
