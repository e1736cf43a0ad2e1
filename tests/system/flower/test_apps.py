"""Flower apps in replays and in `lowtide run`."""

import contextlib
import json
from collections import Counter

import numpy as np
import pytest

import lowtide
from lowtide_core.errors import Failed, Refused
from tests.support import read_csv
from tests.support.flower import AVERAGING, EXAMPLES, is_alive, log_of, python, run_app, write_app
from tests.support.testbeds.lan import eventually

BOTH = pytest.mark.parametrize("run", [lowtide.replay, lowtide.run], ids=["replay", "run"])
CHOSEN = {"fleet.devices": 12, "rounds": 12, "selection.strategy": "ca-fcs", "selection.per_round": 3}


def column(result, name):
    return [row[name] for row in read_csv(result.folder / "rounds.csv")]


@BOTH
def test_the_older_api_with_state_and_a_mod_gives_what_its_rule_does(tmp_path, run):
    task = {}
    exec((EXAMPLES / "numpy/numpy_app/task.py").read_text(), task)
    parts, weights, velocities = [task["load_partition"](index) for index in range(4)], np.zeros(8), np.zeros((4, 8))
    for _ in range(3):
        velocities = 0.3 * velocities + [task["gradient"](weights, *part) for part in parts]
        weights = np.average(weights - 0.2 * velocities, 0, [len(targets) for _, targets in parts])
    result = run_app(EXAMPLES / "numpy", tmp_path, run=run, report=run is lowtide.replay)
    assert result.weights()["0"] == pytest.approx(weights, abs=1e-12)
    assert np.load(tmp_path / "app/final_model.npz")["arr_0"] == pytest.approx(weights, abs=1e-12)
    assert column(result, "train_most_trainings") == ["1.0", "2.0", "3.0"]
    assert float(column(result, "distance")[-1]) == pytest.approx(np.linalg.norm(weights - task["TRUE_WEIGHTS"]))
    work = Counter((row["activity"], row["detail"]) for row in read_csv(tmp_path / "ledger.csv") if float(row["grams"]))
    assert (work["training", "train"], work["evaluation", "evaluate"], work["server", "ServerApp"]) == (12, 12, 3)
    assert not (tmp_path / ".work").exists(), "it holds every device's replies"


def test_scikit_learn_learns_the_digits_alike_with_any_number_of_workers(tmp_path):
    one, two = (run_app(EXAMPLES / "scikit", tmp_path / str(count), workers=count).summary for count in (1, 2))
    assert one.best_score > 0.85 and one.model_sha256 == two.model_sha256


def test_secure_aggregation_has_its_four_exchanges_in_one_round_on_the_devices_that_lowtide_chose(tmp_path):
    result = run_app(EXAMPLES / "secagg", tmp_path, CHOSEN | {"fleet.devices": 6, "rounds": 2})
    rows = Counter(row["round"] for row in read_csv(tmp_path / "ledger.csv") if row["activity"] == "training")
    assert rows == {"0": 12, "1": 12} and list(result.summary.selections.values()) == [1] * 6
    assert "Secure aggregation completed" in log_of(result)


def test_an_app_samples_for_itself_and_repeats_under_one_seed(tmp_path):
    app = write_app(tmp_path, client="change = np.random.rand() + random.random()")
    settings = {"fleet.devices": 8, "flower.config.fraction-train": 0.25}
    first, again, other = (run_app(app, tmp_path / n, settings | {"seed": int(n == "c")}) for n in "abc")
    assert [len(names.split()) for names in column(first, "devices")] == [2, 2, 2]
    assert first.summary.model_sha256 == again.summary.model_sha256 != other.summary.model_sha256
    assert sum(first.summary.selections.values()) == 6 and first.summary.training_saved is None


@pytest.mark.parametrize(
    "server",
    [
        "FedAvg(0.1, min_available_nodes=12).start(grid, arrays, rounds)",
        "for _ in range(rounds):\n    send(nodes := grid.get_node_ids()), send(nodes, 'evaluate')",
        None,
    ],
    ids=["a strategy", "a loop", "the older API"],
)
def test_under_ca_fcs_an_app_gets_the_schedule_of_a_built_in_run_and_others_sleep(tmp_path, server):
    result = run_app(write_app(tmp_path, server) if server else EXAMPLES / "numpy", tmp_path / "out", CHOSEN)
    built_in = lowtide.replay(CHOSEN, out=tmp_path / "built-in", train=False)
    assert column(result, "devices") == column(built_in, "devices")
    assert result.summary.training_saved > 0.05 and all(column(result, "loss"))
    wakes = [row for row in read_csv(result.folder / "ledger.csv") if row["detail"] == "connection"]
    assert len(wakes) < 12 * 12 / 2


@pytest.mark.parametrize(
    ("server", "settings", "cause"),
    [
        (
            "nodes = grid.get_node_ids()\nsend(nodes), send(nodes)",
            CHOSEN,
            "round 2 the app addresses .* did not choose",
        ),
        ("while len(grid.get_node_ids()) < 12:\n    pass", CHOSEN, "waits for 4 nodes or more, and Lowtide chose 3"),
        ("FedAvg(min_available_nodes=5).start(grid, arrays, rounds)", {}, "waits for 5 nodes .* the fleet has 4"),
        ("send(grid.get_node_ids())\n1 / 0", {}, r"ZeroDivisionError: division by zero, at server\.py, line \d+"),
        ("np.loadtxt('../rows.csv')", {}, "runs in a copy of its folder"),
        ("os._exit(3)", {}, "ServerApp's process exited with status 3"),
        ("pass", {}, "without sending a message"),
    ],
)
def test_an_app_that_cannot_go_on_is_told_why(tmp_path, server, settings, cause):
    with pytest.raises(Failed, match=cause):
        run_app(write_app(tmp_path, server), tmp_path / "out", settings)


def test_an_app_whose_every_training_fails_is_no_success_though_its_evaluations_work(tmp_path):
    with pytest.raises(Failed, match=r"Every training has failed for 3 rounds.*FileNotFoundError"):
        run_app(write_app(tmp_path, "FedAvg().start(grid, arrays, 9)", "open('data')"), tmp_path / "out", {"rounds": 9})


def test_noise_that_is_scaled_to_more_clients_than_lowtide_chose_is_not_let_through(tmp_path):
    with pytest.raises(Failed, match=r"scales its noise to \d+ clients .* chose 3"):
        run_app(EXAMPLES / "dp", tmp_path, CHOSEN | {"flower.config.fraction-train": 0.5})


def test_an_app_that_does_not_load_is_refused_and_runs_in_the_same_folder_once_it_is_mended(tmp_path):
    (write_app(tmp_path) / "client.py").write_text("import no_such_package")
    with pytest.raises(Refused, match=r"ClientApp could not be loaded.*no_such_package.*Install the app's packages"):
        run_app(tmp_path / "app", tmp_path / "out")
    with pytest.raises(Refused, match=r"Flower is not installed for.*another interpreter in flower\.python"):
        run_app(tmp_path / "app", tmp_path / "out", {"flower.python": "python3"})
    assert run_app(write_app(tmp_path), tmp_path / "out").summary.status == "finished"


@BOTH
def test_errors_crashes_and_time_outs_reach_the_app_as_under_flower(tmp_path, run):
    client = """
    if "first" not in message.content:
        pass
    elif node == 0:
        raise ValueError("no data here")
    elif node == 1:
        os._exit(1)
    elif node == 2:
        time.sleep(600)
    elif node == 3:
        return Message(Error(77, "busy"), reply_to=message)
    """
    server = """
    nodes = grid.get_node_ids()
    first = RecordDict({"arrays": arrays, "first": ConfigRecord()})
    replies = grid.send_and_receive([Message(first, node, "train") for node in [*nodes, 5]], timeout=2)
    print("errors", {r.metadata.src_node_id: r.has_error() and r.error.code for r in replies})
    print("counts", [r.content["metrics"]["count"] for r in send(nodes)])
    """
    result = run_app(write_app(tmp_path, server, client), tmp_path / "out", {"fleet.devices": 5}, run)
    assert "errors {5: 5, 1000: 2, 1001: 2, 1003: 77, 1004: False}" in log_of(result)
    assert "counts [1, 1, 1, 2, 2]" in log_of(result), "only a call that returns changes the state"
    rows = (
        row for row in read_csv(result.folder / "ledger.csv") if (row["round"], row["activity"]) == ("0", "training")
    )
    assert {row["device"]: float(row["joules"]) < 20 for row in rows}["device-2"], "it slept, and did not compute"
    assert column(result, "merged") == ["1", "5"]
    assert column(result, "flags") == ["dropped late", ""] and result.summary.ended == "the app ended"
    assert "ValueError: no data here, at client.py" in json.dumps(
        json.loads((result.folder / "summary.json").read_text())
    )


def test_queries_by_push_and_pull_see_the_configs_and_the_app_its_own_files(tmp_path):
    server = """
    ids = grid.push_messages(Message(RecordDict(), node, "query.config") for node in grid.get_node_ids()[1:2] * 2)
    for id in ids:
        print(dict(grid.pull_messages([id])[0].content["node"]), open("note.txt").read(), file=open("seen", "a"))
    """
    (write_app(tmp_path, server) / "note.txt").write_text("mine")
    run_app(tmp_path / "app", tmp_path / "out", {"flower.config.model.size": 9, "flower.node_config.site": "north"})
    assert [path.name for path in (tmp_path / "out/app").iterdir()] == ["seen"] and not (tmp_path / "app/seen").exists()
    expected = {"partition-id": 1, "num-partitions": 4, "site": "north", "num-server-rounds": 3, "fraction-train": 1.0}
    assert (tmp_path / "out/app/seen").read_text() == f"{expected | {'model.size': 9}} mine\n" * 2


def test_a_target_stops_the_app_and_its_model_is_saved(tmp_path):
    score = "lambda round, arrays: MetricRecord({'accuracy': round * 10})"
    app = write_app(tmp_path, f"FedAvg().start(grid, arrays, rounds, evaluate_fn={score})")
    result = run_app(app, tmp_path / "out", {"rounds": 9, "stop.target": 20})
    assert (result.summary.metric, result.summary.final_accuracy) == ("percent_accuracy", None)
    assert result.summary.rounds == 2 and list(result.weights()["0"]) == [1.5 + 3.0] * 3
    assert column(result, "clients_acc") == ["0.5", "0.5"]


def test_rounds_past_the_last_are_flagged_and_a_server_that_evaluates_seldom_still_gives_the_score(tmp_path):
    score = "lambda round, arrays: None if round % 2 else MetricRecord({'test_acc': 0.25})"
    app = write_app(tmp_path, f"for _ in range(2):\n    FedAvg().start(grid, arrays, rounds, evaluate_fn={score})")
    short = run_app(app, tmp_path / "short")
    assert column(short, "flags") == ["", "", "more-rounds"] and short.summary.score.name == "test_acc"
    whole = run_app(app, tmp_path / "whole", {"rounds": 6, "flower.config.num-server-rounds": 3})
    assert column(whole, "test_acc") == ["", "0.25", ""] * 2 and sum(whole.summary.selections.values()) == 24


def test_an_app_that_starts_threads_as_it_loads_gets_new_interpreters(tmp_path):
    app = write_app(tmp_path, client="change = WORKER.submit(lambda: node).result(30)")
    with (app / "client.py").open("a") as file:
        file.write(
            "import concurrent.futures as futures\n(WORKER := futures.ThreadPoolExecutor(1)).submit(int).result()"
        )
    assert list(run_app(app, tmp_path / "out").weights()["0"]) == [4.5] * 3


def test_a_comparison_takes_an_apps_folder(tmp_path):
    settings = CHOSEN | {"flower.python": python(), "flower.config.fraction-train": 0.25}
    del settings["selection.strategy"]
    vary = {"selection.strategy": ["app", "ca-fcs"]}
    comparison = lowtide.compare(EXAMPLES / "numpy", settings, vary=vary, out=tmp_path, report=True)
    assert not comparison.failed and len(comparison.rows) == 2


@pytest.mark.parametrize(
    ("ending", "settings", "rounds"),
    [("", {}, "0123"), ("", {"stop.loss": 1}, "01"), ("1 / 0", {}, "0123")],
    ids=["it returns", "a target stops it", "it raises"],
)
def test_files_that_the_server_has_not_closed_are_whole_however_it_ends(tmp_path, ending, settings, rounds):
    server = f"""
    import atexit, subprocess, threading
    global log
    log = open("global", "w")
    atexit.register(lambda: open("atexit", "w").write("done"))
    threading.Timer(0.5, lambda: open("thread", "w").write("done")).start()
    print(subprocess.Popen(["sleep", "600"]).pid, file=open("child", "w"))
    with open("with", "w") as file:
        def note(round, arrays):
            log.write(str(round)), file.write(str(round))
            return MetricRecord({{"loss": 1.0}})
        FedAvg().start(grid, arrays, rounds, evaluate_fn=note)
    {ending}
    """
    with pytest.raises(Failed) if ending else contextlib.nullcontext():
        run_app(write_app(tmp_path, server), tmp_path / "out", settings)
    files = {path.name: path.read_text() for path in (tmp_path / "out/app").iterdir()}
    child = files.pop("child").strip()
    assert files == {"global": rounds, "with": rounds, "atexit": "done", "thread": "done"}
    eventually(lambda: not is_alive(child))


def test_an_app_that_waits_briefly_for_more_nodes_goes_on_with_those_that_it_has(tmp_path, capsys):
    server = f"for _ in range(6):\n    grid.get_node_ids(), time.sleep(0.5)\n{AVERAGING}"
    result = run_app(write_app(tmp_path, server), tmp_path / "out", progress=True)
    assert list(result.weights()["0"]) == [1.5 * (1 + 2 + 3)] * 3
    assert capsys.readouterr().err.count("waits for more than the round's 4 nodes") == 1


def test_a_model_with_nan_is_flagged_though_the_apps_metrics_are_numbers(tmp_path):
    result = run_app(write_app(tmp_path, client="change = np.nan if round == 3 else 1"), tmp_path / "out")
    assert column(result, "flags") == ["", "", "not-a-number"]


def test_training_metrics_whose_columns_would_have_one_name_are_both_kept(tmp_path):
    client = """
    metrics = MetricRecord({"num-examples": 1, "train_loss": 1.0, "loss": 2.0})
    return Message(RecordDict({"arrays": message.content["arrays"], "metrics": metrics}), reply_to=message)
    """
    result = run_app(write_app(tmp_path, client=client), tmp_path / "out", {"rounds": 1})
    assert (column(result, "train_loss"), column(result, "metric_train_loss")) == (["1.0"], ["2.0"])


def test_each_drop_out_is_reported_once(tmp_path, capsys):
    result = run_app(write_app(tmp_path), tmp_path / "out", {"fleet.dropout": 0.4}, progress=True)
    assert capsys.readouterr().err.count("it dropped out") == 12 - sum(map(int, column(result, "merged"))) > 0
