"""The worked numbers of Savazzi et al. (arXiv 2206.10380), and a ledger that was added up apart from the code."""

from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from lowtide.advise.advice import advise
from lowtide.advise.closed_form import Scenario, footprint
from lowtide.advise.regions import downlink_region, intensity_region, model_size_region, regions
from lowtide_core.accounting.link import Link
from lowtide_core.errors import Refused

LINK = Link("own", 10, 50, 100)
NO_SIDELINK = Link("own", 10, 50)
MNIST = Scenario(30, 20, 29, 180e3 / 8, 180e3 / 8, 6.2e6 / 8, 1.4, 10, 0.01, 900, 900, pue=1.5, beta=0.05)


def sized(ratio, **changes):
    return replace(MNIST, model_bytes=ratio * 1e6, update_bytes=ratio * 1e6, data_bytes=1e6, **changes)


@pytest.mark.parametrize(
    ("mode", "link", "computing_joules", "communication_joules", "grams"),
    [
        ("centralized", LINK, 435, 18600, 4.75875),
        ("fa", LINK, 1239.75, 15138, 4.0944375),
        ("fa-d", LINK, 836.65, 13572, 3.6021625),
        ("cfa", LINK, 814.9, 1044, 0.464725),
        ("cfa", NO_SIDELINK, 814.9, 13572, 3.596725),
    ],
)
def test_the_ledger_of_each_mode(mode, link, computing_joules, communication_joules, grams):
    found = footprint(MNIST, mode, link)
    expected = (computing_joules, communication_joules, grams)
    assert (found.computing_joules, found.communication_joules, found.grams) == pytest.approx(expected, rel=1e-12)


def test_the_sender_pays():
    clean_server = replace(MNIST, server_grams_per_kwh=0)
    assert footprint(clean_server, "fa-d", LINK).communication_grams == pytest.approx(29 * 20 * 18 / 4000)
    assert footprint(clean_server, "centralized", LINK).computing_grams == 0


@pytest.mark.parametrize(
    ("ratio", "devices", "active", "rounds"),
    [(0.03, 30, 20, 50), (0.03, 60, 40, 50), (0.03, 100, 50, 66.7), (0.08, 100, 50, 25), (0.08, 30, 20, 18.75)],
)
def test_the_papers_most_rounds(ratio, devices, active, rounds):
    region = model_size_region(sized(ratio, devices=devices, active=active), "fa")
    assert region.max_rounds == pytest.approx(rounds, abs=0.05)


@pytest.mark.parametrize(
    ("scenario", "fa", "fa_d"),
    [
        (MNIST, 2.879, 1.919),
        (replace(MNIST, pue=1.67), 3.205, 2.137),
        (sized(0.035, devices=9, active=4, rounds=40, pue=1.67), 6.189, 2.751),
    ],
)
def test_the_papers_least_downlink_efficiencies(scenario, fa, fa_d):
    limits = [downlink_region(scenario, LINK, mode).limit for mode in ("fa", "fa-d")]
    assert limits == pytest.approx([fa, fa_d], abs=0.0005)


def test_no_downlink_is_good_enough_once_the_updates_outweigh_the_data():
    region = downlink_region(replace(MNIST, rounds=52), LINK, "fa-d")
    assert (region.limit, region.holds) == (None, False)


def test_cifar_fails_on_computing():
    region = intensity_region(MNIST, "fa")
    assert (region.value, region.holds) == (pytest.approx(4.42, abs=0.005), False)


def test_radar_allows_257_over_n_active_devices():
    region = model_size_region(sized(0.035, devices=9, active=4, rounds=40), "fa-d")
    assert region.max_active * 40 == pytest.approx(257.1, abs=0.05)


def test_radar_passes_on_computing_with_up_to_four_active_devices():
    four, five = (
        intensity_region(replace(MNIST, devices=9, active=active, device_joules=3.6, pue=1.67), "fa-d")
        for active in (4, 5)
    )
    assert (four.value, four.holds, five.holds) == (pytest.approx(1.516, abs=0.0005), True, False)
    assert int(four.max_active) == 4


@given(st.integers(1, 200), st.integers(1, 30), st.integers(1, 5), st.sampled_from([LINK, NO_SIDELINK]), st.booleans())
def test_each_break_even_value_makes_the_two_ledgers_equal(rounds, active, neighbours, link, compressed):
    scenario = replace(MNIST, rounds=rounds, active=active, neighbours=neighbours, sleep_joules=0)
    scenario = replace(scenario, update_bytes=scenario.model_bytes / (8 if compressed else 1))
    for region in regions(scenario, link):
        if region.name == "R_bW":  # it leaves costs out on purpose
            continue

        def costs(at, region=region):
            return [getattr(footprint(at, mode, link), f"{region.cost}_grams") for mode in (region.mode, region.rival)]

        ours, theirs = costs(scenario)
        assert region.holds == (ours < theirs * (1 - 1e-9))
        if region.max_rounds is not None:
            ours, theirs = costs(replace(scenario, rounds=region.max_rounds))
            assert ours == pytest.approx(theirs)
        if 0 < (region.max_active or 0) <= 30 and (region.name, region.mode) != ("R_CI", "fa"):
            ours, theirs = costs(replace(scenario, active=region.max_active))
            assert ours == pytest.approx(theirs)


def test_the_advice_names_the_least_and_how_long_it_stays_so():
    advice = advise(MNIST, LINK)
    assert advice.sentence == (
        "On own, choose cfa: it emits 0.465 g, 87% less than fa-d. "
        "That holds as long as it reaches your target within 224 rounds."
    )
    assert advise(MNIST, LINK, {"cfa": 224}).best == "cfa"
    assert advise(MNIST, LINK, {"cfa": 225}).best == "fa-d"
    # The data's 18,600 J, over what a round of fa-d takes more than a round on the server.
    assert advice.break_even_rounds["fa-d"] == pytest.approx(18600 / ((836.65 + 13572 - 435) / 29))
    assert len(advice.options) == 5 * 4


def test_advice_to_centralize_says_what_to_do_if_the_data_must_stay():
    advice = advise(replace(MNIST, rounds=500), LINK)
    assert advice.best == "centralized"
    assert "If the data must stay on the devices, choose cfa" in advice.sentence


def test_on_a_grid_without_carbon_energy_decides():
    assert advise(replace(MNIST, device_grams_per_kwh=0, server_grams_per_kwh=0), LINK).best == "cfa"


@pytest.mark.parametrize(
    "changes", [{"active": 31}, {"rounds": 0}, {"pue": 0.9}, {"sleep_joules": -1}, {"device_joules": float("nan")}]
)
def test_impossible_figures_are_refused(changes):
    with pytest.raises(Refused):
        replace(MNIST, **changes)
