"""`lowtide run` and `lowtide replay`."""

from pathlib import Path
from typing import Annotated

import typer

from device_agent.commands.options import JsonOption
from lowtide.cli.commands import ExperimentArgument, OutOption, SetOption, WorkersOption
from lowtide_core.errors import require
from lowtide_core.runtime.policy import DRY_RUN, REPLAY, RUN, RunPolicy

TensorBoardOption = Annotated[bool, typer.Option("--tensorboard", help="Write TensorBoard's files into the folder.")]


def run(
    experiment: ExperimentArgument = None,
    settings: SetOption = None,
    out: OutOption = None,
    workers: WorkersOption = None,
    tensorboard: TensorBoardOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a broker, the coordinator and the agents here, over real MQTT."""
    _run(RUN, experiment, settings, out, workers, tensorboard, as_json)


def replay(
    experiment: ExperimentArgument = None,
    settings: SetOption = None,
    out: OutOption = None,
    workers: WorkersOption = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Give the schedule and the carbon alone.")] = False,
    tensorboard: TensorBoardOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the same on a virtual clock, from recorded device profiles."""
    _run(DRY_RUN if no_train else REPLAY, experiment, settings, out, workers, tensorboard, as_json)


def _run(
    policy: RunPolicy,
    source: str | None,
    settings: SetOption,
    out: Path | None,
    workers: int | None,
    tensorboard: bool,
    as_json: bool,
) -> None:
    from lowtide.cli.display import conclude
    from lowtide.cli.output import prints_to_stderr
    from lowtide.cli.progress import RunDisplay
    from lowtide.config.experiment_file import load_experiment, parse_settings
    from lowtide.runner.runs import default_folder
    from lowtide.runner.supervised import run_supervised
    from lowtide_core.flower.app import is_app

    # `flwr run` alone means this folder's app, and the default experiment's result could pass for the app's.
    require(source or not is_app(Path()), "This folder is a Flower app. To run it, give . as the experiment.")
    experiment = load_experiment(source, parse_settings(settings or ()), out or Path("runs"))
    out = out or default_folder(Path("runs"), source, experiment, policy)
    with RunDisplay.shown() as observer, prints_to_stderr(only_if=as_json):
        summary = run_supervised(experiment, policy, out, observer, workers, tensorboard=tensorboard)
    conclude(summary, out, as_json=as_json)
