"""What tests in several folders share."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from device_agent.commands import make_app
from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.runtime.policy import POLICIES

ROOT = Path(__file__).parents[2]
SAMPLES = Path(os.environ.get("LOWTIDE_SAMPLES", ROOT.parent / "shared" / "samples"))

TINY = {
    "rounds": 4,
    "fleet.devices": 6,
    "selection.per_round": 2,
    "training.epochs": 1,
    "data.samples_per_device": 40,
}


def sample(relative):
    """Other people's real files, which are not part of the project."""
    if not (SAMPLES / relative).exists():
        pytest.skip(f"the outside sample {relative} is not here; LOWTIDE_SAMPLES names its folder")
    return SAMPLES / relative


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the program {name} is not installed")
    return path


def tiny(settings=None):
    return load_experiment(None, TINY | (settings or {}))


def run_tiny(out, settings=None, kind="replay", workers=1):
    """A run of a fraction of a second, in this process. Returns its summary."""
    return run_experiment(tiny(settings), POLICIES[kind], out, Observer(), workers)


def as_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def lowtide(*arguments, **options):
    command = [sys.executable, "-m", "lowtide", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def device_command(*arguments):
    """One of a device's commands, in this process. Its errors are raised."""
    make_app("")(list(map(str, arguments)), standalone_mode=False)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
