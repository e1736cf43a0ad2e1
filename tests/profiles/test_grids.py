from datetime import UTC, datetime

import pytest

from lowtide.config.experiment_file import load_experiment
from lowtide_core.errors import Refused
from lowtide_profiles.grids import home_time_zone, open_signal, open_signals
from lowtide_profiles.typical import load_typical, typical_zones
from tests.support import run_tiny, sample

YEAR = (datetime(2024, 1, 1, tzinfo=UTC).timestamp(), datetime(2025, 1, 1, tzinfo=UTC).timestamp())


@pytest.fixture
def daily(tmp_path):
    def daily(name, header="time,value"):
        (tmp_path / name).write_text(header + "".join(f"\n2024-01-{day:02}T00:00Z,{day}00" for day in range(1, 9)))
        return str(tmp_path / name)

    return daily


@pytest.mark.parametrize(
    ("zone", "mean"), [("AU-NSW", 552.35), ("AU-QLD", 595.85), ("AU-TAS", 133.66), ("FR", 31.28), ("PL", 703.92)]
)
def test_a_typical_year_has_the_real_years_mean(zone, mean):
    assert load_typical(zone, "lifecycle").actual(*YEAR) == pytest.approx(mean, abs=0.05)


def test_a_typical_hour_is_the_mean_of_that_hour_in_its_month():
    real = open_signal(str(sample("carbon/traces/electricitymaps/AU-NSW_2024_hourly.csv")))
    hours = [datetime(2024, 2, day, 3, tzinfo=UTC).timestamp() for day in range(1, 30)]
    expected = sum(real.actual(hour, hour) for hour in hours) / 29
    assert open_signal("AU-NSW").actual(hours[0], hours[0]) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("zone", typical_zones())
def test_every_typical_grid_is_whole_and_knows_its_time_zone(zone):
    grid = load_typical(zone, "lifecycle")
    assert [len(month) for month in grid.table] == [24] * 12
    assert "/" in home_time_zone(grid)


def test_grids_are_put_on_one_basis():
    assert {signal.info.basis for signal in open_signals(["AU-NSW", "AU-VIC"]).values()} == {"direct"}
    assert {signal.info.basis for signal in open_signals(["AU-NSW", "AU-QLD"]).values()} == {"lifecycle"}


def test_grids_with_no_basis_in_common_are_refused(daily):
    with pytest.raises(Refused, match="no basis that all the grids have"):
        open_signals([daily("own.csv") + "#direct", "AU-QLD"])


@pytest.mark.parametrize(
    ("name", "header", "options"),
    [("own.csv", "time,value", "#marginal"), ("own.csv", "time,MOER (g/kWh)", ""), ("watttime.csv", "time,value", "")],
)
def test_marginal_and_average_grids_are_never_mixed(daily, name, header, options):
    marginal = daily(name, header) + options
    assert open_signals([marginal, 300])[marginal].info.marginal
    with pytest.raises(Refused, match=r"marginal rates and GB \(typical\) average"):
        open_signals([marginal, "GB"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("AU-NWS", "Did you mean 'AU-NSW'"),
        ("-5", "0 g/kWh or more"),
        ("nan", "0 g/kWh or more"),
        ("GB#marginal", "takes no option for marginal"),
        ("GB#forcast=yesterday", "Did you mean 'forecast'"),
        ("GB#direct#lifecycle", "contradicts"),
        ("x" * 5000, "There is no zone"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_source_is_refused_with_its_cure(source, message):
    with pytest.raises(Refused, match=message):
        open_signal(source)


def test_only_the_path_of_a_source_is_made_absolute(tmp_path):
    grids = ["zones.csv#DE#tz=Europe/Berlin", "GB#forecast=yesterday", "neso:13"]
    (tmp_path / "experiment.toml").write_text(f"[fleet]\ngrids = {grids}")
    assert load_experiment(tmp_path / "experiment.toml").fleet.grids == (str(tmp_path / grids[0]), *grids[1:])


def test_a_run_records_actual_values_and_says_which_forecast_it_ranked_on(daily, tmp_path):
    settings = {"fleet.profiles": ["pixel-5"], "rounds": 3}
    trace = run_tiny(tmp_path / "a", settings | {"fleet.grids": daily("own.csv") + "#forecast=yesterday"}, "dry-run")
    flat = run_tiny(tmp_path / "b", settings | {"fleet.grids": 300}, "dry-run")  # the mean of days 2 to 4
    assert trace.grams["training"] == pytest.approx(flat.grams["training"])
    assert any("its forecast is yesterday's values" in note for note in trace.notes)
