"""Makes tests/upgrade/format-1.zip: small examples of all that release 0.1.0 stores.

Usage, with PYTHONPATH naming a checkout of commit 8101709: python scripts/make_format_1_fixtures.py OUT.zip
"""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from coordinator.folder import RunFolder

import lowtide
from lowtide.cli import app

SMALL = {
    "rounds": 5,
    "fleet.devices": 4,
    "selection.per_round": 2,
    "model.name": "lenet",
    "training.epochs": 1,
    "data.samples_per_device": 12,
}
LOSSY = {"compression.upload": "blocks:4", "aggregation.optimizer": "adam", "aggregation.averaging": 0.5}
UNFINISHED = {
    "fa-d": LOSSY,
    "fa": {"mode": "fa"},
    "cfa": {"mode": "cfa", "selection.strategy": "round-robin"},
    "split": {"mode": "split", "split.cut": 1} | LOSSY,
    "centralized": {"mode": "centralized"},
    "probing": {"selection.strategy": "cefl"},
}


def interrupt(out, settings, function=lowtide.replay):
    """Stops in round 3, as soon as a device's result is stored."""
    save = RunFolder.save

    def save_and_stop(folder, changes):
        save(folder, changes)
        has_result = any(device.report for device in changes.members) or settings.get("mode") == "centralized"
        if folder.store.progress().round == 3 and has_result:
            raise KeyboardInterrupt

    with mock.patch.object(RunFolder, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        function(None, settings, out=out, workers=1)


def command(line):
    app(line.split(), standalone_mode=False)


def make():
    lowtide.replay(None, SMALL | {"mode": "cfa"}, out="finished", workers=1)
    lowtide.replay(None, SMALL | {"mode": "split"}, out="no-train", train=False)
    lowtide.compare(None, SMALL, vary={"selection.strategy": ["random", "ca-fcs"]}, out="comparison", workers=1)
    expected = {}
    for name, changes in UNFINISHED.items():
        interrupt(f"unfinished/{name}", SMALL | changes)
        with tempfile.TemporaryDirectory() as scratch:
            run = lowtide.replay(None, SMALL | changes, out=shutil.copytree(f"unfinished/{name}", f"{scratch}/run"))
            schedule = [round.devices for round in run.rounds]
            expected[name] = {"settings": SMALL | changes, "schedule": schedule, "grams": run.summary.grams}
    Path("expected.json").write_text(json.dumps(expected))
    interrupt(None, SMALL)  # into the default folder
    interrupt("metered", SMALL | {"fleet.meter": "cpu-time"}, lowtide.run)
    command("profile record --meter cpu-time --model lenet --samples 10,20 --repeats 1 --window 0.1 --out board.toml")

    with mock.patch.object(secrets, "token_urlsafe", lambda _: "not-a-secret"):
        command("init lab --host localhost")
        Path("grid.csv").write_text("time,g/kWh\n2024-01-01T00:00Z,100\n2024-01-01T01:00Z,300\n")
        command("enroll lab pi-1 --grid grid.csv --profile board.toml --hours 22-6 --share-details")
    Path("lab/private/broker.pem").write_text("The key was removed.\n")
    Path("grid.csv").unlink()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        shutil.make_archive(str(archive.with_suffix("")), "zip", folder)
