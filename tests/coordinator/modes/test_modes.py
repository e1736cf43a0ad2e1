import math

import numpy as np
import pytest
import safetensors.numpy

from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.workloads.interface import Update
from tests.support import read_csv, run_tiny
from tests.support.simulation import DEVICES, Marking, World

MLP_BYTES = 4 * 199_210
EVERYONE = {"selection.strategy": "round-robin", "selection.per_round": 6, "rounds": 2}


def rows(folder, activity, detail=None):
    ledger = read_csv(folder / "ledger.csv")
    return [row for row in ledger if row["activity"] == activity and detail in (None, row["detail"])]


def test_fa_equals_fa_d_when_every_device_is_scheduled(tmp_path):
    hashes = {run_tiny(tmp_path / mode, EVERYONE | {"mode": mode}).model_sha256 for mode in ("fa", "fa-d")}
    assert len(hashes) == 1


def test_in_fa_all_download_and_train_but_only_the_scheduled_upload(tmp_path):
    summary = run_tiny(tmp_path, {"mode": "fa"}, "dry-run")
    counts = [len(rows(tmp_path, *kind)) for kind in (["training"], ["download", "payload"], ["upload", "payload"])]
    assert (counts, summary.grams["sleep"], sum(summary.selections.values())) == ([24, 24, 8], 0, 8)


def test_in_fa_work_that_was_not_uploaded_is_mixed_in_by_half(tmp_path):
    world = World(tmp_path, "fa", "round-robin", settings={"rounds": 2}).start().run()
    # Round 0 merges devices 0 and 1. In round 1, devices 2 and 3 start from the mean of that and their own.
    assert world.model[:DEVICES].tolist() == [0.25, 0.25, 0.25, 0.25, 0, 0]


def test_the_ledger_follows_the_link_the_pue_and_the_sleep_power(tmp_path):
    summary = run_tiny(tmp_path, {"fleet.grids": [360], "server.grid": 720, "fleet.link": "savazzi-lte"}, "dry-run")
    assert summary.grams["upload"] == pytest.approx(8 * MLP_BYTES * 8 / 15e3 * 1e-4, rel=0.005)
    assert summary.grams["download"] == pytest.approx(8 * 1.5 * MLP_BYTES * 8 / 25e3 * 2e-4, rel=0.005)
    assert summary.grams["sleep"] == pytest.approx((6 * 4 - 8) * 0.864 * 1e-4)
    by_round = read_csv(tmp_path / "rounds.csv")
    assert math.fsum(float(row["grams_total"]) for row in by_round) == pytest.approx(summary.grams["total"])
    assert all(int(row["bytes_up"]) > 2 * MLP_BYTES < int(row["bytes_down"]) for row in by_round)


def test_consensus_is_a_weighted_mean_that_includes_the_device(tmp_path):
    settings = {"rounds": 2, "consensus.neighbours": 2}
    model = World(tmp_path, "cfa", "round-robin", settings=settings).start().run().model
    assert model[:DEVICES] == pytest.approx([1 / 3, 1 / 3, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("settings", "transfers"),
    [
        ({"consensus.neighbours": 2}, 4 * 2),
        ({"consensus.topology": "ring"}, 4 * 2),
        ({"consensus.topology": "full"}, 4 * 5),
        ({"consensus.topology": "star"}, 4 - 1),
        ({"consensus.topology": "graph", "consensus.edges": [[0, 1], ["device-2", 4], [2, 3]]}, 3),
    ],
)
def test_consensus_records_the_transfers_really_made(tmp_path, settings, transfers):
    # The second round's devices are 4, 5, 0 and 1.
    run_tiny(tmp_path, EVERYONE | {"mode": "cfa", "selection.per_round": 4} | settings, "dry-run")
    sent = sum(int(row["bytes"]) for row in rows(tmp_path, "peer", "payload"))
    assert sent == pytest.approx(transfers * MLP_BYTES, rel=0.002)
    assert not rows(tmp_path, "server") and not rows(tmp_path, "download", "payload")


def test_consensus_reports_spread_and_distance_and_live_equals_replay(tmp_path):
    settings = {"mode": "cfa", "model.name": "lenet"}
    live, replayed = (run_tiny(tmp_path / kind, settings, kind) for kind in ("run", "replay"))
    assert (live.model_sha256, live.grams["training"]) == (replayed.model_sha256, replayed.grams["training"])
    last = read_csv(tmp_path / "run" / "rounds.csv")[-1]
    assert float(last["accuracy_spread"]) > 0 and 0 < float(last["consensus_distance"]) < 1


def test_a_consensus_device_without_the_test_set_does_not_report_its_training_accuracy(tmp_path, monkeypatch):
    scores = {"samples": 10, "loss": 0.1, "accuracy": 0.99}
    monkeypatch.setattr(Marking, "train", lambda self, model, context: Update(model, 10, scores))
    rounds = World(tmp_path, "cfa", "round-robin", settings={"rounds": 2}).start().run().store.rounds()
    assert [(record.merged, record.accuracy, record.loss) for record in rounds] == [(2, None, None)] * 2


def test_centralized_uploads_once_and_records_the_server_with_its_pue(tmp_path):
    settings = {"mode": "centralized", "fleet.profiles": ["pixel-5"], "training.epochs": 5, "accounting": "savazzi"}
    summary = run_tiny(tmp_path, settings)
    assert [int(row["round"]) for row in rows(tmp_path, "upload", "payload")] == [0] * 6
    device_joules = 0.311 * 3.87 * 3.6 * (0.1 + 0.9 * 40 / 600)
    served = [float(row["joules"]) for row in rows(tmp_path, "server")]
    assert served == pytest.approx([1.5 * device_joules / 0.22] * 4, rel=0.06)  # sample is nearest MNIST or Fashion
    assert summary.grams["training"] == 0 and summary.final_accuracy > 0.3


def test_centralized_live_equals_its_replay(tmp_path):
    hashes = {run_tiny(tmp_path / v, {"mode": "centralized"}, v).model_sha256 for v in ("run", "replay")}
    assert len(hashes) == 1


@pytest.mark.parametrize("mode", ["fa-d", "cfa", "centralized"])
def test_a_run_stops_at_its_target_on_validation_data(tmp_path, mode):
    settings = {"mode": mode, "rounds": 20, "stop.loss": 2.2, "data.validation": 0.05, "training.epochs": 2}
    summary = run_tiny(tmp_path, settings)
    losses = [float(row["validation_loss"]) for row in read_csv(tmp_path / "rounds.csv")]
    assert summary.status == "finished" and summary.rounds < 20
    assert losses[-1] <= 2.2 < min(losses[:-1], default=math.inf)


def test_a_target_without_validation_data_is_refused(tmp_path):
    with pytest.raises(Refused, match=r"data\.validation"):
        run_tiny(tmp_path, {"stop.accuracy": 0.5})


@pytest.mark.parametrize("mode", ["fa", "fa-d", "cfa", "centralized"])
@pytest.mark.parametrize("share", [0.35, 0.8])
def test_a_carbon_budget_is_never_overrun(tmp_path, mode, share):
    settings = {"mode": mode, "rounds": 30, "training.epochs": 5}
    budget = share * run_tiny(tmp_path / "free", settings, "dry-run").grams["total"]
    summary = run_tiny(tmp_path / "bound", settings | {"stop.grams": budget}, "dry-run")
    assert 0.5 * budget < summary.grams["total"] <= budget and "budget" in summary.ended


def test_a_diverging_experiment_fails_with_the_cure(tmp_path):
    with pytest.raises(Failed, match="learning_rate"):
        run_tiny(tmp_path, {"training.learning_rate": 1e9})


def test_a_users_model_with_batch_norm_and_a_frozen_layer(tmp_path):
    (tmp_path / "broker.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    frozen = nn.Linear(784, 300).requires_grad_(False)\n"
        "    return nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 10))\n"
    )
    settings = {"model.name": f"{tmp_path}/broker.py:build", "data.samples_per_device": 41}
    live, replayed = (run_tiny(tmp_path / kind, settings, kind, workers=2) for kind in ("run", "replay"))
    assert live.model_sha256 == replayed.model_sha256
    state = safetensors.numpy.load_file(tmp_path / "run" / "model.safetensors")
    assert state["2.num_batches_tracked"] == 4 * 4 and state["2.num_batches_tracked"].dtype == np.int64
    assert state["1.weight"].shape == (300, 784) and live.bytes["up"] < 8 * 25_000
