import math
import subprocess
import sys

import pytest

import lowtide
from lowtide.config.experiment_file import load_experiment, shipped_experiments
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.runtime.policy import DRY_RUN
from tests.support import TINY, read_csv


def test_importing_lowtide_loads_nothing_but_the_lazy_loader():
    code = "import sys; before = set(sys.modules); import lowtide; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "lowtide",
        "lazy_loader",
    }


def test_every_public_name_loads():
    assert {"replay", "Meter", "FleetView"} <= set(lowtide.__all__)
    assert all(hasattr(lowtide, name) for name in lowtide.__all__) and not hasattr(lowtide, "replai")


def test_a_result_agrees_with_the_runs_files(tmp_path):
    result = lowtide.replay(None, TINY, out=tmp_path, workers=1, report=True)
    rows = read_csv(tmp_path / "rounds.csv")
    assert result == lowtide.read(str(tmp_path)) and result.summary.status == "finished"
    assert [round.accuracy for round in result.rounds] == [float(row["accuracy"]) for row in rows]
    extra = [entry.grams for entry in result.ledger() if entry.boundary == "extra"]
    assert math.fsum(extra) == pytest.approx(result.summary.grams["total"])
    assert sum(array.size for array in result.weights().values()) == 199_210
    assert (tmp_path / "report.html").is_file()


def test_a_replay_without_training_has_carbon_but_no_model(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    result = lowtide.replay(settings=TINY, train=False)
    assert result.folder.parent == tmp_path / "runs" and result.summary.grams["training"] > 0
    assert capfd.readouterr() == ("", "")
    with pytest.raises(lowtide.Refused, match="has no model"):
        result.weights()


@pytest.mark.parametrize("function", [lowtide.replay, lowtide.compare])
@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"experiment": 5}, "file or name"),
        ({"settings": ["rounds=1"]}, "a dict"),
        ({"progress": lambda: None}, "progress"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused_with_the_cure(function, arguments, cure):
    with pytest.raises(lowtide.Refused, match=cure):
        function(**arguments)


def test_a_strategy_comes_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lab_strategies.py").write_text("def last(fleet):\n    return fleet.available[-1:]\n")
    metadata = tmp_path / "lab-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[lowtide.strategies]\nlast = lab_strategies:last\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = lowtide.replay(None, TINY | {"selection.strategy": "last"}, out=tmp_path / "run", train=False)
    assert {round.devices for round in result.rounds} == {("device-5",)}


# Gao et al.'s tables: rounds, learning rate, samples on a device, and labels on a device in the two skewed splits.
PUBLISHED = {
    "mnist": (100, 0.1, 600, (2, 6)),
    "fashion-mnist": (100, 0.1, 600, (2, 6)),
    "cifar10": (100, 0.01, 500, (2, 5)),
    "cifar100": (200, 0.01, 500, (20, 50)),
    "cinic10": (200, 0.01, 900, (2, 6)),
}


@pytest.mark.parametrize("dataset", PUBLISHED)
def test_gao_et_als_settings_ship_and_those_that_leave_no_choice_warn(dataset):
    rounds, rate, samples, labels = PUBLISHED[dataset]
    for split in ("iid", *labels):
        assert f"gao-{dataset}-{split}" in shipped_experiments()
        experiment = load_experiment(f"gao-{dataset}-{split}")
        data, resolved = experiment.data, prepare(experiment, DRY_RUN)
        assert (data.dataset, "iid" if data.partition == "iid" else data.labels_per_device) == (dataset, split)
        assert (experiment.rounds, experiment.training.learning_rate) == (rounds, rate)
        assert resolved.config.model_spec.samples == samples
        assert any("selection can save little" in warning for warning in resolved.warnings) == (rounds == 200)
