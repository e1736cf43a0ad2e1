import pytest

from lowtide.config.defaults import resolve
from lowtide.config.experiment_file import load_experiment, read_settings
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.errors import Refused
from lowtide_core.runtime.policy import DRY_RUN


@pytest.mark.parametrize(
    ("enrolled", "given", "devices", "strategy", "per_round"),
    [
        (12, {}, 12, "ca-fcs", 4),
        (6, {}, 6, "ca-fcs", 3),
        (3, {}, 3, "ca-fcs", 1),
        (3, {"rounds": 500}, 3, "ca-fcs", 1),
        (3, {"rounds": 1}, 3, "ca-fcs", 1),
        (1, {}, 1, "round-robin", 1),
        (3, {"selection.per_round": 2}, 3, "round-robin", 2),
        (3, {"selection.per_round": 3, "rounds": 100}, 3, "round-robin", 3),
        (3, {"selection.strategy": "random"}, 3, "random", 1),
        (3, {"fleet.devices": 10}, 10, "ca-fcs", 4),
    ],
)
def test_defaults_suit_the_enrolled_devices(enrolled, given, devices, strategy, per_round):
    experiment = resolve(read_settings(None, given), enrolled)
    selection = experiment.selection
    assert (experiment.fleet.devices, selection.strategy, selection.per_round) == (devices, strategy, per_round)


@pytest.mark.parametrize("devices", [1, 3, 12, 200])
@pytest.mark.parametrize("settings", [{}, {"rounds": 100}, {"recipe": "frugal"}])
def test_a_replay_and_a_testbed_of_one_size_have_the_same_defaults(devices, settings):
    replayed = load_experiment(None, settings | {"fleet.devices": devices})
    assert resolve(read_settings(None, settings), devices) == replayed


def test_a_relaxed_cap_follows_the_rounds_that_a_recipe_leaves():
    experiment = resolve({"rounds": 100, "recipe": "frugal"}, 3)
    assert experiment.selection.max_selections == experiment.rounds == 90


def test_a_relaxed_default_is_noted():
    (note,) = resolve({"rounds": 100}, 3).notes
    assert "selection.max_selections = 100" in note and not resolve({}, 12).notes


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"selection.per_round": 2, "selection.strategy": "ca-fcs"}, "needs at least 4 devices"),
        ({"selection.per_round": 5}, "the fleet has 3 devices"),
        ({"selection.per_rund": 1}, "selection.per_round"),
        ({"selection": 3}, "a table of keys"),
        ({"fleet": 3}, "a table of keys"),
    ],
)
def test_a_key_that_is_set_is_never_overruled(given, cause):
    with pytest.raises(Refused, match=cause):
        prepare(resolve(read_settings(None, given), 3), DRY_RUN)
