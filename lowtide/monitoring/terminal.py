"""The text of `lowtide status`."""

import itertools
from collections.abc import Iterator

from lowtide.monitoring.wording import by_versions, facts, relative
from lowtide.testbed.status import DeviceStatus, Status
from lowtide_core.exits import printable


def status_text(status: Status) -> str:
    return "\n".join(printable(line).rstrip() for line in _lines(status))


def _lines(status: Status) -> Iterator[str]:
    yield f"{status.broker_problem}." if status.broker_problem else f"The broker at {status.broker} is up."
    for run in status.runs or filter(None, [status.run]):
        named = f"Run {run.id}" if run.id else "Run"
        yield f"{named}: {run.state}, {run.round} of {run.rounds} rounds, in {run.folder}"
        yield from [f"  {run.cause}"] if run.cause else []
    width = max((len(device.name) for device in status.devices), default=0)
    for device in status.devices:
        trainings = "" if device.trainings is None else f"{device.trainings} training(s)"
        trainings += f" in run {device.run}" if trainings and device.run and len(status.runs) > 1 else ""
        note = device.note or ("never seen" if device.state == "offline" and device.last_seen is None else "")
        yield f"  {device.name:{width}}  {device.state:14}  {'  '.join(filter(None, [trainings, note]))}"
        yield from (f"  {'':{width}}    {line}" for line in _health_lines(device, status.now))
    yield from (f"{text}: {', '.join(names)}" for text, names in by_versions(status.devices).items())
    if not status.devices:
        yield "No device is enrolled."


def _health_lines(device: DeviceStatus, now: float) -> Iterator[str]:
    if device.last_seen is not None:
        parts = [f"seen {relative(device.last_seen, now)}"]
        if device.next_wake is not None:
            parts[0] += f", wakes {relative(max(device.next_wake, now + 0.1), now)}"
        for age, alike in itertools.groupby(facts(device), lambda fact: relative(fact.at, now)):
            parts.append(f"{', '.join(fact.text for fact in alike)} ({age})")
        yield "; ".join(parts)
    if device.last_error_at is not None:
        yield f"last error, {relative(device.last_error_at, now)}: {device.last_error}"
