"""`lowtide report` and `lowtide dashboard`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from device_agent.commands.options import JsonOption

TargetOption = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="SCORE",
        help="Compare the carbon to reach this value of the runs' metric. Default: what the best variants reach.",
    ),
]
TargetAccuracyOption = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The same for an accuracy, such as 0.8 or 80%, whatever the metric.")
]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or of a comparison.")]


def report(
    folder: FolderArgument,
    target: TargetOption = None,
    target_accuracy: TargetAccuracyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write report.html, with every figure as PDF and PNG and every table as CSV."""
    from lowtide.comparison.target import parse_target
    from lowtide.report import write_report

    path = write_report(folder, target=parse_target(target_accuracy, target))
    print(json.dumps({"report": str(path)}) if as_json else path)


def dashboard(
    folder: FolderArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. Default: a free one.")] = 0,
) -> None:
    """Serve the report on loopback as the run goes, with each device's state."""
    from lowtide.report.dashboard import Dashboard
    from lowtide.report.study import holds_study

    with Dashboard(folder, port) as server:
        print(server.url, flush=True)
        waiting = "" if holds_study(folder) else ", where no run has started yet"
        print(f"Watching {folder}{waiting}. Ctrl-C stops the dashboard, and not the run.", file=sys.stderr)
        server.serve_forever()
