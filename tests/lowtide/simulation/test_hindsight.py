import pytest

from lowtide.simulation.fleet import build_fleet
from lowtide.simulation.hindsight import hindsight_grams
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.runtime.policy import DRY_RUN
from tests.support import run_tiny, tiny

W1 = {"rounds": 100, "fleet.devices": 100, "selection.per_round": 10, "data.dataset": "fashion-mnist"}
W1 |= {"training.epochs": 5, "data.samples_per_device": 600}


def hindsight(settings, folder):
    resolved = prepare(tiny(settings), DRY_RUN)
    return hindsight_grams(resolved, build_fleet(resolved, folder))


def test_on_a_flat_grid_it_is_the_cheapest_phones_up_to_their_cap(tmp_path):
    """34 Pixel 5 train 20 times, 33 Pixel 7a once, and the Pixel 8a take the other 287 turns."""
    kwh = (680 * 0.311 * 3.87 + 33 * 0.773 * 3.85 + 287 * 0.739 * 3.87) * 1e-6
    assert hindsight(W1 | {"fleet.grids": [500]}, tmp_path) == pytest.approx(500 * kwh)


@pytest.mark.parametrize("cleanest_hour", [False, True])
def test_planned_is_recorded_the_optimum_and_the_greedy_rule_more(tmp_path, cleanest_hour):
    settings = {"rounds": 40, "fleet.devices": 12, "fleet.window_hours": 4, "selection.cleanest_hour": cleanest_hour}
    least = hindsight(settings, tmp_path)
    planned, greedy = (
        run_tiny(tmp_path / name, settings | {"selection.strategy": name}, "dry-run").grams["training"]
        for name in ("planned", "ca-fcs")
    )
    assert planned == pytest.approx(least, rel=1e-4)
    assert greedy > 1.001 * least


@pytest.mark.parametrize(
    "settings",
    [
        {"selection.strategy": "random", "selection.per_round": 4},  # somebody must train twice running
        {"selection.strategy": "random", "selection.max_selections": 1},
        {"selection.strategy": "random", "rounds": 5000, "selection.max_selections": 5000},
        {"mode": "fa"},
    ],
)
def test_there_is_none_without_a_fair_schedule_or_past_the_size_limit(tmp_path, settings):
    assert hindsight(settings, tmp_path) is None
