import sys

import pytest

import lowtide
from lowtide.config.experiment_file import load_experiment
from lowtide.config.inputs import Inputs
from lowtide.runner.runs import default_folder
from lowtide_core.errors import Refused
from lowtide_core.flower.app import App
from lowtide_core.runtime.policy import REPLAY
from tests.support.commands import cli
from tests.support.flower import write_app


def add(app, name, text=""):
    (app / name).parent.mkdir(parents=True, exist_ok=True)
    (app / name).write_text(text)


def test_an_apps_folder_or_project_file_is_an_experiment_with_the_apps_own_numbers(tmp_path):
    app = write_app(tmp_path)
    with (app / "pyproject.toml").open("a") as file:
        file.write('[tool.flwr.federations]\ndefault = "here"\nhere.options.num-supernodes = 40')
    for source in (app, app / "pyproject.toml"):
        experiment = load_experiment(source, {"flower.config.fraction-train": 0.25})
        assert (experiment.rounds, experiment.fleet.devices, experiment.selection.per_round) == (3, 40, 10)
        assert (experiment.mode, experiment.selection.strategy) == ("flower", "app")


def test_rounds_and_the_apps_own_setting_follow_each_other(tmp_path):
    app = write_app(tmp_path)
    for rounds in (1, 7):
        assert load_experiment(app, {"rounds": rounds}).flower.config == {"num-server-rounds": rounds}
    assert load_experiment(app, {"flower.config.num-server-rounds": 8}).rounds == 8


def test_settings_that_the_app_overrides_are_named_in_the_notes(tmp_path):
    app, settings = write_app(tmp_path), {"selection.per_round": 4, "timing.quorum": 1, "notes": ["Mine."]}
    mine, sampling, quorum = load_experiment(app, settings).notes
    assert mine == "Mine." and "selection.per_round" in sampling and "timing.quorum" in quorum
    assert load_experiment(app, settings | {"selection.strategy": "random"}).notes == (mine, quorum)
    assert not load_experiment(app, {"flower.config.fraction-train": 0.5}).notes


def test_the_interpreter_is_the_apps_own_unless_another_is_named(tmp_path):
    add(app := write_app(tmp_path), ".venv/bin/python")
    assert load_experiment(app).flower.python == str(app / ".venv/bin/python")
    assert load_experiment(app, {"flower.python": sys.prefix}).flower.python == f"{sys.prefix}/bin/python"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"flower.config.model.sise": 2}, "Did you mean 'model.size'"),
        ({"flower.config.model.size": [2]}, "must be a number"),
        ({"flower.config.fraction-train": ".5"}, "is the text '.5'.*Write a number"),
        ({"stop.epsilon": 1}, "leave out stop.epsilon"),
        ({"fleet.backend": "numpy"}, "leave out fleet.backend"),
        ({"flower.config.num-server-rounds": 0}, "should be 1 or more"),
        ({"flower.config.num-server-rounds": 5, "rounds": 3}, "the app is to run 5"),
        ({"flower.python": "no/such/python"}, "neither a Python nor an environment"),
        ({"training.epochs": 2}, "'training' has no effect"),
        ({"mode": "cfa"}, "'mode' has no effect"),
        ({"selection.strategy": "oort"}, "tells its losses to its ServerApp alone"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_a_folder_is_made(tmp_path, settings, cause):
    with pytest.raises(Refused, match=cause):
        lowtide.replay(write_app(tmp_path), settings, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("settings", [{"mode": "flower"}, {"selection.strategy": "app"}, {"flower.python": "python"}])
def test_what_needs_an_app_is_refused_without_one(tmp_path, settings):
    with pytest.raises(Refused, match="app"):
        lowtide.replay(settings, out=tmp_path / "out")


def test_a_folder_that_is_no_app_says_what_it_lacks(tmp_path):
    with pytest.raises(Refused, match=r"no pyproject\.toml"):
        load_experiment(tmp_path)
    add(tmp_path, "pyproject.toml", "[tool.flwr.app]\ncomponents = 3")
    with pytest.raises(Refused, match="needs serverapp"):
        load_experiment(tmp_path)


def test_devices_are_sent_its_code_and_a_copy_has_its_data_too_but_neither_its_secrets(tmp_path):
    app = write_app(tmp_path, 'open("labels.json"), open("data/rows.csv")')
    for name in ("pkg/task.py", "labels.json", "data/rows.csv", ".env", "env/pyvenv.cfg", "env/lib/site.py"):
        add(app, name)
    code = {"pyproject.toml", "server.py", "client.py", "pkg/task.py", "labels.json"}
    assert set(App.read(app).contents({}).read().files) == code
    copied = Inputs.of([load_experiment(app)]).contents.values()
    assert {path.relative_to(app).as_posix() for path in copied} == code | {"data/rows.csv"}


def test_an_edit_gives_the_app_another_folder_and_its_own_output_does_not(tmp_path):
    app = write_app(tmp_path, 'open("results.json", "w")')

    def folder():
        return default_folder(tmp_path / "runs", app, load_experiment(app), REPLAY)

    first = folder()
    add(app, "results.json", "{}")
    assert folder() == first
    add(app, "client.py", "# another")
    assert folder() != first


def test_the_default_experiment_is_not_run_in_an_apps_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_app(tmp_path))
    with pytest.raises(Refused, match=r"give \. as the experiment"):
        cli("replay")
