"""A device chooses its cut from its own signals, which never leave it unless it shares its details."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from device_agent.runtime.context import DeviceContext
from lowtide_core.accounting.cost import Cost
from lowtide_core.errors import Refused, require
from lowtide_core.grid.readers.demand_response import read_schedule, required_share
from lowtide_core.grid.readers.power import read_series
from lowtide_core.grid.spec import SignalSpec
from lowtide_core.learning.split import policies, protocol
from lowtide_core.learning.split.costs import CutCost, whole_cost
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.split.policies import Choice
from lowtide_core.learning.split.protocol import CutPolicy, ServerCosts, SplitConfig
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_profiles.cuts import head_cost

T = TypeVar("T")


@dataclass(frozen=True)
class CutDecision:
    """The cut for one training, and what the choice rested on."""

    cut: Cut
    complies: bool
    cost: Cost  # of the head
    details: Metrics


def choose_cut(context: DeviceContext, config: SplitConfig, round: int, server: ServerCosts) -> Coroutine[CutDecision]:
    device, size, idle_watts = context.device, context.work_size, context.device.estimator.idle_watts or 0.0
    whole, recordings = context.expected(size), device.estimator.profile.cuts if device.estimator.profile else ()
    heads = {cut.number: head_cost(recordings, size, cut, config.cuts[-1], whole) for cut in config.cuts}
    ledger = context.ledger
    on_device = {number: ledger.as_recorded(head).joules or 0.0 for number, head in heads.items()}
    costs = [
        whole_cost(cut, size, context.codec, on_device[cut.number], on_server, ledger.link, ledger.power or idle_watts)
        for cut, on_server in zip(config.cuts, server.costs, strict=True)
        if not cut.raw
    ]
    signal, details = context.ledger.accountant.intensity.forecast(round), Metrics()
    cleanest = dict.fromkeys((True, False), Choice(costs[-1].cut))  # without a forecast, the model stays whole
    if math.isfinite(signal) and server.grams_per_kwh is not None:
        for idle, key in ((True, protocol.CARBON_CUT_IDLE_BILLED), (False, protocol.CARBON_CUT_IDLE_FREE)):
            cleanest[idle] = policies.least_carbon(costs, signal, server.grams_per_kwh, bill_idle=idle)
            details[key] = cleanest[idle].cut
    if config.policy == "fixed":
        require(
            not config.cut(config.fixed).raw or "data" in device.allows,
            f"cut {config.fixed} comes before any weights, and this device's join file does not set share_data",
        )
        choice = Choice(config.fixed)
    elif config.policy == "carbon":
        choice = cleanest[config.bill_idle_server]
    else:
        signal, choice = yield from _by_own_signal(context, config.policy, round, costs, heads[costs[-1].cut].seconds)
    return CutDecision(config.cut(choice.cut), choice.complies, heads[choice.cut], details | {protocol.SIGNAL: signal})


def _by_own_signal(
    context: DeviceContext, policy: CutPolicy, round: int, costs: list[CutCost], whole_s: float
) -> Coroutine[tuple[float, Choice]]:
    own = context.device.own
    spans = context.ledger.accountant.intensity.window(round) or [context.run.config.clock.interval(round)]
    try:
        if policy == "demand-response":
            require(own.demand_response, "its join file names no demand_response schedule")
            schedule = yield from compute(lambda: _latest(read_schedule, str(own.demand_response)))
            return (share := required_share(schedule, spans)), policies.reduced_by(costs, share)
        require(own.production, "its join file names no production trace")
        production = yield from compute(lambda: _latest(read_series, str(own.production)))
        joules = sum(production.mean(start, end) * (end - start) for start, end in spans)
        watts = max(0.0, joules / sum(end - start for start, end in spans))  # an inverter draws at night
        return watts, policies.within_budget(costs, watts * whole_s)
    except Refused as error:
        context.machine.notify(f"Cannot choose a cut: {error}")
        if context.device.shares_details:
            raise
        # The reason may tell of its hours.
        raise Refused(f"it lacks what the {policy} policy needs; its own log says why") from error


def _latest(read: Callable[[str], T], source: str) -> T:
    """Reads a file again only once it has changed, so that an operator can add to it during a run."""
    versions = tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in SignalSpec.parse(source).files())
    return cast(T, _read_version(read, source, versions))


@functools.lru_cache(maxsize=2)
def _read_version(read: Callable[[str], object], source: str, versions: object) -> object:
    return read(source)
