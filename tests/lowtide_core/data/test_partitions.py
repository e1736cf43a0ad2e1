"""Devices' own data, real devices' copies, and stages."""

import gc
import weakref

import numpy as np
import pytest

from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.data.location import DataLocation
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from lowtide_core.learning.settings import LocalFiles, TaskConfig
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.protocol import records
from lowtide_core.runtime.policy import REPLAY, TESTBED
from tests.support import read_csv, run_tiny, tiny
from tests.support.learning.data_files import save_blobs, save_image

BIRDS = ["crow", "kite", "wren"]


def local(place=None, **data):
    settings = {"data.partition": "local", "fleet.devices": 2, "data.samples_per_device": 1000}
    settings["selection.strategy"] = "round-robin"
    return settings | ({"data.dataset": str(place)} if place else {}) | {f"data.{k}": v for k, v in data.items()}


def coordinator(settings, policy=TESTBED):
    return build_workload(tiny(settings).task_config, policy)


def examples(workload, device_index, round):
    return workload.examples(workload.context(round, device_index))


def score(workload):
    """The untrained model's, on the test set."""
    return workload.evaluate(workload.initial(workload.context()), workload.context())


def device(workload, own=None):
    """As a real one learns of the run: over the wire."""
    task_config = records.unpack(records.pack(workload.config.for_devices()), TaskConfig)
    return open_workload(task_config.with_local_files(LocalFiles(data=own and str(own))), workload.spec)


@pytest.fixture
def fleet(tmp_path):
    save_blobs(tmp_path / "fleet/pi-2.npz", [0, 1] * 25, names=BIRDS)
    save_blobs(tmp_path / "fleet/pi-10/own.npz", [1, 2] * 50, seed=1, names=BIRDS)
    return tmp_path / "fleet"


def test_devices_that_hold_different_classes_number_them_alike(fleet):
    workload = coordinator(local(fleet))
    assert workload.config.data.class_names == tuple(BIRDS)
    assert [set(examples(workload, device_index, 0).labels) for device_index in (0, 1)] == [{0, 1}, {1, 2}]


def test_a_real_device_trains_on_its_own_file_as_its_replay_does(fleet):
    workload = coordinator(local(fleet))
    real, start = device(workload, fleet / "pi-10"), workload.initial(workload.context())
    assert real.prepare(1) == workload.prepare(1) == 80
    live, replayed = real.train(start, real.context(0, 1)), workload.train(start, workload.context(0, 1))
    assert live.metrics == replayed.metrics
    np.testing.assert_equal(live.tensors, replayed.tensors)
    assert real.work_size(80) == workload.work_size(80)


def test_without_a_test_set_a_device_reports_the_received_models_score_on_examples_it_never_trains_on(fleet):
    workload = coordinator(local(fleet))
    held, start = workload.partitions.own_held_out(0, 0), workload.initial(workload.context())
    assert len(held) == 10 and not np.isin(held.inputs, examples(workload, 0, 0).inputs).any()
    zeros = {name: 0 * tensor for name, tensor in start.items()}  # it gives each of three classes a third
    assert workload.train(zeros, workload.context(0, 0)).metrics["loss"] == pytest.approx(np.log(3))
    assert score(workload) == {}


@pytest.mark.parametrize("mode", ["fa-d", "centralized"])
def test_a_run_on_local_files_with_a_test_set_learns_every_class(fleet, tmp_path, mode):
    save_blobs(fleet / "test.npz", [0, 1, 2] * 10, seed=2, names=BIRDS)
    summary = run_tiny(tmp_path / "run", local(fleet) | {"mode": mode, "rounds": 8, "training.epochs": 2})
    assert summary.final_accuracy == 1


def test_a_run_on_local_files_without_a_test_set_reports_the_devices_scores(fleet, tmp_path):
    run_tiny(tmp_path / "run", local(fleet) | {"rounds": 8, "training.epochs": 2})
    accuracies = [float(row["accuracy"]) for row in read_csv(tmp_path / "run/rounds.csv")]
    assert accuracies[0] < 0.9 < accuracies[-1]


def test_a_run_without_training_records_each_device_for_its_own_number_of_examples(fleet, tmp_path):
    dry, real = (run_tiny(tmp_path / kind, local(fleet), kind) for kind in ("dry-run", "replay"))
    assert dry.grams["training"] == real.grams["training"]


def test_with_a_test_set_devices_train_on_everything_and_validation_is_cut_from_it(fleet):
    save_blobs(fleet / "test.npz", [0, 1, 2, 2] * 5, seed=2, names=BIRDS)
    workload = coordinator(local(fleet, validation=0.25))
    test, validation = (workload.partitions.held_out(split, 0) for split in ("test", "validation"))
    assert (workload.prepare(0), len(test), len(validation)) == (50, 15, 5)
    assert not np.isin(validation.inputs, test.inputs).any()


def test_a_coordinator_needs_only_the_shape_and_the_classes(tmp_path):
    workload = coordinator(local(shape=[3, 4, 4], class_names=["wren", "kite"]))
    save_image(tmp_path / "kite/a.png", 5, (30, 20), "L")
    own = examples(device(workload, tmp_path), 0, 0)
    assert (own.inputs.shape, own.labels.tolist()) == ((1, 3, 4, 4), [1])


def test_a_coordinator_needs_only_a_test_set(fleet, tmp_path):
    workload = coordinator(local(save_blobs(tmp_path / "kept.npz", [0, 1, 2], names=BIRDS)))
    assert set(examples(device(workload, fleet / "pi-10"), 0, 0).labels) == {1, 2}
    assert score(workload)["samples"] == 3


def test_a_function_that_takes_a_device_gives_each_its_own_data(tmp_path):
    (tmp_path / "own.py").write_text("def load(device): return [[device]] * 5, [device] * 5")
    workload = coordinator(local(tmp_path / "own.py"), REPLAY)
    assert (
        examples(workload, 1, 0).labels.tolist()
        == examples(device(workload, tmp_path / "own.py"), 1, 0).labels.tolist()
        == [1] * 4
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"shape": [6], "class_names": ["crow", "kite"]}, "the class 'wren', which the run does not know"),
        ({"shape": [6], "classes": 3}, "names its classes, and the run knows no names"),
        ({"shape": [7], "class_names": BIRDS}, r"shape \(6,\), but the run's have the shape \(7,\)"),
    ],
)
def test_a_device_whose_data_does_not_fit_the_run_says_why(fleet, data, cause):
    with pytest.raises(Refused, match=cause):
        device(coordinator(local(**data)), fleet / "pi-10").prepare(0)


def test_local_data_that_is_lacking_or_at_odds_is_refused_before_the_run(fleet):
    with pytest.raises(Refused, match=r"Set data\.shape"):
        coordinator(local())
    with pytest.raises(Refused, match="each of the 3 devices, and it has 2"):
        coordinator(local(fleet) | {"fleet.devices": 3}, REPLAY)
    save_blobs(fleet / "test.npz", [0, 1])
    with pytest.raises(Refused, match=r"test\.npz numbers its classes, and other files name theirs"):
        coordinator(local(fleet))


def test_a_device_without_the_runs_own_data_is_sent_its_partition_of_every_stage(tmp_path):
    stages = [save_blobs(tmp_path / f"{stage}.npz", [stage] * 300) for stage in (0, 1)]
    workload = coordinator({"data.stages": stages, "data.stage_rounds": 2})
    with pytest.raises(DataUnavailable):
        device(workload).prepare(3)
    sent = device(workload).with_partition(workload.export_partition(3))
    for round in (0, 2):
        assert np.array_equal(examples(sent, 3, round).inputs, examples(workload, 3, round).inputs)
    assert sent.prepare(3) == 40 and score(sent) == {}


def test_a_device_with_another_copy_of_the_data_asks_for_its_partition(tmp_path):
    workload = coordinator({"data.dataset": save_blobs(tmp_path / "all.npz", [0, 1] * 150)})
    with pytest.raises(DataUnavailable):
        device(workload, save_blobs(tmp_path / "other.npz", [0, 1] * 150, seed=1)).prepare(0)
    assert device(workload, tmp_path / "all.npz").prepare(0) == 40


def test_a_real_device_keeps_its_partition_and_lets_the_data_set_go(monkeypatch):
    workload, opened, really_open = coordinator({"data.partition": "labels"}), [], DataLocation.open

    def watched(origin, shape):
        dataset = really_open(origin, shape)
        opened.append(weakref.ref(dataset.train.inputs))
        return dataset

    expected = examples(workload, 4, 0)
    monkeypatch.setattr(DataLocation, "open", watched)
    real = device(workload)
    real.prepare(4)
    loads = len(opened)
    assert np.array_equal(examples(real, 4, 7).inputs, expected.inputs) and len(opened) == loads
    gc.collect()
    assert opened and not any(alive() is not None for alive in opened)


@pytest.mark.parametrize("data", [Data("/secret/a.py:load", "/secret"), Data(stages=("mnist", "/secret/b.npz"))])
def test_no_path_is_sent_and_none_from_the_network_is_opened(data):
    task_config = TaskConfig(0, 1, data)
    assert b"secret" not in records.pack(task_config.for_devices())
    assert "secret" not in repr(task_config.with_local_files(LocalFiles()))


def test_the_last_length_repeats_and_the_last_stage_lasts_to_the_end():
    data = Data(stages=("a", "b", "c", "d"), stage_rounds=(3, 2))
    assert [data.stage_of(round) for round in range(11)] == [0, 0, 0, 1, 1, 2, 2, 3, 3, 3, 3]
    assert Data().stage_of(500) == 0


def test_a_stage_that_would_never_begin_is_refused():
    with pytest.raises(Refused, match="would begin after 4 rounds, and the run has 4"):
        tiny({"data.stages": ["sample", "sample"], "data.stage_rounds": 4})


def test_the_smallest_stage_sets_the_work_of_a_round_and_a_larger_one_is_used_whole(tmp_path):
    stages = [save_blobs(tmp_path / "0.npz", [0] * 50), save_blobs(tmp_path / "1.npz", [1] * 25)]
    workload = build_workload(TaskConfig(0, 2, Data(stages=tuple(stages), stage_rounds=(30,))), TESTBED)
    assert [len(examples(workload, 0, round)) for round in (0, 30)] == [10, 10]
    assert len({tuple(row) for round in range(30) for row in examples(workload, 0, round).inputs}) == 20
    assert [round for round in range(70) if workload.uploads_data_in(round)] == [0, 30]
    assert set(workload.partitions.held_out("test", 30).labels) == {1}


def test_a_real_device_has_an_entry_for_each_stage(tmp_path):
    workload = coordinator(local(stages=["sample", "sample"], stage_rounds=2, shape=[6], classes=2))
    save_blobs(tmp_path / "day-9.npz", [0] * 5)
    with pytest.raises(Refused, match="2 stages"):
        device(workload, tmp_path).prepare(0)
    save_blobs(tmp_path / "day-10.npz", [1] * 5)
    assert [examples(device(workload, tmp_path), 0, round).labels[0] for round in (1, 2)] == [0, 1]


def test_a_stage_starts_from_the_last_model_and_relearns_what_has_changed(tmp_path):
    same = [save_blobs(tmp_path / f"{seed}.npz", [0, 1] * 150, seed, ["a", "b"]) for seed in (0, 1)]
    swapped = save_blobs(tmp_path / "swapped.npz", [0, 1] * 150, 2, ["b", "a"])
    slow = {"rounds": 18, "data.stage_rounds": [6, 2, 10], "training.learning_rate": 0.05}
    run_tiny(tmp_path / "run", slow | {"data.stages": [*same, swapped]})
    rows = read_csv(tmp_path / "run/rounds.csv")
    losses = [float(row["loss"]) for row in rows]
    assert losses[6] < losses[5] < losses[0] / 2 and losses[8] > 2 * losses[7]
    assert float(rows[-1]["accuracy"]) == 1


def test_the_radar_model_has_the_authors_size_and_ignores_negative_echoes():
    import torch

    from lowtide_core.learning.backends.torch.models import radar

    model = radar.build((1, 256, 63), 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 59_482
    assert torch.equal(model(torch.full((1, 1, 256, 63), -500.0)), model(torch.zeros(1, 1, 256, 63)))
