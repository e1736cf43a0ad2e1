"""What the report, the dashboard and the terminal all say of a run."""

import math
from collections.abc import Iterator, Mapping
from typing import get_args

from lowtide import formats
from lowtide_coordinator.storage.flags import FLAGS
from lowtide_coordinator.storage.status import RunStatus
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.privacy import PrivacySpent
from lowtide_core.accounting.ledger import COMMUNICATION, Activity

# The extra total in four parts, which leave nothing out.
PARTS: dict[str, tuple[str, ...]] = {"training": ("training",), "server": ("server",), "communication": COMMUNICATION}
PARTS["other"] = tuple(a for a in get_args(Activity) if not any(a in part for part in PARTS.values()))

_STOPPED = {"failed": "This run failed", "cancelled": "This run was cancelled", "killed": "This run is dead"}
_MAX_NAMED = 5


def part_grams(grams: Mapping[str, float], part: str) -> float:
    return math.fsum(grams.get(activity, 0.0) for activity in PARTS[part])


def status_sentence(status: RunStatus) -> str:
    """Why a run has stopped short, or whom it waits for. Empty if all is well."""
    if status.state in _STOPPED:
        return f"{_STOPPED[status.state]}: {status.cause.rstrip('.')}."
    return f"Waiting for {status.cause}." if status.state == "running" and status.cause else ""


def privacy_terms(privacy: PrivacySpent) -> str:
    """What an epsilon rests on."""
    adder = "the devices" if privacy.secure_aggregation else "the coordinator"
    sums = formats.counted(privacy.releases, "sum")
    return f"at delta {privacy.delta:g}, for a device in {sums} with noise {privacy.noise:g} from {adder}"


def flag_in_words(flag: str) -> str:
    """It completes "the round ..."."""
    return FLAGS.get(flag, f"had the flag “{flag}”")


def trouble_lines(summary: Summary) -> Iterator[str]:
    """A line for each flag, with the devices most often behind it; then one for devices that are still in trouble."""
    for flag, rounds in summary.flagged_rounds.items():
        behind = [(f"{p.device} in {p.rounds:,}", p.cause) for p in summary.problems if p.flag == flag]
        yield f"{formats.counted(rounds, 'round')} {flag_in_words(flag)}{_named(behind)}."
    if troubled := summary.devices_in_trouble:
        when = "at the last write" if summary.status == "unfinished" else "at the end"
        yield f"{formats.counted(len(troubled), 'device')} in trouble {when}{_named(list(troubled.items()))}."


def saving(share: float) -> str:
    return f"{abs(share):.1%} {'less' if share >= 0 else 'more'}"


def _named(causes: list[tuple[str, str]]) -> str:
    """Devices with one cause share its mention."""
    by_cause: dict[str, list[str]] = {}
    for device, cause in causes[:_MAX_NAMED]:
        by_cause.setdefault(cause.rstrip("."), []).append(device)
    parts = [f"{', '.join(devices)} ({cause})" for cause, devices in by_cause.items()]
    more = f"; and {len(causes) - _MAX_NAMED:,} more" if len(causes) > _MAX_NAMED else ""
    return f": {'; '.join(parts)}{more}" if parts else ""


def waste(summary: Summary) -> str:
    share = formats.percent(summary.wasted.grams / (summary.grams["total"] or 1))
    return f"{share} of the extra carbon, for {formats.counted(summary.wasted.tasks, 'task')} whose work went unused"
