"""What a round could emit at most, on the estimates, for a run that has a carbon budget."""

import math

from lowtide_coordinator.modes.base import Mode, Round, Transfer
from lowtide_core.accounting import units
from lowtide_core.accounting.cost import SLEEP_WATTS
from lowtide_core.grid.signal import Uncovered

_CONTROL_BYTES = 6_000  # allowed for each device's check-ins that are not recorded yet
_MARGIN = 1.02  # for packet headers


def worst_case_grams(mode: Mode, round: Round) -> float:
    """The round itself, and all that devices have spent or will spend without having reported it yet.

    Everything but training is priced at the highest intensity that the coordinator knows of for the round.
    """
    resolved, ledger, clock = mode.resolved, mode.context.ledger, mode.resolved.config.clock
    active = [mode.context.devices[index] for index in round.active]
    estimates = {d.device_index: grams for d in active if math.isfinite(grams := d.estimate(round.number))}
    shared = {d.device_index: d.details.joules for d in active if d.details and d.details.joules > 0}
    intensities = [grams / units.grams(shared[index], 1) for index, grams in estimates.items() if index in shared]
    try:
        intensities.append(resolved.accountant.intensity.signal.forecast(*clock.stretch(round.number)))
    except Uncovered:
        return math.inf

    control = [Transfer(index, "upload", _CONTROL_BYTES) for index in round.active]
    control += [Transfer(index, "download", _CONTROL_BYTES // 4) for index in round.active]
    transfers, joules = [*mode.transfers(round), *control], mode.server_joules(round)
    powers = [power for index in round.active if (power := ledger.power_of(index))]
    efficiency, pue = min((power.efficiency for power in powers), default=1.0), resolved.config.pue
    joules += sum(ledger.link_of(index).whole_joules(way, size, pue, efficiency) for index, way, size in transfers)
    if resolved.config.counts_sleep:
        watts = max(SLEEP_WATTS, *(profile.sleep_watts for profile in resolved.profiles))
        joules += watts * clock.round_s * sum(max(0, round.number + 1 - d.ledger.accounted_until) for d in active)
    longest_s = max((device.details.seconds for device in active if device.details), default=0.0)
    waiting_s = clock.round_s if clock.wall and not mode.sleeps else 2 * longest_s
    watts = max([power.awake_watts for power in powers] or [profile.idle_watts for profile in resolved.profiles])
    waking = len(mode.trainers(round)) * waiting_s * watts
    ledger.note_transfers(transfers)
    waking += ledger.round_s(longest_s) * sum(power.awake_watts for power in powers if power.wake_lock)
    connecting = (*round.active, *mode.trainers(round))  # each once more, at the latest to report its last rows
    waking += sum(ledger.link_of(index).connection_joules for index in connecting)

    highest = max(estimates.values(), default=0.0)
    training = sum(estimates.get(index, highest) for index in mode.trainers(round)) / efficiency
    unsaved = sum(entry.grams or 0 for entry in ledger.unsaved if entry.boundary == "extra")
    return unsaved + _MARGIN * (training + units.grams(joules + waking / efficiency, max(intensities)))
