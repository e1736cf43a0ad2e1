"""The vectors of CA-FCS, worked out from Gao et al.'s rule, and its fairness as properties."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st

from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView, load_strategy
from lowtide_core.errors import Refused
from tests.support import read_csv, run_tiny


def schedule(name, costs, rounds, per_round, floor=1, cap=20, available=None):
    strategy, settings = load_strategy(name), Selection(name, per_round, floor, cap)
    times, chosen = [0] * len(costs), [[]]
    for round in range(rounds):
        present = available[round] if available else range(len(costs))
        fleet = FleetView(round, rounds, 0, settings, sorted(present), costs, tuple(times), frozenset(chosen[-1]))
        chosen.append(sorted(strategy.select(fleet)))
        for device in chosen[-1]:
            times[device] += 1
    return chosen[1:]


def total(costs, rounds):
    return sum(costs[device] for chosen in rounds for device in chosen)


def test_spare_places_in_the_last_preparation_round_go_to_eligible_devices():
    last = schedule("ca-fcs", [1] * 100, 12, 9)[11]
    assert len(last) == 9 and last[-1] == 99 and last[-2] <= 89


def test_six_devices_follow_the_worked_example_until_nobody_is_eligible():
    costs = [5, 1, 4, 2, 6, 3]
    rounds = schedule("ca-fcs", costs, 9, 2, cap=3)
    assert rounds == [[0, 1], [2, 3], [4, 5], [1, 3], [2, 5], [1, 3], [2, 5], [0, 4], []]
    assert total(costs, rounds) == 52


@pytest.mark.parametrize(
    ("rounds", "cost", "histogram"), [(100, 27_700, {20: 40, 8: 20, 1: 40}), (200, 101_000, {20: 100})]
)
def test_the_cap_is_twenty_and_not_twenty_one(rounds, cost, histogram):
    costs = list(range(1, 101))
    chosen = schedule("ca-fcs", costs, rounds, 10)
    assert total(costs, chosen) == cost
    assert Counter(Counter(device for round in chosen for device in round).values()) == histogram


W1 = {
    "rounds": 100,
    "fleet.devices": 100,
    "fleet.grids": [500],
    "selection.per_round": 10,
    "training.epochs": 5,
    "data.dataset": "fashion-mnist",
    "data.samples_per_device": 600,
}


def test_the_three_phones_emit_the_worked_grams_whatever_the_split(tmp_path):
    schedules = []
    for partition in ("iid", "labels", "dirichlet"):
        summary = run_tiny(tmp_path / partition, W1 | {"data.partition": partition}, "dry-run")
        assert summary.grams["training"] == pytest.approx(0.868719, abs=5e-7)
        assert summary.grams["training"] / (1 - summary.training_saved) == pytest.approx(1.167544, abs=5e-7)
        assert list(summary.sources["training"]) == ["replayed"]
        schedules.append([row["devices"] for row in read_csv(tmp_path / partition / "rounds.csv")])
    assert schedules[0] == schedules[1] == schedules[2]
    first = next(row for row in read_csv(tmp_path / "iid" / "ledger.csv") if row["activity"] == "training")
    assert float(first["joules"]) / 3.6e6 == pytest.approx(1.20357e-6, rel=1e-9)
    assert float(first["grams"]) == pytest.approx(6.01785e-4, rel=1e-9)


def test_ca_cs_has_no_fairness_rule_and_breaks_ties_by_index():
    assert schedule("ca-cs", [2, 1, 2, 1, 2], 30, 3) == [[0, 1, 3]] * 30


def test_round_robin_is_cyclic_and_its_table_is_its_schedule():
    rounds = schedule("round-robin", [1] * 9, 18, 4)
    table = load_strategy("round-robin").table(Selection(per_round=4), 9, 18)
    assert rounds[:3] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 8]]
    assert rounds == table * 2


def test_random_selection_is_about_uniform():
    counts = Counter(device for round in schedule("random", range(10), 2000, 3) for device in round)
    assert all(520 < count < 680 for count in counts.values())


@st.composite
def fleets(draw):
    per_round = draw(st.integers(1, 5))
    devices = draw(st.integers(2 * per_round, 24))
    costs = draw(st.lists(st.floats(0, 1e3), min_size=devices, max_size=devices))
    floor = draw(st.integers(0, 2))
    return costs, per_round, floor, draw(st.integers(floor + 1, 8))


@given(fleets(), st.data())
def test_no_rule_is_broken_whoever_is_available(fleet, data):
    costs, per_round, floor, cap = fleet
    available = data.draw(st.lists(st.sets(st.integers(0, len(costs) - 1)), min_size=1, max_size=30))
    rounds = schedule("ca-fcs", costs, len(available), per_round, floor, cap, available)
    assert all(len(set(r)) == len(r) <= per_round and set(r) <= a for r, a in zip(rounds, available, strict=True))
    assert not any(set(one) & set(following) for one, following in pairwise(rounds))
    assert max(Counter(device for round in rounds for device in round).values(), default=0) <= cap


@given(fleets())
def test_preparation_gives_every_device_its_floor(fleet):
    costs, per_round, floor, cap = fleet
    rounds = schedule("ca-fcs", costs, -(-len(costs) // per_round) * floor, per_round, floor, cap)
    counts = Counter(device for round in rounds for device in round)
    assert all(counts[device] >= floor for device in range(len(costs)))


@pytest.mark.parametrize(
    ("devices", "rounds", "cure"), [(100, 201, "at most 200 rounds"), (19, 5, "20 devices"), (100, 9, "10 rounds")]
)
def test_impossible_settings_are_refused_with_the_cure(devices, rounds, cure):
    with pytest.raises(Refused, match=cure):
        load_strategy("ca-fcs").check(Selection(per_round=10), devices, rounds)


def test_a_cap_that_leaves_no_choice_is_warned_of():
    check = load_strategy("ca-fcs").check
    assert "max_selections = 40" in check(Selection(per_round=10), 100, 200)[0]
    assert check(Selection(per_round=10), 100, 100) == []
