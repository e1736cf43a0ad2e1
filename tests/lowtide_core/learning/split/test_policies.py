"""The figures are those of Frohlich et al. (arXiv 2608.14242), or follow from them. Unlisted cuts are left out."""

import pytest
from hypothesis import given, strategies as st

from lowtide_core.learning.split.costs import CutCost, ServerCost
from lowtide_core.learning.split.policies import Choice, break_even, least_carbon, reduced_by, within_budget

KWH = 3.6e6
SERVER = 172

WHOLE = CutCost(8, 1.4136 * KWH, ServerCost(idle_joules=0.3964 * KWH))
EARLY = CutCost(2, 0.3436 * KWH, ServerCost(0.9376 * KWH))
LATE = CutCost(7, 1.4136 * KWH, ServerCost(0.3818 * KWH))


def grams(cost, device, bill_idle=True):
    return cost.grams(device, SERVER, bill_idle=bill_idle)


@pytest.mark.parametrize(
    ("cost", "device", "published"),
    [
        (WHOLE, 2, 71.0),
        (WHOLE, 134, 257.6),
        (WHOLE, 341, 550.2),
        (EARLY, 134, 207.3),
        (EARLY, 341, 278.4),
        (LATE, 2, 68.5),
    ],
)
def test_resnet152_emits_what_was_published(cost, device, published):
    assert grams(cost, device) == pytest.approx(published, abs=0.1)


def test_the_early_cut_saves_the_published_grams_and_shares():
    assert grams(WHOLE, 341) - grams(EARLY, 341) == pytest.approx(271.8, abs=0.1)
    assert 1 - EARLY.device_joules / WHOLE.device_joules == pytest.approx(0.757, abs=0.001)
    assert 1 - sum(EARLY.parts) / sum(WHOLE.parts) == pytest.approx(0.292, abs=0.001)
    assert 1 - grams(EARLY, 341) / grams(WHOLE, 341) == pytest.approx(0.494, abs=0.001)


@pytest.mark.parametrize(("device", "cut"), [(2, 7), (134, 2), (341, 2)])
def test_least_carbon_takes_the_papers_cuts(device, cut):
    assert least_carbon([EARLY, LATE, WHOLE], device, SERVER, bill_idle=True) == Choice(cut)


def test_not_counting_the_idle_server_reverses_yorkshire():
    assert grams(WHOLE, 134, bill_idle=False) == pytest.approx(189.4, abs=0.1)
    assert grams(WHOLE, 134) - grams(WHOLE, 134, bill_idle=False) == pytest.approx(68.2, abs=0.1)
    assert least_carbon([EARLY, LATE, WHOLE], 134, SERVER, bill_idle=False) == Choice(8)
    assert break_even(EARLY, WHOLE, SERVER, bill_idle=True) == pytest.approx(87.0, abs=0.1)
    assert break_even(EARLY, WHOLE, SERVER, bill_idle=False) == pytest.approx(150.7, abs=0.1)


def test_a_split_that_costs_both_sides_more_never_breaks_even():
    assert break_even(CutCost(1, 5, ServerCost(9)), CutCost(2, 4, ServerCost(1)), SERVER, bill_idle=False) is None


def test_the_network_can_outweigh_what_a_split_saves():
    early = CutCost(2, EARLY.joules, EARLY.server, upload_joules=0.8 * KWH)  # 272.8 g, against 271.8 saved
    assert least_carbon([early, WHOLE], 341, SERVER, bill_idle=True) == Choice(8)


def test_demand_response_takes_the_most_work_that_complies():
    third = CutCost(3, 0.467 * KWH, ServerCost())
    assert reduced_by([EARLY, third, WHOLE], 0.6) == Choice(3)
    assert reduced_by([EARLY, WHOLE], 0.6) == Choice(2)
    assert reduced_by([EARLY, third, WHOLE], 0.7) == Choice(2)
    assert reduced_by([EARLY, third, WHOLE], 0.8) == Choice(2, complies=False)
    assert reduced_by([EARLY, third, WHOLE], 0) == Choice(8)


def test_resnet101_stays_within_its_renewable_budget():
    costs = [CutCost(cut, kwh * KWH, ServerCost()) for cut, kwh in ((2, 0.307), (3, 0.43), (8, 0.96))]
    assert within_budget(costs, 0.45 * KWH) == Choice(3)
    assert within_budget(costs, 0.3 * KWH) == Choice(2, complies=False)
    assert within_budget(costs, 1.0 * KWH) == Choice(8)


def test_ties_go_to_the_later_cut():
    costs = [CutCost(1, 1, ServerCost()), CutCost(2, 1, ServerCost()), CutCost(3, 2, ServerCost())]
    assert (
        least_carbon(costs, 1, 1, bill_idle=False).cut
        == within_budget(costs, 1).cut
        == within_budget(costs, 0).cut
        == 2
    )


@given(st.lists(st.floats(0, 100), min_size=1, max_size=8), st.floats(0, 100))
def test_a_budget_is_broken_only_when_no_cut_keeps_it(joules, budget):
    choice = within_budget([CutCost(cut, j, ServerCost()) for cut, j in enumerate(joules)], budget)
    assert choice.complies == (joules[choice.cut] <= budget) == (min(joules) <= budget)
