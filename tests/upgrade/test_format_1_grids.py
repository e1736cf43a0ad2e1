"""A run that release 0.1.0 began keeps that release's default grid and forecast."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

import lowtide
from device_agent.config.join_file import read_join_file
from lowtide.testbed.folder import Testbed
from tests.support.lan import begin_run


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1-grids.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sqlite3.connect("on-trace/run.sqlite")) as database, database:
        here = [str(Path.cwd())]
        database.execute("UPDATE facts SET value = replace(value, 'FOLDER', ?) WHERE key = 'description'", here)


def test_an_unfinished_run_goes_on_with_its_trace_as_its_forecast():
    expected = json.loads(Path("expected.json").read_text())
    resumed, new = (lowtide.replay(None, expected["settings"], out=out, workers=1) for out in ("on-trace", "new"))
    assert [list(round.devices) for round in resumed.rounds] == expected["schedule"]
    assert [list(round.devices) for round in new.rounds][4:] != expected["schedule"][4:]
    assert any("its forecast is its actual values" in note for note in resumed.summary.notes)


def test_a_testbeds_unfinished_run_and_its_devices_stay_in_new_south_wales(monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Paris")
    (folder,), settings = Path("lab/runs").iterdir(), {"rounds": 2, "data.samples_per_device": 10}
    resumed, new = (begin_run(Testbed.open(Path("lab")), settings | {"seed": seed}) for seed in (0, 1))
    assert (resumed.folder, resumed.grids, new.grids) == (folder, ["AU-NSW (typical)"], ["FR (typical)"])
    assert read_join_file(Path("pi-1.join")).grid == "AU-NSW"
