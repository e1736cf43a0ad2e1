import csv
import importlib.resources
import json
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import lowtide_profiles.typical
from lowtide_core.errors import Refused
from lowtide_profiles.grids import home_time_zone, open_signal, open_signals
from lowtide_profiles.typical import zone_names
from lowtide_profiles.typical.search import find_zones
from lowtide_profiles.typical.time_zones import zone_of_time_zone
from scripts import make_typical_grids
from tests.support import run_tiny, sample

NOON = datetime(2024, 7, 1, 12, tzinfo=UTC).timestamp()
ZONE_TAB = importlib.resources.files("tzdata").joinpath("zoneinfo/zone.tab").read_text(encoding="utf-8")
COUNTRY_OF = {row[2]: row[0] for line in ZONE_TAB.splitlines() if line[0] != "#" for row in [line.split("\t")]}


def test_every_time_zone_leads_to_a_grid_of_its_own_country():
    found = {name: open_signal(zone_of_time_zone(name)).info.zone.partition("-")[0] for name in COUNTRY_OF}
    assert found == COUNTRY_OF


def test_every_zone_has_a_plausible_value_and_a_time_zone_in_its_country():
    abroad = {}
    for zone in zone_names().keys() - {"world"}:
        grid = open_signal(zone)
        assert 0 < grid.actual(NOON, NOON + 86_400) <= 1000, zone
        if COUNTRY_OF[home_time_zone(grid)] != zone[:2]:
            abroad[zone] = home_time_zone(grid)
    assert abroad == {"XK": "Europe/Belgrade"}  # Kosovo has none of its own


@pytest.mark.parametrize(
    ("zone", "hours"),
    {
        "US-CA": -7, "US-NE": -5, "US-NE-ISNE": -4, "US-AZ": -7, "US-NW-PSCO": -6, "US-MIDA-PJM": -4, "US-HI": -10,
        "CA": -4, "CA-BC": -7, "BR": -3, "RU": 3, "RU-AS": 10, "AU": 10, "IN-WE": 5.5, "CN": 8, "ES-CN-TE": 1,
    }.items(),
)  # fmt: skip
def test_a_zone_keeps_the_summer_time_of_most_of_its_people(zone, hours):
    local = datetime.fromtimestamp(NOON, ZoneInfo(home_time_zone(open_signal(zone))))
    assert local.utcoffset().total_seconds() == hours * 3600


@pytest.mark.parametrize(
    ("time_zone", "zone"),
    {
        "Europe/Oslo": "NO", "Asia/Calcutta": "IN", "US/Pacific": "US", "Japan": "JP", "America/Toronto": "CA",
        "Australia/Perth": "AU-WA", "America/Vancouver": "CA-BC", "UTC": None, "Etc/GMT+5": None, "CET": None,
        "EST5EDT": None, "Mars/Olympus": None, "(": None,
    }.items(),
)  # fmt: skip
def test_a_time_zone_suggests_a_region_only_where_it_is_that_regions_own(time_zone, zone):
    assert zone_of_time_zone(time_zone) == zone


def test_yearly_means_are_the_published_ones():
    published = json.loads(sample("world/grids/electricitymaps_yearly_2024.json").read_bytes())
    grids = {zone: open_signal(zone, "lifecycle") for zone in published}
    means = {zone: grid.actual(NOON, NOON) for zone, grid in grids.items() if grid.info.origin == "yearly"}
    assert len(means) > 300
    assert means == {zone: published[zone]["carbonIntensity"]["value"] for zone in means}
    assert open_signal("US-AL").actual(NOON, NOON) == 324  # eGRID's 713.976 lb/MWh
    assert open_signal("UA").actual(NOON, NOON) == 250  # which only Ember has


def test_each_hourly_file_gives_typical_hours_on_both_bases():
    for path in sample("world/grids/hourly").iterdir():
        with path.open(encoding="utf-8") as file:
            noons = [row for row in csv.reader(file) if row[0][:7] == "2024-07" and row[0][11:13] == "12"]
        for basis, column in (("direct", 4), ("lifecycle", 5)):
            expected = sum(float(row[column]) for row in noons) / 31
            assert open_signal(noons[0][3], basis).actual(NOON, NOON) == pytest.approx(expected, abs=0.051)


def test_the_script_makes_the_tables_that_ship(tmp_path):
    folders = ("carbon/traces/electricitymaps", "carbon/traces/derived", "world/grids/hourly")
    hourly = [path for folder in folders for path in sorted(sample(folder).glob("*2024*"))]
    make_typical_grids.main(tmp_path, sample("world/grids"), hourly)
    shipped = [path for path in Path(lowtide_profiles.typical.__file__).parent.glob("*.*") if path.suffix != ".py"]
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {p.name: p.read_bytes() for p in shipped}


def test_only_a_guess_has_a_range():
    for zone, label in (("world", "world (yearly mean)"), ("TV", "TV (world's yearly mean)")):
        grid = open_signal(zone)
        assert (grid.info.label, grid.actual(NOON, NOON)) == (label, 458)
        assert grid.info.range[0] < 50 and grid.info.range[1] > 700
    assert [open_signal(source).info.range for source in ("NO", "GB", 400)] == [None] * 3


def test_a_run_on_a_yearly_mean_says_so_and_costs_what_that_constant_does(tmp_path):
    norway, flat = (run_tiny(tmp_path / str(grid), {"fleet.grids": [grid]}, "dry-run") for grid in ("NO", 33))
    assert norway.grams["training"] == pytest.approx(flat.grams["training"])
    assert any("NO (yearly mean)" in note and "no day shape" in note for note in norway.notes)


def test_a_yearly_mean_is_never_mixed_with_another_basis():
    assert {signal.info.basis for signal in open_signals(["GB", "NO", "US"]).values()} == {"lifecycle"}
    assert {signal.info.basis for signal in open_signals(["GB", "US-TX", "US"]).values()} == {"direct"}
    with pytest.raises(Refused, match="no basis that all the grids have"):
        open_signals(["US-TX", "NO"])
    with pytest.raises(Refused, match=r'only direct ones.*fleet.basis = "direct"'):
        open_signal("US-TX", "lifecycle")


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "fr": "FR", "Frnace": "FR", "UK": "GB", "USA": "US", "NSW": "AU-NSW", "Quebec": "CA-QC", "US-CAISO":
        "US-CAL-CISO", "Europe/Oslo": "NO", "south korea": "KR", "electricitymap:DE": "electricitymaps",
    }.items(),
)  # fmt: skip
def test_a_misspelt_zone_gets_its_id_first(typed, meant):
    with pytest.raises(Refused, match=f"Did you mean '{meant}'"):
        open_signal(typed)


def test_a_word_that_is_like_no_zone_is_not_answered_with_all_of_them():
    with pytest.raises(Refused, match=r"'missing.csv'. `lowtide grid list NAME` finds a country or a region.$"):
        open_signal("missing.csv")


@pytest.mark.parametrize("text", ["dk", "denm"])
def test_a_country_is_found_with_its_regions(text):
    assert find_zones(text) == ["DK", "DK-BHM", "DK-DK1", "DK-DK2"]
