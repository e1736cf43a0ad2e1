"""Flower apps that are interrupted, and on a testbed's real processes."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import lowtide
from lowtide_core.errors import Failed
from lowtide_core.protocol.messages import Chunk
from tests.support import as_options, read_csv
from tests.support.flower import AVERAGING, EXAMPLES, is_alive, python, run_app, write_app
from tests.support.testbeds.delivery import Lab, needs_linux
from tests.support.testbeds.lan import eventually, make_testbed, running_broker

pytestmark = needs_linux

ALL = {"fleet.devices": 2, "selection.strategy": "app"}


class Stop(Exception):
    pass


def stopping_after(number):
    def stop(round, grams):
        if round.round == number:
            raise Stop

    return stop


def start(*arguments):
    return subprocess.Popen([sys.executable, "-m", "lowtide", *map(str, arguments)], start_new_session=True)


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.mark.parametrize("app", ["numpy", "secagg"])
def test_an_interrupted_replay_ends_with_the_unbroken_model(tmp_path, app):
    settings = {"rounds": 4, "fleet.devices": 6, "flower.config.fraction-train": 0.5}
    with pytest.raises(Stop):
        run_app(EXAMPLES / app, tmp_path / "broken", settings, progress=stopping_after(1))
    resumed, whole = (run_app(EXAMPLES / app, tmp_path / name, settings) for name in ("broken", "whole"))
    assert resumed.summary.model_sha256 == whole.summary.model_sha256
    assert resumed.summary.selections == whole.summary.selections


def test_a_run_that_is_interrupted_after_its_last_round_keeps_the_apps_files(tmp_path):
    app = write_app(tmp_path, f"{AVERAGING}\nLOG.write('done')")
    with (app / "server.py").open("a") as file:
        file.write("LOG = open('log', 'w')")
    with pytest.raises(Stop):
        run_app(app, tmp_path / "out", progress=stopping_after(2))
    assert list(run_app(app, tmp_path / "out").weights()["0"]) == [9.0] * 3
    assert {path.name: path.read_text() for path in (tmp_path / "out/app").iterdir()} == {"log": "done"}


def test_a_server_that_asks_for_something_else_the_second_time_is_stopped(tmp_path):
    app = write_app(tmp_path, "FedAvg().start(grid, ArrayRecord([np.random.default_rng().random(3)]), rounds)")
    with pytest.raises(Stop):
        run_app(app, tmp_path / "out", progress=stopping_after(1))
    with pytest.raises(Failed, match="in round 1 the ServerApp now asks for something else"):
        run_app(app, tmp_path / "out")


def test_a_slip_in_the_last_line_leaves_the_model_and_the_mended_app_carries_on(tmp_path):
    server = """
    os.mkdir("results")
    def note(round, arrays):
        print(round, end="", file=open("results/rounds", "a"))
        return MetricRecord({"loss": float("nan") if round == 3 else 1.0})
    FedAvg().start(grid, arrays, rounds, evaluate_fn=note)
    """
    with pytest.raises(Failed, match=r"NameError.*arrays are in model\.safetensors"):
        run_app(write_app(tmp_path, server + "slip"), tmp_path / "out")
    assert list(lowtide.read(tmp_path / "out").weights()["0"]) == [9.0] * 3
    summary = run_app(write_app(tmp_path, server), tmp_path / "out").summary
    assert (tmp_path / "out/app/results/rounds").read_text() == "0123" and sum(summary.selections.values()) == 12
    assert any("its code was changed" in note for note in summary.notes)
    assert summary.final_score is None and summary.flagged_rounds == {"not-a-number": 1}


def test_a_run_that_is_killed_between_two_exchanges_trains_nothing_twice_and_leaves_no_process(tmp_path):
    trained, held = tmp_path / "trained", tmp_path / "held"
    server = f"""
    def hold(round, arrays):
        if round == 2 and not os.path.exists({str(held)!r}):
            print(os.getpid(), file=open({str(held)!r}, "w"), flush=True)
            time.sleep(600)
    FedAvg().start(grid, arrays, rounds, evaluate_fn=hold)
    """
    app = write_app(tmp_path, server, f"print(os.getpid(), file=open({str(trained)!r}, 'a'))")
    process = start("run", app, *as_options({"flower.python": python(), "fleet.devices": 4}), "--out", tmp_path / "out")
    eventually(lambda: held.exists() and held.read_text())
    kill(process)
    pids = {*held.read_text().split(), *trained.read_text().split()}
    eventually(lambda: not any(map(is_alive, pids)))
    result = run_app(app, tmp_path / "out", run=lowtide.run)
    assert list(result.weights()["0"]) == [1.5 * (1 + 2 + 3)] * 3 and len(trained.read_text().split()) == 12
    assert [row["merged"] for row in read_csv(tmp_path / "out/rounds.csv")] == ["4"] * 3


def test_on_a_testbed_it_goes_to_those_that_accept_code_and_a_model_for_all_is_published_once(tmp_path):
    client = "assert os.getuid() and context.node_config['site'] == 'north'\nchange = np.random.rand()"
    app, lab = write_app(tmp_path, client=client), Lab(tmp_path / "lab", "abc", node_config="site='north'")
    for name in "abc":
        lab.edits[name] = {"flower_python": python(), "accept_code": name != "c"}
    settings = {"flower.app": str(app), "flower.python": python(), "fleet.devices": 3, "rounds": 1}
    settings["flower.config.model.size"] = 100_000
    summary, drawn = lab.run(settings), []
    assert summary.selections == {"a": 1, "b": 1, "c": 0} and "does not accept code" in summary.devices_in_trouble["c"]
    topics = {event.topic for _, event in lab.received if isinstance(event.message, Chunk) and len(event.body) > 1e5}
    assert len(topics) == 1 and topics.pop().startswith("lowtide/all/")
    for _ in range(2):
        drawn.append(safetensors.numpy.load_file(lab.out / "model.safetensors")["0"][0])
        lab.run(settings) if len(drawn) == 1 else None
    assert drawn[0] != drawn[1], "a real device's noise must not follow from the seed"


def test_a_device_without_flower_says_so_as_it_joins(tmp_path):
    lab = Lab(tmp_path / "lab", "a", flower_python=sys.executable)
    problems = lab.problems({"flower.app": str(write_app(tmp_path)), "flower.python": python(), "fleet.devices": 1})
    assert "Flower is not installed" in problems["a"] and "--flower-python" in problems["a"]


def test_a_device_that_lacks_a_file_of_the_apps_says_how_to_get_it(tmp_path):
    app, lab = (
        write_app(tmp_path, client="assert node or open('rows.csv')"),
        Lab(tmp_path / "lab", "ab", flower_python=python()),
    )
    summary = lab.run({"flower.app": str(app), "flower.python": python(), "fleet.devices": 2, "rounds": 1})
    assert "code.include" in summary.devices_in_trouble["a"]


def test_a_killed_coordinator_and_a_killed_agent_end_with_the_unbroken_result(tmp_path):
    app, out = write_app(tmp_path, "FedAvg().start(grid, arrays, rounds)", "time.sleep(0.3)"), tmp_path / "out"
    testbed = make_testbed(tmp_path, "a", "b", accept_code=True, flower_python=python())
    settings = as_options({"flower.python": python(), "rounds": 8, "flower.config.model.size": 5000})
    commands = {name: ("agent", tmp_path / f"{name}.join", "--home", tmp_path / name) for name in "ab"}
    commands["coordinator"] = "coordinator", testbed.path, app, *settings, "--out", out
    with running_broker(testbed):
        processes = {name: start(*command) for name, command in commands.items()}
        try:
            for name, rounds in (("coordinator", 2), ("b", 4), ("coordinator", 6)):
                eventually(lambda n=rounds: (out / "rounds.csv").exists() and len(read_csv(out / "rounds.csv")) >= n)
                kill(processes[name])
                processes[name] = start(*commands[name])
            assert processes["coordinator"].wait(200) == 0
        finally:
            for process in processes.values():
                kill(process) if process.poll() is None else None
    assert np.all(lowtide.read(out).weights()["0"] == 0.5 * sum(range(1, 9)))
