import math
from types import SimpleNamespace

import pytest

from lowtide_coordinator.config.selection import Selection
from lowtide_coordinator.selection.base import FleetView
from lowtide_coordinator.selection.one_turn import OneTurn

INF = math.inf


def schedule(grams, together):
    devices, left, rounds = [SimpleNamespace(estimate=row.__getitem__) for row in grams], set(range(len(grams))), []
    for round in range(len(grams[0])):
        available, now = [i for i in sorted(left) if grams[i][round] < INF], [row[round] for row in grams]
        fleet = FleetView(round, 20, 0, Selection(per_round=together), available, now, [], frozenset(), devices)
        rounds.append(OneTurn(3).select(fleet) if available else [])
        left -= set(rounds[-1])
    return rounds


@pytest.mark.parametrize(
    ("grams", "together", "expected"),
    [
        ([[1, 2, 3], [3, 1, 2], [3, 2, 1]], 1, [[0], [1], [2]]),
        ([[100, 99.5, 99.9]], 1, [[0], [], []]),
        ([[1, 2, 3], [1, 2, 3], [3, 2, 1]], 2, [[0, 1, 2], [], []]),
        ([[1, 2, 3], [3, 1, 3], [3, 1, 2]], 2, [[], [0, 1, 2], []]),
        ([[1, INF, INF], [3, 1, 3], [3, 1, 2]], 2, [[0, 1, 2], [], []]),
        ([[2, 2, 2, 1], [INF, INF, INF, 9]], 1, [[0], [], [], [1]]),
    ],
)
def test_each_device_goes_in_its_cleanest_round_that_has_company(grams, together, expected):
    assert schedule(grams, together) == expected
