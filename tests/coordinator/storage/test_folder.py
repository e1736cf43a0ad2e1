import errno
import json
import sqlite3

import pytest
import safetensors.numpy

import lowtide
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.folder import open_folder
from lowtide_core.errors import Failed, Refused
from lowtide_core.runtime import blob_store as blobs
from lowtide_core.runtime.policy import REPLAY
from tests.support import read_csv, run_tiny, tiny


class StopAfter(Observer):
    def __init__(self, round):
        self.round = round

    def committed(self, round, grams):
        if round.round == self.round:
            raise KeyboardInterrupt


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("mode", ["fa", "fa-d", "cfa", "centralized"])
def test_the_same_command_resumes_to_the_same_model(tmp_path, mode):
    whole = run_tiny(tmp_path / "whole", {"mode": mode})
    with pytest.raises(KeyboardInterrupt):
        run_experiment(tiny({"mode": mode}), REPLAY, tmp_path / "broken", StopAfter(1), 1)
    assert json.loads((tmp_path / "broken" / "summary.json").read_text())["status"] == "cancelled"
    assert len(read_csv(tmp_path / "broken" / "rounds.csv")) == 2
    resumed = run_tiny(tmp_path / "broken", {"mode": mode})
    assert (resumed.model_sha256, resumed.selections) == (whole.model_sha256, whole.selections)
    assert resumed.grams["training"] == whole.grams["training"]


def test_a_finished_run_and_another_experiment_both_change_nothing(tmp_path):
    first = run_tiny(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(Refused, match="seed was 0 and is now 1"):
        run_tiny(tmp_path, {"seed": 1})
    assert contents(tmp_path) == before
    assert run_tiny(tmp_path) == first
    assert {**contents(tmp_path), "run.sqlite": b""} == {**before, "run.sqlite": b""}


def test_an_edited_model_file_is_another_experiment(tmp_path):
    model = tmp_path / "model.py"
    model.write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))")
    run_tiny(tmp_path / "run", {"model.name": str(model)})
    model.write_text(model.read_text() + "  # changed")
    with pytest.raises(Refused, match=r"model\.name file has changed"):
        run_tiny(tmp_path / "run", {"model.name": str(model)})


def test_a_model_file_edited_between_two_runs_of_one_process_is_read_again(tmp_path):
    model = tmp_path / "model.py"
    for width in (10, 12):
        model.write_text(f"from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, {width}))")
        run_tiny(tmp_path / str(width), {"model.name": str(model)})
        assert len(safetensors.numpy.load_file(tmp_path / str(width) / "model.safetensors")["1.bias"]) == width


def test_a_second_coordinator_is_refused(tmp_path):
    with open_folder(tmp_path, prepare(tiny(), REPLAY)), pytest.raises(Refused, match="Another coordinator"):
        run_tiny(tmp_path)


def test_a_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(Refused, match="not from a Lowtide run"):
        run_tiny(tmp_path)
    assert contents(tmp_path) == {"model.safetensors": b"mine"}


def test_an_edited_environment_file_is_another_experiment(tmp_path):
    pytest.importorskip("gymnasium")
    (own := tmp_path / "own.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')\n")
    settings = {"rounds": 3, "reinforcement.environment": f"{own}:make", "reinforcement.steps": 20}
    lowtide.replay(None, settings, out=tmp_path / "run", train=False)
    own.write_text(own.read_text().replace("v1", "v0"))
    with pytest.raises(Refused, match=r"reinforcement\.environment file has changed"):
        lowtide.replay(None, settings, out=tmp_path / "run", train=False)


@pytest.mark.parametrize("victim", ["checkpoint-3", "result-2"])
def test_a_full_disk_is_a_clear_error_and_loses_no_round(tmp_path, monkeypatch, victim):
    write = blobs.write_atomically

    def fill_up(path, content, **options):
        if path.name.startswith(victim):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content, **options)

    with monkeypatch.context() as patch:
        patch.setattr(blobs, "write_atomically", fill_up)
        patch.setattr("lowtide.simulation.held_results._MAX_BYTES", 0)  # as with a large model
        with pytest.raises(Failed, match="No space left on device"):
            run_tiny(tmp_path / "full")
    assert len(read_csv(tmp_path / "full" / "rounds.csv")) == 2
    assert run_tiny(tmp_path / "full").model_sha256 == run_tiny(tmp_path / "whole").model_sha256


def test_a_newer_format_is_refused(tmp_path):
    run_tiny(tmp_path, kind="dry-run")
    database = sqlite3.connect(tmp_path / "run.sqlite")
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(Refused, match="format 99"):
        run_tiny(tmp_path, kind="dry-run")
