"""What summary.json claims."""

import pytest

from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.summary.saving import training_saved
from tests.support import run_tiny


def saved(rounds, guessing):
    """Each round is its one device, that device's estimate, the fleet's mean estimate, and what was emitted."""
    records = [RoundRecord(n, (name,), 1, 0.0, own, mean) for n, (name, own, mean, _) in enumerate(rounds)]
    return training_saved(records, [(n, name, grams, None) for n, (name, *_, grams) in enumerate(rounds)], guessing)


@pytest.mark.parametrize("settings", [{"mode": "fa"}, {"mode": "centralized"}, {"selection.per_round": 6}])
def test_no_saving_is_claimed_where_selection_does_not_choose_who_trains(tmp_path, settings):
    assert run_tiny(tmp_path, settings | {"selection.strategy": "ca-cs"}, "dry-run").training_saved is None


def test_identical_devices_are_not_told_apart_by_their_first_guesses_or_their_meters_noise():
    guesses = [("a", 9, 9, 3), ("b", 9, 7, 3), ("c", 9, 5, 3)]
    assert saved([*guesses, ("a", 3, 3, 3)], "abc") is None
    assert saved([*guesses, ("a", 2.8, 3, 3.1), ("b", 2.9, 3.1, 3.2)], "abc") is None
    assert saved([*guesses[:2], ("a", 3, 5, 3)], "abc") is None


def test_a_saving_that_the_meters_bear_out_is_claimed_from_when_every_device_has_a_reading():
    assert saved([("a", 9, 9, 1), ("b", 9, 5, 3), ("a", 1, 2, 1.1), ("a", 1, 2, 0.9)], "ab") == 0.5
