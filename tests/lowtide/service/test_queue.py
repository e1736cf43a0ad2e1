"""Submitting and cancelling, and what the queue does before a run has a process."""

import importlib.util
import json
import os
import shutil
import stat
import sys
import time
from pathlib import Path

import pytest

from lowtide.cli import app
from lowtide.monitoring.collector import Discovery
from lowtide.monitoring.terminal import status_text
from lowtide.runner.handle import Observer
from lowtide.service import input_copies, submission
from lowtide.service.queue import SERVE_LOCK, Job, queue_folder, read_jobs, read_queue
from lowtide.service.runs import RunQueue
from lowtide.testbed.coordinator import run_on_testbed
from lowtide.testbed.enrolment import enroll, revoke
from lowtide.testbed.status import RunStatus, read_status
from lowtide_core.errors import Refused
from lowtide_core.locks import locked
from tests.support import ROOT
from tests.support.testbeds.lan import DEVICE, eventually, make_testbed

WORKLOAD = """
import json, pathlib, numpy, lowtide
from parts.rule import RATE

class Mine(lowtide.Workload):
    def initial(self, context):
        return {"w": numpy.array(json.loads((pathlib.Path(__file__).parent / "start.json").read_text()))}

    def train(self, model, context):
        return lowtide.Update({"w": RATE * model["w"]}, 1)
"""
FILES = {
    "mine.py": WORKLOAD,
    "parts/rule.py": "RATE = 0.5",
    "start.json": "[1.0]",
    "data/a.txt": "1",
    "data/b.txt": "2",
    "unrelated.txt": "",
    "grid.csv": "time,carbon_intensity\n" + "".join(f"2024-01-{day:02}T00:00Z,100\n" for day in range(1, 9)),
    "mine.toml": 'rounds = 2\nworkload = {name = "mine.py:Mine", macs = 1}\n'
    'data.dataset = "data"\nserver.grid = "grid.csv"',
}


@pytest.fixture
def testbed(tmp_path, monkeypatch):
    """What is slow to check is checked only with `checked`."""
    monkeypatch.setattr(submission, "_check", lambda *_: submission._Needs(3600.0))
    for name, text in FILES.items():
        (path := tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return make_testbed(tmp_path, "a", "b", tags=("shelf",))


@pytest.fixture
def checked(testbed, monkeypatch):
    """In this process."""
    monkeypatch.setattr(submission, "_check", submission._prepare)


def submit(testbed, settings=None, out=None, **options):
    return submission.submit(
        testbed, testbed.path.parent / "home/mine.toml", settings or {}, out, Observer(), **options
    )


def command(*words):
    app(list(map(str, words)), standalone_mode=False)


def test_a_run_keeps_its_code_data_and_trace_as_they_were_and_takes_no_other_file(testbed, tmp_path):
    job = submit(testbed)
    shutil.rmtree(tmp_path / "home")
    settings = input_copies.read_settings(job.path)
    home = Path(settings["workload"]["name"].removesuffix(":Mine")).parent
    kept = {path.relative_to(home).as_posix(): path.read_text() for path in home.rglob("*.*")}
    assert kept == {name: text for name, text in FILES.items() if name not in ("unrelated.txt", "mine.toml")}
    assert (settings["data"]["dataset"], settings["server"]["grid"]) == (str(home / "data"), str(home / "grid.csv"))


def test_data_too_large_to_copy_is_linked_and_must_not_change(testbed, tmp_path, monkeypatch):
    (large := tmp_path / "home/data/a.txt").write_bytes(bytes(50_000))
    mode, usage = large.stat().st_mode, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    job = submit(testbed)
    assert Path(input_copies.read_settings(job.path)["data"]["dataset"], "a.txt").resolve() == large
    input_copies.check_linked(job.path)
    large.write_text("other")
    with pytest.raises(Refused, match="has changed since"):
        input_copies.check_linked(job.path)
    input_copies.delete_data(job.path)
    assert large.read_text() == "other" and large.stat().st_mode == mode and not list(job.path.rglob("*.txt"))


def test_a_folder_of_data_that_holds_the_testbed_is_copied_without_it(testbed, tmp_path):
    job = submit(testbed, {"data.dir": str(tmp_path)})
    assert list(job.path.rglob("unrelated.txt")) and not list(job.path.rglob("*.token"))


def test_the_same_experiment_twice_gives_two_runs_and_never_one_folder(testbed, tmp_path):
    first, second, third = submit(testbed), submit(testbed), submit(testbed, out=tmp_path / "out")
    assert [first.id, second.id, third.id] == ["1", "2", "3"] and first.out != second.out
    with pytest.raises(Refused, match="Run 3 of the queue writes to"):
        submit(testbed, out=tmp_path / "home" / ".." / "out")
    (tmp_path / "run.sqlite").touch()
    with pytest.raises(Refused, match=r"holds a run already.*model\.start_from"):
        submit(testbed, out=tmp_path)


def test_a_run_that_enters_at_the_same_instant_gets_the_next_id(testbed, monkeypatch):
    write = submission.write_request

    def overtaken(folder, request):
        monkeypatch.setattr(submission, "write_request", write)
        submit(testbed, {"seed": 1})
        write(folder, request)

    monkeypatch.setattr(submission, "write_request", overtaken)
    job = submit(testbed)
    assert (job.id, job.out.name) == ("2", "mine-2") and len(read_jobs(testbed)) == 2
    assert Path(input_copies.read_settings(job.path)["server"]["grid"]).is_relative_to(job.path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fleet.tags": ["shlef"]}, "Did you mean 'shelf'"),
        ({"fleet.names": ["c"]}, "'c', which is not enrolled"),
        ({"fleet.devices": 3}, "needs 3 devices"),
        ({"ronds": 3}, "rounds"),
        ({"rounds": 30}, "needs grid data"),
    ],
)
def test_a_bad_experiment_is_refused_and_leaves_nothing_in_the_queue(testbed, checked, settings, cause):
    with pytest.raises(Refused, match=cause):
        submit(testbed, settings)
    assert not list(queue_folder(testbed).iterdir())


@pytest.mark.skipif(importlib.util.find_spec("flwr") is not None, reason="it needs a Python without Flower")
def test_a_flower_app_is_refused_at_once_if_its_interpreter_lacks_flower(testbed, tmp_path, monkeypatch):
    arguments = (
        testbed,
        ROOT / "examples/flower/numpy",
        {"flower.python": sys.executable, "fleet.devices": 2},
        None,
        Observer(),
    )
    with pytest.raises(Refused, match=r"Flower is not installed for .* flower\.python"):
        submission.submit(*arguments)
    (tmp_path / "flwr.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert submission.submit(*arguments).id == "1"


@pytest.mark.parametrize("out", ["queue/7", "private/results"])
def test_results_do_not_go_among_the_testbeds_own_files(testbed, out):
    with pytest.raises(Refused, match="the testbed's own files"):
        submit(testbed, out=testbed.path / out)


def test_submit_lists_the_files_that_are_sent_and_the_devices_that_would_refuse_them(testbed, checked, capsys):
    def said(*settings):
        command("submit", testbed.path, testbed.path.parent / "home/mine.toml", *(f"--set={each}" for each in settings))
        return capsys.readouterr().err

    enroll(testbed, "a", testbed.path.parent / "a.join", {"accept_code": True}, again=True)
    text = said()
    assert f"mine.py ({len(WORKLOAD)} bytes), parts/rule.py (10 bytes), start.json (5 bytes)." in text
    assert "needs --accept-code, and the enrolment of b lacks it" in text
    assert "bundle" not in said("fleet.names=[b]", "data.dataset=sample")
    assert "lacks it" not in said("fleet.devices=1", "data.dataset=sample")
    assert read_jobs(testbed)[-1].request.consents == ("accept_code",)


def test_submit_names_a_device_whose_own_copy_replaces_the_code(testbed, checked, tmp_path, capsys):
    enroll(testbed, "b", tmp_path / "b.join", {"workload": "old.py:Old", "model": "net.py:Net"}, again=True)
    note = "The join file of b names its own workload, which runs there in place of this run's."
    command("submit", testbed.path, tmp_path / "home/mine.toml")
    assert [line for line in capsys.readouterr().err.splitlines() if "names its own" in line] == [note]


def test_a_run_that_uploads_data_takes_the_device_that_shares_it(testbed, checked, tmp_path):
    enroll(testbed, "b", tmp_path / "b.join", {"share_data": True}, again=True)
    submission.submit(testbed, None, {"mode": "centralized", "fleet.devices": 1}, None, Observer())
    RunQueue(testbed, None, print).step()
    assert read_queue(testbed)[0].devices == ("b",)


def test_a_tag_takes_its_devices_whatever_its_case(testbed, tmp_path):
    enroll(testbed, "b", tmp_path / "b.join", {"tags": ("Shelf",)}, again=True)
    submit(testbed, {"fleet.tags": ["SHELF"]})
    RunQueue(testbed, None, print).step()
    assert read_queue(testbed)[0].devices == ("a", "b")


def test_an_experiment_in_the_testbeds_place_is_named_as_that(testbed, tmp_path):
    with pytest.raises(Refused, match=r"is a file\. The testbed's folder comes first"):
        command("submit", tmp_path / "home/mine.toml", testbed.path)


def test_several_runs_are_cancelled_together_or_not_at_all(testbed):
    jobs = submit(testbed), submit(testbed), submit(testbed)
    with pytest.raises(Refused, match="no run '4'"):
        command("cancel", testbed.path, 2, 4)
    command("cancel", testbed.path, 1, 3)
    assert [job.is_cancelled for job in jobs] == [True, False, True]


def test_a_run_that_has_just_finished_does_not_keep_the_others_from_being_cancelled(testbed, capsys):
    jobs = submit(testbed).updated(status="finished"), submit(testbed).updated(status="running")
    with pytest.raises(Refused, match="Run 1 has finished already"):
        command("cancel", testbed.path, 1)
    command("cancel", testbed.path, 1, 2)
    assert [job.is_cancelled for job in jobs] == [False, True] and "Run 1 finished" in capsys.readouterr().out
    assert read_queue(testbed)[1].waits_for == "`lowtide serve`, which is not running, to cancel it"


@pytest.mark.skipif(os.name != "posix", reason="it needs file modes")
def test_the_queue_is_private_until_its_owner_shares_it_and_then_a_submitter_needs_no_secret(testbed, monkeypatch):
    assert stat.S_IMODE(submit(testbed).path.parent.stat().st_mode) == 0o700
    read_jobs(testbed)[0].cancel()
    RunQueue(testbed, None, print).step()
    queue_folder(testbed).chmod(0o770)
    testbed.private.rename(testbed.path / "out of reach")
    job = submit(type(testbed).open(testbed.path, as_owner=False), {"fleet.tags": ["shelf"]})
    assert {stat.S_IMODE(path.stat().st_mode) for path in job.path.rglob("*")} == {0o770, 0o660}


def test_without_serve_the_commands_say_so_and_a_cancelled_run_never_starts(testbed, tmp_path, capsys):
    command("submit", testbed.path, tmp_path / "home/mine.toml", "--json", "--out", tmp_path / "out")
    printed = capsys.readouterr()
    assert "`lowtide serve` is not running" in printed.err
    command("cancel", testbed.path, json.loads(printed.out)["id"])
    RunQueue(testbed, None, print).step()
    capsys.readouterr()
    command("queue", testbed.path, "--json")
    assert [(run["status"], run["devices"]) for run in json.loads(capsys.readouterr().out)["runs"]] == [
        ("cancelled", [])
    ]
    assert json.loads((tmp_path / "out/summary.json").read_text())["status"] == "cancelled"
    assert submit(testbed, out=tmp_path / "out").id == "2"
    with pytest.raises(Refused, match="no run '7'"):
        command("cancel", testbed.path, 7)


def test_a_waiting_run_follows_revocations_and_enrolments_and_a_damaged_one_holds_up_nobody(testbed, tmp_path):
    (submit(testbed).path / "request.json").write_text("{")
    submit(testbed, {"fleet.tags": ["shelf"], "fleet.devices": 2})
    revoke(testbed, "b")
    (runs := RunQueue(testbed, None, print)).step()
    assert read_jobs(testbed)[1].state.waits_for == "1 more device to be enrolled with the tag(s) shelf"
    enroll(testbed, "c", tmp_path / "c.join", DEVICE | {"tags": ("shelf",)})
    runs.step()
    assert [(run.status, run.devices) for run in read_queue(testbed)] == [("failed", ()), ("running", ("a", "c"))]


def test_a_run_waits_for_the_clean_hour_of_its_devices_own_grid(testbed, tmp_path):
    first = 3600 * (int(time.time()) // 3600)
    rows = (f"{first + 3600 * hour},{20 if hour == 5 else 600}\n" for hour in range(-2, 12))
    (tmp_path / "own.csv").write_text("time,carbon_intensity\n" + "".join(rows))
    enroll(testbed, "b", tmp_path / "b.join", {"grid": f"{tmp_path / 'own.csv'}#forecast=actual"}, again=True)
    job, runs = submit(testbed, start_by=first + 9 * 3600.0), RunQueue(testbed, None, print)
    eventually(lambda: runs.step() or Job.read(job.path).state.start_at)
    assert Job.read(job.path).state.start_at == first + 5 * 3600 and read_queue(testbed)[0].status == "queued"


@pytest.mark.parametrize("was_killed", [False, True])
def test_status_shows_a_run_without_a_process_as_waiting_and_keeps_its_devices_in_it(testbed, monkeypatch, was_killed):
    job = submit(testbed, {"fleet.names": ["a"], "data.dataset": "sample"})
    RunQueue(testbed, None, print).step()
    monkeypatch.setattr("lowtide.testbed.status.discover", lambda *_: Discovery("", {"b"}))
    dead = RunStatus(str(job.out), "stopped", 0, 2, "This run is dead."), []
    monkeypatch.setattr("lowtide.testbed.status._read_runs", lambda _: [dead] * was_killed)
    text = status_text(read_status(testbed))
    assert "Run 1: stopped, 0 of 2" in text and "Waiting for `lowtide serve`, which is not running." in text
    with locked(job.path.parent / SERVE_LOCK, ""):
        status = read_status(testbed)
    assert [(run.id, run.cause) for run in status.runs] == [("1", "Waiting for its process to start.")]
    assert [(device.state, device.run) for device in status.devices] == [("offline", "1"), ("online", "")]


def test_coordinator_is_refused_beside_serve_and_names_submit(testbed):
    with locked(submit(testbed).path.parent / SERVE_LOCK, ""), pytest.raises(Refused, match="lowtide submit"):
        run_on_testbed(testbed, None, {}, None, Observer())
