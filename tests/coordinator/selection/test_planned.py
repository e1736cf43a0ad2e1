import itertools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection import planned
from lowtide_coordinator.selection.base import FleetView, Traffic, load_strategy
from lowtide_coordinator.selection.support.solver import Problem, cheapest
from lowtide_core.accounting.link import Link
from lowtide_core.protocol.messages import Details
from tests.support.simulation import World


@dataclass
class Device:
    grams: list
    details: Details | None = None
    until: int = 0

    def estimate(self, round):
        return self.grams[round]


def schedule(devices, settings, strategy="planned", traffic=None, before=lambda round: None):
    rounds, times, rows, memory = len(devices[0].grams), [0] * len(devices), [[]], {}
    for round in range(rounds):
        before(round)
        grams = [device.estimate(round) for device in devices]
        available = [device_index for device_index, g in enumerate(grams) if math.isfinite(g)]
        fleet = FleetView(round, rounds, 0, settings, available, grams, times, frozenset(rows[-1]), devices)
        rows.append(sorted(load_strategy(strategy).select(replace(fleet, memory=memory, traffic=traffic))))
        times = [count + (device_index in rows[-1]) for device_index, count in enumerate(times)]
    return rows[1:]


def fleet_of(grams):
    return [Device(list(row)) for row in grams]


def is_fair(rows, devices, settings):
    counts = [sum(device_index in row for row in rows) for device_index in range(devices)]
    return (
        all(len(row) == settings.per_round for row in rows)
        and not any(set(one) & set(other) for one, other in itertools.pairwise(rows))
        and settings.min_selections <= min(counts) <= max(counts) <= settings.max_selections
    )


def cost(rows, grams):
    return sum(grams[device_index][round] for round, row in enumerate(rows) for device_index in row)


@pytest.fixture
def solutions(monkeypatch):
    made = []
    monkeypatch.setattr(planned, "cheapest", lambda *given: made.append(given) or cheapest(*given))
    return made


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_is_the_cheapest_of_all_fair_schedules(seed):
    rng, settings = np.random.default_rng(seed), Selection(per_round=2, min_selections=1, max_selections=2)
    grams = rng.random((5, 4)) * rng.random((5, 1))
    every = itertools.product(itertools.combinations(range(5), 2), repeat=4)
    least = min(cost(rows, grams) for rows in every if is_fair(rows, 5, settings))
    assert cost(schedule(fleet_of(grams), settings), grams) == pytest.approx(least)


def test_where_the_relaxation_is_fractional_the_result_is_that_of_a_search_over_everything():
    from scipy.optimize import milp

    rows = np.vstack([np.kron(np.ones(12), np.eye(16)), np.kron(np.eye(12), np.ones(16))])
    rows = np.vstack([rows, np.kron(np.eye(12), np.eye(15, 16) + np.eye(15, 16, 1))])
    limits = (rows, [3] * 16 + [1] * 12 + [0] * 180, [3] * 16 + [5] * 12 + [1] * 180)
    fractional = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        grams = (1 + rng.random((12, 16))) * (1 + rng.random((12, 1)))
        whole, relaxed = (milp(grams.ravel(), constraints=limits, integrality=kind).fun for kind in (1, 0))
        if whole > relaxed + 1e-6:
            fractional += 1
            best = cheapest(Problem(grams, 3, np.full(12, 1), np.full(12, 5)), 1e-7)
            assert best.proven and grams[best.turns].sum() == pytest.approx(whole, rel=1e-4)
    assert fractional


def test_it_fills_the_round_at_which_the_greedy_rule_is_stranded():
    settings = Selection(per_round=2, min_selections=1, max_selections=3)
    devices = fleet_of([[grams] * 9 for grams in (5, 1, 4, 2, 6, 3)])
    assert schedule(devices, settings, "ca-fcs")[8] == []
    assert is_fair(schedule(devices, settings), 6, settings)


@pytest.mark.parametrize(("devices", "rounds", "cap"), [(4, 31, 16), (6, 30, 10), (7, 29, 9), (9, 40, 30)])
def test_a_run_longer_than_one_plan_has_no_short_round_even_at_full_capacity(monkeypatch, devices, rounds, cap):
    monkeypatch.setattr(planned, "_MAX_ROUNDS", 7)
    rng, settings = np.random.default_rng(devices), Selection(per_round=2, min_selections=2, max_selections=cap)
    grams = rng.random((devices, rounds)) + np.arange(devices)[:, None]
    assert is_fair(schedule(fleet_of(grams), settings), devices, settings)


def test_one_plan_serves_a_run_that_goes_as_foreseen(solutions):
    schedule(fleet_of(np.random.default_rng(0).random((8, 20))), Selection(per_round=2))
    assert len(solutions) == 1


def test_a_changed_forecast_changes_the_plan():
    devices = fleet_of([[1] * 6, [2] * 6, [3] * 6])

    def change(round):
        if round == 2:
            devices[0].grams = [9] * 6

    rows = schedule(devices, Selection(per_round=1, min_selections=0), before=change)
    assert [0] in rows[:2] and [0] not in rows[2:]


def test_past_its_forecast_a_device_is_taken_to_cost_what_it_did():
    devices = fleet_of([[grams, grams] + [math.nan] * 4 for grams in (3, 1, 2)])

    def forecast(round):
        for device in devices:
            device.grams[round] = device.grams[0]

    rows = schedule(devices, Selection(per_round=1, min_selections=0), before=forecast)
    assert sorted(rows) == [[1]] * 3 + [[2]] * 3


def test_a_device_is_saved_for_the_round_in_which_it_alone_is_available():
    devices = fleet_of([[1, 1], [5, math.inf], [math.inf, math.inf]])
    assert schedule(devices, Selection(per_round=1)) == [[1], [0]]


def test_a_round_runs_short_rather_than_break_a_rule():
    rows = schedule(fleet_of([[1] * 3, [math.inf] * 3]), Selection(per_round=1))
    assert rows == [[0], [], [0]]


def test_a_device_that_was_promised_sleep_is_not_planned_for():
    devices = fleet_of([[1] * 4, [2] * 4, [3] * 4])
    devices[0].until = 3
    assert schedule(devices, Selection(per_round=1, min_selections=0)) == [[1], [2], [1], [0]]


@pytest.mark.parametrize(
    ("count_traffic", "up", "down", "chosen"),
    [(False, 1, 1, 0), (True, 1, 100, 1), (True, 100, 1, 1), (True, 100, 100, 0)],
)
def test_traffic_can_outweigh_cheaper_training(count_traffic, up, down, chosen):
    def sharing(joules, link):
        return Device([joules * 500 / 3.6e6], Details("", joules, 1, link, "", "", ()))

    devices = [sharing(1, Link("own", up, down)), sharing(2, Link("wifi", 100, 100))]
    server = SimpleNamespace(pue=1.5, intensity=SimpleNamespace(forecast=lambda round, as_of: 500.0))
    settings = Selection(per_round=1, min_selections=0, count_traffic=count_traffic)
    assert schedule(devices, settings, traffic=Traffic(1000, 1000, server)) == [[chosen]]

    private = Device([3 * 500 / 3.6e6])
    assert schedule([*devices, private], settings, traffic=Traffic(10**6, 10**6, server)) != [[2]]


def test_after_a_device_dies_the_rest_keep_the_rules_and_rounds_fill_again(tmp_path):
    world = World(tmp_path, strategy="planned").start()
    world.run(until=lambda: world.round == 1)
    world.crash("device-0")
    rounds = world.run().store.rounds()
    assert not any(set(one.devices) & set(other.devices) for one, other in itertools.pairwise(rounds))
    assert max(device.trainings for device in world.store.devices()) <= 4
    assert sum("device-0" in round.devices for round in rounds[2:]) <= 1
    assert rounds[-1].merged == 2


def test_a_run_of_one_round_takes_its_cheapest_devices():
    """SciPy before 1.14 cannot build this programme."""
    problem = Problem(np.array([[3.0], [1.0], [2.0]]), 2, np.zeros(3, np.int64), np.ones(3, np.int64))
    assert cheapest(problem, 0).turns.ravel().tolist() == [False, True, True]
