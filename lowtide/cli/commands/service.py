"""The commands of a shared testbed: `serve`, `submit`, `queue` and `cancel`."""

import dataclasses
import json
import shlex
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from device_agent.commands.options import HostOption, JsonOption, option
from lowtide.cli.commands import ExperimentArgument, SetOption
from lowtide.cli.commands.running import TensorBoardOption
from lowtide.cli.commands.testbed import TestbedArgument
from lowtide_core.errors import Failed, require
from lowtide_core.exits import printable, say

if TYPE_CHECKING:
    from lowtide.service.queue import Job, QueuedRun
    from lowtide.testbed.folder import Testbed

_ENDED_SHOWN = 10
_HTTP_HELP = "The port of the dashboard and /metrics, on 127.0.0.1. Default: a free one."
_METRICS_HELP = "Also serve /metrics alone here, for a Prometheus on another machine."


def serve(
    testbed: TestbedArgument,
    http_port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help=_HTTP_HELP)] = 0,
    engine: Annotated[str, option("amqtt|mosquitto", "The broker. Mosquitto suits large testbeds.")] = "amqtt",
    host: HostOption = None,
    metrics_listen: Annotated[str | None, option("ADDRESS:PORT", _METRICS_HELP)] = None,
) -> None:
    """Run the broker, a queue of runs and the dashboard, until interrupted. A restart resumes the runs."""
    from lowtide.service.serve import Options, serve
    from lowtide.testbed.folder import Testbed

    serve(Testbed.open(testbed), Options(http_port, engine, host, metrics_listen), say, threading.Event())


def submit(
    testbed: TestbedArgument,
    experiment: ExperimentArgument = None,
    settings: SetOption = None,
    out: Annotated[Path | None, option("DIR", "The folder for the results. Default: under TESTBED/runs.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show its progress, and end with its result.")] = False,
    start_by: Annotated[str | None, option("TIME", "Wait for the cleanest start up to then: 12h, or 09:00.")] = None,
    length: Annotated[str | None, option("DURATION", "How long it will run. Default: from its profiles.")] = None,
    tensorboard: TensorBoardOption = False,
    as_json: JsonOption = False,
) -> None:
    """Queue an experiment, with a copy of its files. fleet.tags and fleet.names choose its devices."""
    from lowtide.cli.output import prints_to_stderr
    from lowtide.config.experiment_file import parse_settings
    from lowtide.service import submission
    from lowtide.service.following import KeptNotices
    from lowtide.service.low_carbon_start import parse_start_by
    from lowtide.service.queue import is_served
    from lowtide.testbed.folder import Testbed
    from lowtide_core.grid.clock import parse_duration

    require(start_by or not length, "--length helps to find the cleanest start, so it needs --start-by.")
    opened, given = Testbed.open(testbed, as_owner=False), parse_settings(settings or ())
    latest = None if start_by is None else parse_start_by(start_by, time.time())
    expected_s = None if length is None else parse_duration(length)
    notices = KeptNotices()
    with prints_to_stderr():
        job = submission.submit(
            opened, experiment, given, out, notices, start_by=latest, expected_s=expected_s, tensorboard=tensorboard
        )
    say(f"Run {job.id} is in the queue. Its results will be in {job.out}")
    if not is_served(opened):
        say(f"`lowtide serve` is not running, so the run waits. Start it: lowtide serve {shlex.quote(str(testbed))}")
    if wait:
        _wait(opened, job, notices.said, as_json=as_json)
    else:
        print(json.dumps({"id": job.id, "status": "queued", "folder": str(job.out)}) if as_json else job.id)


def _wait(testbed: "Testbed", job: "Job", said: Collection[str], *, as_json: bool) -> None:
    from lowtide.cli.display import conclude
    from lowtide.cli.progress import RunDisplay
    from lowtide.results import read
    from lowtide.service.following import follow
    from lowtide.service.queue import describe

    goes_on = f"Run {job.id} goes on. To end it: lowtide cancel {shlex.quote(str(testbed.path))} {job.id}"
    with RunDisplay.shown(if_stopped=goes_on) as observer:
        job = follow(testbed, job.path, observer, said)
    if (run := describe(job, served=False)).status == "finished":
        conclude(read(job.out).summary, job.out, as_json=as_json, more={"id": job.id})
        return
    if as_json:
        summary = dataclasses.asdict(read(job.out).summary) if job.has_begun else {"ended": run.cause}
        print(json.dumps(summary | {"id": job.id, "status": run.status, "folder": run.folder}))
    raise Failed(_outcome(run))


def queue(
    testbed: TestbedArgument,
    everything: Annotated[bool, typer.Option("--all", help="List every run that has ended, not the last 10.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the submitted runs, and what each waits for."""
    from lowtide.service.queue import is_served, read_queue
    from lowtide.testbed.folder import Testbed

    runs = read_queue(opened := Testbed.open(testbed, as_owner=False))
    if as_json:
        print(json.dumps({"serving": is_served(opened), "runs": list(map(dataclasses.asdict, runs))}))
        return
    ended = sorted((run for run in runs if run.ended is not None), key=lambda run: run.ended or 0.0)
    hidden = set() if everything else {run.id for run in ended[:-_ENDED_SHOWN]}
    print("\n".join(_table([run for run in runs if run.id not in hidden])) if runs else "The queue is empty.")
    if not is_served(opened):
        say(f"`lowtide serve` is not running. Start it: lowtide serve {shlex.quote(str(testbed))}")


def cancel(
    testbed: TestbedArgument,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `lowtide queue` lists them.")],
) -> None:
    """End submitted runs. One under way closes its ledger, and frees its devices within a minute."""
    from lowtide.service.following import wait_for_end
    from lowtide.service.queue import describe, find_job
    from lowtide.testbed.folder import Testbed

    opened = Testbed.open(testbed, as_owner=False)
    jobs = [find_job(opened, id) for id in dict.fromkeys(ids)]
    stoppable = [job for job in jobs if job.state.status not in ("finished", "failed")]
    require(stoppable, " ".join(f"Run {job.id} has {job.state.status} already." for job in jobs))
    for job in stoppable:  # all before any is waited for, or the next would start on the devices that the first frees
        job.cancel()
    for job in jobs:
        run = describe(wait_for_end(opened, job.path), served=False)
        later = f"`lowtide serve` is not running. Once it is, run {job.id} closes its ledger and frees its devices."
        print(later if run.status == "running" else _outcome(run))


def _outcome(run: "QueuedRun") -> str:
    done = f"{run.round} of {run.rounds} rounds, in {run.folder}"
    if run.status == "failed":
        return f"Run {run.id} failed after {done}: {printable(run.cause)}"
    return f"Run {run.id} {'was cancelled' if run.status == 'cancelled' else 'finished'} after {done}"


def _table(runs: Sequence["QueuedRun"]) -> Iterator[str]:
    from lowtide_coordinator.storage.flags import first_few

    def note(run: "QueuedRun") -> str:
        if run.waits_for:
            return f"waits for {run.waits_for}"
        if run.status == "running":
            return f"on {first_few(run.devices, len(run.devices))}"
        return run.cause if run.status == "failed" else run.folder * (run.started is not None)

    rows = [("ID", "NAME", "OWNER", "STATUS", "ROUNDS", "")]
    rows += [(run.id, run.name, run.owner, run.status, f"{run.round}/{run.rounds}", note(run)) for run in runs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield printable("  ".join(map(str.ljust, row, widths)).rstrip())
