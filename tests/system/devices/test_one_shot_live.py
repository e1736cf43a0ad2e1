"""One-shot learning over real MQTT, and on a pretrained model."""

import subprocess
import sys

import pytest

import lowtide
from lowtide.runner.handle import Observer
from lowtide.testbed.coordinator import run_on_testbed
from tests.coordinator.modes.test_one_shot import SMALL, replay, weights
from tests.support import read_csv
from tests.support.learning.pretrained import save_model
from tests.support.testbeds.lan import PATIENCE_S, make_testbed, running_broker
from tests.system.devices.test_without_torch import without_torch  # noqa: F401


def test_a_live_run_ends_with_the_replays_model(tmp_path):
    live = lowtide.run(None, SMALL, out=tmp_path / "live", workers=1)
    assert live.summary.model_sha256 == replay(tmp_path / "replay").summary.model_sha256


def test_agents_without_torch_send_secure_sums_and_late_ones_are_added(tmp_path, without_torch):  # noqa: F811
    settings = SMALL | {"fleet.devices": 4, "privacy.min_devices": 2, "timing.join": "8s"}
    testbed = make_testbed(tmp_path, *"abcd")
    command = [sys.executable, "-m", "device_agent", "agent", "--once", "--backend", "numpy", "--home"]
    with running_broker(testbed):
        for names, rounds in (("ab", 1), ("cd", 20)):
            agents = [
                subprocess.Popen([*command, tmp_path / n, tmp_path / f"{n}.join"], env=without_torch) for n in names
            ]
            try:
                run_on_testbed(testbed, None, settings | {"rounds": rounds}, tmp_path / "live", Observer())
                assert [agent.wait(PATIENCE_S) for agent in agents] == [0, 0]
            finally:
                for agent in agents:
                    agent.kill()
    live = lowtide.read(tmp_path / "live")
    assert not (tmp_path / "tried").exists()
    assert live.summary.grams["masking"] > 0
    assert live.summary.selections == dict.fromkeys("abcd", 1)
    expected = weights(replay(tmp_path / "replay", {"fleet.devices": 4}))["1.weight"]
    assert weights(live)["1.weight"] == pytest.approx(expected, abs=0.02)


def test_a_pretrained_base_is_downloaded_once_and_can_then_be_fine_tuned(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "base").mkdir()
    base = {"model.name": f"hf:{save_model(tmp_path / 'base', 'vision')}", "fleet.devices": 4}
    base |= {"data.samples_per_device": 20}
    run = replay(tmp_path / "run", {"recipe": "one-shot", "fleet.dropout": 0.4}, base)
    frozen = sum(tensor.nbytes for name, tensor in weights(run).items() if "classifier" not in name)
    rows = [row for row in read_csv(run.folder / "ledger.csv") if row["activity"] == "download"]
    heads = sum(run.summary.selections.values()) * 4 * 17 * 10
    assert sum(int(row["bytes"]) for row in rows if row["detail"] == "payload") == pytest.approx(
        4 * frozen + heads, 0.05
    )
    tuned = replay(tmp_path / "tuned", {"model.start_from": str(run.folder), "rounds": 1, "training.epochs": 1}, base)
    assert weights(tuned).keys() == weights(run).keys()
