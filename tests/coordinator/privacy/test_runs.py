"""Runs with differential privacy. In a World, each training adds 1 at an index of its own."""

from dataclasses import replace

import numpy as np
import pytest

from lowtide.cli.display import summary_lines
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.errors import Refused
from lowtide_core.privacy.randomness import SIMULATED
from lowtide_core.protocol.messages import CheckIn
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import DRY_RUN
from tests.support import read_csv, run_tiny, tiny
from tests.support.simulation import DEVICES, ROUNDS, Faults, Marking, World

PRIVATE = {"privacy.clip": 0.5, "privacy.noise": 2}
FAINT = {"privacy.clip": 0.5, "privacy.noise": 1e-9}
AT_NOISE_2 = [
    1.9931,
    2.9433,
    3.7086,
    4.3772,
]  # epsilon at delta 1e-5 for 1 to 4 releases, from Balle and Wang's formula


def with_workload(world, workload):
    world.devices = {
        n: replace(d, simulated_learner=replace(d.simulated_learner, workload=workload))
        for n, d in world.devices.items()
    }
    return world


class Heavy(Marking):
    def train(self, model, context):
        return replace(super().train(model, context), weight=1 + 1e6 * context.device, metrics={"loss": 0.25})


def heavy_world(folder, settings, mode="fa-d", bad=()):
    world = World(folder, mode, "round-robin", settings=settings)
    return with_workload(world, Heavy(world.resolved.workload.config, world.resolved.workload.spec, bad))


@pytest.mark.parametrize("mode", ["fa-d", "fedbuff"])
def test_the_noise_in_the_model_has_the_stated_spread(tmp_path, mode):
    settings = PRIVATE | ({"fedbuff.buffer": 1} if mode == "fedbuff" else {})
    world = World(tmp_path, mode, "random", settings=settings).start().run()
    divisor = 1 if mode == "fedbuff" else 2
    assert world.model.std() == pytest.approx(2 * 0.5 / divisor * np.sqrt(ROUNDS), rel=0.015)


@pytest.mark.parametrize("compression", [{}, {"compression.upload": "blocks:8"}])
def test_a_device_moves_the_model_by_the_clip_over_the_divisor_whatever_it_sends(tmp_path, compression):
    world = heavy_world(tmp_path, FAINT | compression | {"rounds": 3}, bad=(3, 1e9)).start().run()
    marks = [round * DEVICES + device for round in range(3) for device in (2 * round, 2 * round + 1)]
    assert world.model[marks] == pytest.approx(0.5 / 2, rel=0.01)
    assert np.linalg.norm(world.model) == pytest.approx(0.5 / 2 * np.sqrt(6), rel=1e-4)


def test_the_divisor_does_not_show_that_a_device_was_missing(tmp_path):
    world = heavy_world(tmp_path, FAINT | {"rounds": 3}, bad=(3, np.nan)).start().run()
    assert world.store.rounds()[1].merged == 1
    assert world.model[DEVICES + 2 : DEVICES + 4] == pytest.approx([0.5 / 2, 0], abs=1e-6)


def test_clipping_alone_keeps_the_weights_and_claims_no_epsilon(tmp_path):
    world = heavy_world(tmp_path, {"privacy.clip": 0.5, "rounds": 3, "aggregation.keep_outliers": True}).start().run()
    assert world.model[DEVICES + 2 : DEVICES + 4] == pytest.approx([0.5 * 2 / 5, 0.5 * 3 / 5], rel=1e-4)
    assert "epsilon" not in world.store.rounds()[-1].metrics


@pytest.mark.parametrize("reported", [False, True])
def test_losses_stay_on_the_device_unless_the_run_asks_for_them(tmp_path, reported):
    world = heavy_world(tmp_path, PRIVATE | {"privacy.report_metrics": reported, "rounds": 3}).start().run()
    results = [m.result for _, m in world.published if isinstance(m, CheckIn) and m.result]
    assert {result.loss for result in results} == {0.25 if reported else None}


def crash_after_the_first_noisy_sum(world):
    coordinator = world.start().nodes[COORDINATOR].machine
    world.run(until=lambda: coordinator.model.output["marks"].any())
    assert not world.store.rounds()
    world.crash(COORDINATOR)
    return world.start(COORDINATOR).run()


def test_a_sum_that_is_redone_after_a_crash_counts_twice(tmp_path):
    world = crash_after_the_first_noisy_sum(World(tmp_path, "fa-d", "round-robin", settings=PRIVATE))
    assert [device.releases for device in world.store.devices()] == [4, 4, 3, 3, 2, 2]
    epsilons = [record.metrics["epsilon"] for record in world.store.rounds()]
    assert epsilons == pytest.approx([AT_NOISE_2[1]] * 3 + [AT_NOISE_2[2]] * 3 + [AT_NOISE_2[3]] * 2, abs=2e-4)


def test_a_sum_is_not_redone_if_that_would_pass_the_budget(tmp_path):
    settings = PRIVATE | {"stop.epsilon": 2}
    world = crash_after_the_first_noisy_sum(World(tmp_path, "fa-d", "round-robin", settings=settings))
    assert [(r.merged, r.flags) for r in world.store.rounds()] == [(0, ("over-epsilon",)), (2, ()), (2, ())]
    assert world.store.progress().epsilon < 2 and "epsilon" in world.store.progress().ended


@pytest.mark.parametrize(("mode", "seed"), [("fa-d", 1), ("fa", 2), ("fedbuff", 3)])
def test_under_faults_every_sum_is_counted_and_the_budget_holds(tmp_path, mode, seed):
    faults, settings = Faults(0.05, 0.05, 0.3, 6, 30), PRIVATE | {"stop.epsilon": 3}
    world = World(tmp_path, mode, "random", faults, seed, settings).start().run()
    releases = [device.releases for device in world.store.devices()]
    assert sum(releases) >= sum(record.merged for record in world.store.rounds()) > 0
    assert max(releases) <= 2 and world.store.progress().epsilon <= 3


def test_a_replay_stops_before_its_budget_and_shows_epsilon_everywhere(tmp_path):
    settings = PRIVATE | {"stop.epsilon": 3, "rounds": 9, "selection.strategy": "round-robin"}
    summary = run_tiny(tmp_path, settings)
    assert (summary.rounds, summary.privacy.releases) == (6, 2)
    assert summary.privacy.epsilon == pytest.approx(AT_NOISE_2[1], abs=2e-4)
    assert float(read_csv(tmp_path / "rounds.csv")[0]["epsilon"]) == pytest.approx(AT_NOISE_2[0], abs=2e-4)
    assert SIMULATED in summary.notes and not any("[stop]" in note for note in summary.notes)
    assert any("epsilon 2.95 at most" in line for line in summary_lines(summary, tmp_path))
    assert sum(row["detail"] == "privacy" for row in read_csv(tmp_path / "ledger.csv")) == 6
    assert run_tiny(tmp_path / "dry", settings, "dry-run").privacy == summary.privacy


def test_an_extended_run_goes_on_counting(tmp_path):
    settings = PRIVATE | {"selection.strategy": "round-robin"}
    run_tiny(tmp_path, settings | {"rounds": 3}, "dry-run")
    assert run_tiny(tmp_path, settings | {"rounds": 7}, "dry-run").privacy.releases == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"privacy.noise": 1}, "set privacy.clip too"),
        ({"privacy.clip": 0}, "clip is a norm"),
        (PRIVATE | {"privacy.noise": -1}, "noise must be"),
        (PRIVATE | {"privacy.delta": 1}, "delta is a small probability"),
        ({"stop.epsilon": 1, "privacy.clip": 1}, "stop.epsilon needs noise"),
        (PRIVATE | {"stop.epsilon": 1.9}, "A single round takes epsilon to 1.993"),
        *((PRIVATE | {"mode": mode}, f"mode {mode} is not one") for mode in ("cfa", "split", "centralized")),
        *((PRIVATE | {"algorithm.name": name}, f"algorithm {name} reads more") for name in ("fednova", "scaffold")),
        *((PRIVATE | {"selection.strategy": name}, "chooses by the devices' losses") for name in ("oort", "cefl")),
    ],
)
def test_what_epsilon_would_not_be_true_of_is_refused(settings, cause):
    policy = replace(DRY_RUN, trains="selection.strategy" in settings)
    with pytest.raises(Refused, match=cause):
        prepare(tiny(settings), policy)
