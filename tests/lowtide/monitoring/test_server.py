import dataclasses
import json
import re
import socket
import subprocess
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from benchmarks.lan.support import free_port
from lowtide.cli import app
from lowtide.monitoring.collector import Discovery
from lowtide.monitoring.server import serving
from lowtide.monitoring.terminal import status_text
from lowtide.report.fleet import read_alert
from lowtide.testbed.status import known_status, read_status
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.folder import open_folder
from lowtide_coordinator.storage.progress import Changes, Progress
from lowtide_core.errors import Refused
from lowtide_core.protocol.health import Health, LogLine
from lowtide_core.runtime.policy import REPLAY
from tests.support import ROOT, program, tiny
from tests.support.testbeds.lan import make_testbed
from tests.support.testbeds.shelf import HOSTILE, PHONES, PIS, get, hear, shelf


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    with shelf(tmp_path_factory.mktemp("shelf")) as testbed:
        yield testbed


@pytest.fixture(scope="module")
def url(testbed):
    with serving(testbed, 0) as url:
        yield url


def test_the_metrics_have_each_figure_in_base_units(testbed, url):
    samples = [sample for family in text_string_to_metric_families(get(f"{url}metrics")) for sample in family.samples]

    def values(name, /, **labels):
        return [s.value for s in samples if s.name == f"lowtide_{name}" and labels.items() <= s.labels.items()]

    assert (len(values("device_up")), sum(values("device_up"))) == (30, 27)
    assert (
        values("device_state", device="pi-5", state="failing") == values("device_under_voltage", device="pi-9") == [1]
    )
    assert values("device_temperature_celsius", device="pi-2") == [84]
    assert values("device_temperature_celsius", device="pi-20") == []  # it is offline
    assert values("device_memory_size_bytes", device="pi-1") == [4_294_967_296]
    assert values("device_battery_ratio", device="phone-1") == [0.9] and len(values("device_battery_ratio")) == 6
    assert values("device_next_wake_timestamp_seconds", device="pi-3") == [pytest.approx(time.time() + 1800, abs=900)]
    assert values("queue_runs") == [1, 2, 1, 0, 1] and values("run_status", name=HOSTILE, status="failed") == [1]
    assert values("run_emissions_grams", run="3") + values("run_energy_joules", run="3") == [0.75, 90]
    summary = json.loads((testbed.path / "runs/1/summary.json").read_text())
    found = [*values("run_emissions_grams", run="1"), *values("run_accuracy_ratio"), *values("run_rounds_completed")]
    assert found == pytest.approx([summary["grams"]["total"], summary["final_accuracy"], 0, 0, 0, 0, 4])


def test_promtool_passes_the_metrics_and_the_shipped_configuration(url):
    for arguments in (["metrics"], ["config", ROOT / "deploy/prometheus/prometheus.yml"]):
        command, metrics = [program("promtool"), "check", *arguments], get(f"{url}metrics")
        done = subprocess.run(command, input=metrics, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_guide_lists_every_metric(url):
    names = re.findall(r"^# TYPE lowtide_(\w+)", get(f"{url}metrics"), re.MULTILINE)
    guide = (ROOT / "docs/guides/testbed/monitoring.md").read_text("utf-8")
    assert len(names) > 20 and [name for name in names if f"`{name}`" not in guide] == []


def test_it_answers_only_under_its_own_names_and_serves_no_files(url):
    assert {get(url + path, Host="site.example") for path in ("", "metrics", "runs/3/")} == {403}
    assert {get(url + path) for path in ("runs/9/", "runs/3/run.sqlite", "parts/x", "private/health.sqlite")} == {404}
    assert "pi-2" in get(f"{url}runs/3/parts/fleet") and "pi-2" not in get(f"{url}runs/4/parts/fleet")


def test_another_address_gets_the_metrics_under_any_name_and_nothing_else(testbed):
    port = free_port()
    with serving(testbed, 0, f"127.0.0.1:{port}"):
        for path in ("metrics", "parts/health"):
            answer = get(f"http://127.0.0.1:{port}/{path}", Host="lab.example")
            assert "lowtide_device_up" in answer and "<table" not in answer


def test_a_bad_address_or_a_taken_port_is_refused(testbed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments in ((0, "9464"), (0, "127.0.0.1:99999"), (0, f"127.0.0.1:{port}"), (port, None)):
            option = "--http-port" if arguments[0] else "--metrics-listen"
            with pytest.raises(Refused, match=option), serving(testbed, *arguments):
                pass


def test_status_shows_runs_side_by_side_and_asks_only_the_devices_outside_them(testbed, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lowtide.testbed.status.discover", lambda _, __, names, ___: asked.extend(names) or Discovery("", {"pi-9"})
    )
    status = read_status(testbed)
    devices, text = {device.name: device for device in status.devices}, status_text(status)
    assert asked == PHONES + PIS[6:] and [run.id for run in status.runs] == ["3", "4"] and status.run.id == "4"
    expected = {"pi-1": "training", "pi-6": "asleep", "pi-9": "online", "pi-10": "offline", "phone-1": "asleep"}
    assert {name: devices[name].state for name in expected} == expected
    assert re.search(r"pi-4 +training +1 training\(s\) in run 4\n +seen .* ago; 48 °C, not throttled, 3.00 of 4", text)
    assert re.search(r"wakes in 2 h; 31 °C \(\d+ min ago\).* battery 90%, plugged in \(\d+ min ago\)", text)
    assert "under-voltage" in text and f"ago: {HOSTILE}" in text and "armv7l, Lowtide 0.3.0, Python 3.11.2" in text
    plain = json.loads(json.dumps(dataclasses.asdict(status)))
    assert plain.keys() >= {"broker", "broker_problem", "run", "devices"}
    assert plain["devices"][0].keys() >= {"name", "state", "trainings", "note"}


def test_logs_says_why_it_has_nothing_and_shows_the_last_lines_of_a_device_that_is_away(tmp_path):
    testbed = make_testbed(tmp_path, "pi")

    def logs(*arguments):
        return CliRunner().invoke(app, ["logs", str(testbed.path), *arguments])

    assert "Did you mean 'pi'?" in str(logs("pii").exception)
    assert "Nothing has come" in logs("pi").stderr
    lines = (LogLine(0, 1e9, "one"), LogLine(1, 1e9, "two\x1b]0;title\x07", error=True))
    hear(testbed, "pi", Health(("logs",), log_end=2, log=lines), ago_s=7300)
    done = logs("pi", "-n", "1")
    assert re.fullmatch(r"2001-09-0\d \S+  error  two \]0;title \n", done.stdout) and "as of 2 h ago" in done.stderr
    hear(testbed, "pi", Health(("health",), error="it broke"))
    assert re.search("does not share its log.*share_logs.*it broke", str(logs("pi").exception))


def test_a_run_that_was_cancelled_for_good_is_not_said_to_resume(tmp_path):
    testbed = make_testbed(tmp_path)
    with pytest.raises(KeyboardInterrupt), open_folder(tmp_path / "run", prepare(tiny(), REPLAY)) as folder:
        folder.store.apply(Changes([], [], Progress("run", finished=True, aborted="cancelled"), []))
        raise KeyboardInterrupt
    testbed.note_run(tmp_path / "run")
    alert = read_alert(tmp_path / "run").text
    assert known_status(testbed, []).run.state == "cancelled" and "cancelled" in alert and "resumes" not in alert
