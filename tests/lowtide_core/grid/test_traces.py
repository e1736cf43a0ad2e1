import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, strategies as st

from lowtide_core.errors import Refused
from lowtide_core.grid.readers.power import read_series
from lowtide_core.grid.signal import Uncovered
from lowtide_profiles.grids import home_time_zone, open_signal

START = datetime(2024, 1, 13, 22, tzinfo=UTC)
T0, HOUR = START.timestamp(), 3600
VALUES = [310.5, 320.25, 0.0, 1040.75]
CLEAN = [(T0 + n * HOUR, T0 + (n + 1) * HOUR, value) for n, value in enumerate(VALUES)]
TIMES = [START + timedelta(hours=n) for n in range(4)]
OLDER = "Datetime (UTC),Zone Id,Carbon Intensity gCO₂eq/kWh (direct),Carbon Intensity gCO₂eq/kWh (LCA),Low Carbon %"
NEWER = "Datetime (UTC),Zone id,Carbon intensity gCO₂eq/kWh (direct),Carbon intensity gCO₂eq/kWh (Life cycle),CFE%"


def rows(pattern="{t:%Y-%m-%dT%H:%MZ},{v}"):
    return [pattern.format(t=t, v=v, end=t + timedelta(hours=1)) for t, v in zip(TIMES, VALUES, strict=True)]


@pytest.fixture
def trace(tmp_path):
    def trace(lines, options="", name="trace.csv"):
        (tmp_path / name).write_bytes((lines if isinstance(lines, str) else "\n".join(lines)).encode())
        return open_signal(f"{tmp_path / name}{options}")

    return trace


SAVED = {
    "plain": ["time,value", *rows()],
    "no header": rows(),
    "byte-order mark and CRLF": "\ufeff" + "\r\n".join(["time,value", *rows()]),
    "old Mac line ends": "\r".join(["time,value", *rows()]),
    "title and totals": ["My grid", "Exported,2025-03-01 10:00", "", "time,value", *rows(), ",", "Total,1671.5"],
    "title without header": ["My grid", *rows()],
    "units row": ["time,renewables,grid", ",%,gCO2/kWh", *rows("{t:%Y-%m-%dT%H:%MZ},40,{v}")],
    "unsorted and repeated": ["time,value", *reversed(rows()), rows()[1]],
    "two exports joined": ["time,value", *rows()[:2], "time,value", *rows()[2:]],
    "row numbers": [",UTC time,coal,carbon_intensity", *rows("7,{t:%m/%d/%Y %H:%M:%S},9,{v}")],
    "from and to": ["to,from,value", *rows("{end:%Y-%m-%dT%H:%MZ},{t:%Y-%m-%dT%H:%MZ},{v}")],
    "Unix seconds": ["timestamp,value", *(f"{start:.0f},{v}" for start, _, v in CLEAN)],
    "Unix milliseconds": ["timestamp,value", *(f"{start * 1000:.0f},{v}" for start, _, v in CLEAN)],
    "offsets": [f"{t.astimezone(ZoneInfo('Australia/Adelaide'))},{v}" for t, v in zip(TIMES, VALUES, strict=True)],
    "zone in the header": ["Time (UTC+1),value", *rows("{end:%Y-%m-%d %H:%M},{v}")],
    "local beside UTC": ["Local time,UTC time,value", *rows("{end:%Y-%m-%d %H:%M},{t:%Y-%m-%d %H:%M},{v}")],
    "kg/MWh": ["time,kgCO2e/MWh", *rows()],
}
ZONELESS = {
    "semicolons, decimal commas": ["Zeit;Wert", *(r.replace(".", ",") for r in rows("{t:%Y-%m-%d %H:%M};{v}"))],
    "quoted decimal commas": ["time,value", *(r.replace(".", ",") for r in rows('{t:%Y-%m-%d %H:%M},"{v}"'))],
    "thousands marks": ["time\tvalue", *rows("{t:%Y-%m-%d %H:%M}\t{v:,}")],
    "day first": ["time,value", *rows("{t:%d/%m/%y %H:%M},{v}")],
    "dots": ["time,value", *rows("{t:%d.%m.%Y %H:%M},{v}")],
    "month names": ["time,value", *rows('"{t:%b %d, %Y %I:%M %p}",{v}')],
    "date and time apart": ["date,time,value", *rows("{t:%d-%b-%Y},{t:%H:%M},{v}")],
    "date and hour apart": ["date,hour,value", *rows("{t:%Y/%m/%d},{t.hour},{v}")],
    "ends of periods": ["Interval end,value", *rows("{end:%Y-%m-%d %H:%M},{v}")],
    "spreadsheet days": ["date,value", *(f"{start / 86400 + 25569:.5f},{v}" for start, _, v in CLEAN)],
}


@pytest.mark.parametrize("lines", SAVED.values(), ids=SAVED)
def test_a_trace_as_people_save_it_gives_the_clean_values(trace, lines):
    assert trace(lines).actuals.periods() == CLEAN


@pytest.mark.parametrize("lines", ZONELESS.values(), ids=ZONELESS)
def test_times_without_a_zone_are_refused_until_it_is_given(trace, lines):
    with pytest.raises(Refused, match=r"which time zone.*#tz="):
        trace(lines)
    assert trace(lines, "#tz=UTC").actuals.periods() == CLEAN


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "is empty"),
        (["time,value"], "no rows with a time and a number"),
        (["time,value", rows()[0]], "only one time"),
        (["time,value", "01/02/2024 00:00,5", "01/02/2024 01:00,6"], "line 2.*01 February or 02 January.*#day-first"),
        (["time,value", "01/01/2024,5", "01/02/2024,6", "01/03/2024,6"], "line 3.*#month-first"),
        (["UTC;value", "2024-01-01;1,234", "2024-01-02;987"], "line 2.*#decimal-comma"),
        (["UTC;value", "2024-01-01;1.234", "2024-01-02;987"], "line 2.*#decimal-comma"),
        (["UTC;value", "2024-01-01;12,5", "2024-01-02;12.5"], "line 3.*decimal mark"),
        (["time,value", "2024-01-01,299,58", "2024-01-02,301,5"], "line 2.*more cells"),
        (["time,value", *rows(), "2024-01-13T22:00Z,311"], "line 6.*second value.*line 2"),
        (["time,value", *rows(), "2024-02-30T00:00Z,311"], "line 6.*not a date"),
        (["time,value", *rows(), f"2024-02-01 09:{'9' * 40},311"], "line 6.*not a date"),
        (["UTC" + ",x" * 5000, *["2024-01-01,5"] * 5000], "far fewer cells"),
        (["time,value", "2024-01-1x 00:00,311", *rows()], "line 2.*not a date"),
        (["time,value", *rows(), "2024-02-01T00:00Z,about 5"], "line 6.*not a number"),
        (["time,value", *rows(), "2024-02-01T00:00Z,-9999"], "line 6.*out of range"),
        (["UTC,value", "2024-01-01,0.31", "2024-01-02,0.42"], "look like kg/kWh"),
        (["point_time,value", *rows()], "WattTime's own is lb/MWh"),
        (["time,Renewable percentage", *rows()], "no column of carbon intensity"),
        (["Time (AEST),value", *rows("{t:%Y-%m-%d %H:%M},{v}")], "which time zone.*#tz="),
        (["time,DE,FR", *rows("{t:%Y-%m-%dT%H:%MZ},{v},5")], "several columns.*DE, FR.*trace.csv#DE"),
        (["time,zone,value", "2024-01-01,DE,5", "2024-01-01,FR,6"], "several zones: DE, FR"),
        ([OLDER, *rows("{t:%Y-%m-%d %H:%M:%S},DE,,{v},50")], "no values in its column.*direct"),
        ('{"data": [{"from": "2024-01-01T00:00Z", "to": ', "not a whole reply"),
    ],
)
def test_an_ambiguous_or_spoilt_trace_is_refused_with_its_cause(trace, lines, message):
    with pytest.raises(Refused, match=message):
        trace(lines)


def test_a_trace_in_utf_16_is_read_and_one_too_large_is_refused(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("\n".join(rows()), encoding="utf-16")
    assert open_signal(str(path)).actuals.periods() == CLEAN
    with path.open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(Refused, match="over the limit"):
        open_signal(str(path))


@pytest.mark.parametrize(
    ("lines", "options", "time", "expected"),
    [
        (["01/02/2024 00:00,5", "01/02/2024 01:00,6"], "#day-first#tz=UTC", "2024-02-01T01:00Z", 6),
        (["01/02/2024 00:00,5", "01/02/2024 01:00,6"], "#month-first#tz=Asia/Tokyo", "2024-01-01T16:00Z", 6),
        (["01/02/2024 23:00,5", "02/02/2024 00:00,6"], "#tz=UTC", "2024-02-02T00:00Z", 6),
        (["2024-01-01 23:00,5", "2024-01-01 24:00,6"], "#tz=UTC#times=start", "2024-01-02T00:00Z", 6),
        (["2024-01-01;1,234", "2024-01-02;987"], "#decimal-point#tz=UTC", "2024-01-01T05:00Z", 1234),
        (["2024-01-01,0.25", "2024-01-02,0.5"], "#unit=kg/kWh#tz=UTC", "2024-01-02T00:00Z", 500),
        (["point_time,value", "2024-01-01,1000", "2024-01-02,9"], "#unit=lb/MWh", "2024-01-01T00:00Z", 453.59237),
        (["UTC,DE,FR", "2024-01-01,5,6", "2024-01-02,7,8"], "#fr", "2024-01-02T00:00Z", 8),
        (["UTC,zone,ci", "2024-01-01,DE,5", "2024-01-01,FR,6", "2024-01-02,FR,7"], "#FR", "2024-01-01T09:00Z", 6),
    ],
)
def test_options_settle_what_the_file_leaves_open(trace, lines, options, time, expected):
    instant = datetime.fromisoformat(time).timestamp()
    assert trace(lines, options).actual(instant, instant) == pytest.approx(expected)


@pytest.mark.parametrize("header", [OLDER, NEWER])
def test_both_electricity_maps_headers_give_either_basis(trace, header):
    lines = [header, *rows("{t:%Y-%m-%d %H:%M:%S},AU-SA,{v},77,50")]
    direct, lifecycle = trace(lines), trace(lines, "#lifecycle")
    assert (direct.info.basis, direct.actual(T0, T0), home_time_zone(direct)) == ("direct", 310.5, "Australia/Adelaide")
    assert (lifecycle.info.basis, lifecycle.actual(T0, T0)) == ("lifecycle", 77)


def local_rows(first_day, step_min):
    """Two days in Berlin, as the UTC periods and as local rows."""
    starts = [first_day.timestamp() + n * step_min * 60 for n in range(48 * 60 // step_min)]
    periods = [(start, start + step_min * 60, 100.0 + n) for n, start in enumerate(starts)]
    return periods, [f"{datetime.fromtimestamp(s, ZoneInfo('Europe/Berlin')):%F %R},{v}" for s, _, v in periods]


@pytest.mark.parametrize("day", [datetime(2024, 3, 30, tzinfo=UTC), datetime(2024, 10, 26, tzinfo=UTC)])
@pytest.mark.parametrize("step_min", [30, 60])
@pytest.mark.parametrize("order", [1, -1])
def test_local_times_cross_daylight_saving_given_their_zone_and_are_refused_without(trace, day, step_min, order):
    periods, lines = local_rows(day, step_min)
    assert trace(lines[::order], "#tz=Europe/Berlin").actuals.periods() == periods
    with pytest.raises(Refused, match="#tz="):
        trace(lines[::order])


def test_an_hour_that_came_twice_cannot_be_told_apart_in_unsorted_rows(trace):
    _, lines = local_rows(datetime(2024, 10, 26, tzinfo=UTC), 60)
    with pytest.raises(Refused, match="came twice"):
        trace(lines[5:] + lines[:5], "#tz=Europe/Berlin")


@pytest.mark.parametrize("third", [[], ["2024-01-14T00:00Z,"], ["2024-01-14T00:00Z,n/a"]])
def test_no_value_is_held_over_a_gap_or_past_the_end(trace, third):
    signal = trace([*rows()[:2], *third, rows()[3]])
    assert signal.actual(T0 + HOUR / 2, T0 + 2 * HOUR) == pytest.approx((310.5 + 2 * 320.25) / 3)
    for start, missing in ((T0 + HOUR, "2024-01-14T00:00Z"), (T0 + 3 * HOUR, "2024-01-14T02:00Z")):
        with pytest.raises(Uncovered, match=f"no value for {missing}"):
            signal.actual(start, start + 2 * HOUR)


def test_a_trace_may_turn_from_hours_to_quarters(trace):
    starts = [T0 + n * HOUR for n in range(8)] + [T0 + 8 * HOUR + n * 900 for n in range(32)]
    signal = trace([f"{datetime.fromtimestamp(s, UTC)},{100 if n < 8 else 200}" for n, s in enumerate(starts)])
    assert signal.actual(T0, T0 + 16 * HOUR) == pytest.approx(150)


def test_the_forecast_is_the_files_own_or_else_yesterdays_or_the_actual_values(trace):
    lines = ["UTC,forecast,actual", "2024-01-01,10,11", "2024-01-02,20,22"]
    second_day = datetime(2024, 1, 2, 9, tzinfo=UTC).timestamp()
    for options, expected, said in (
        ("", 20, "the one recorded in it"),
        ("#forecast=yesterday", 11, "yesterday's values"),
        ("#forecast=actual", 22, "its actual values"),
    ):
        signal = trace(lines, options)
        assert (signal.forecast(second_day, second_day), signal.actual(second_day, second_day)) == (expected, 22)
        assert f"its forecast is {said}" in signal.info.describe()
    with pytest.raises(Uncovered, match="must begin a day earlier"):
        trace(lines, "#forecast=yesterday").forecast(second_day - 86_400, second_day)


def test_a_pattern_joins_files_that_agree(trace, tmp_path):
    trace(rows()[:3], name="a.csv")
    trace(rows()[2:], name="b.csv")
    assert open_signal(f"{tmp_path}/*.csv").actuals.periods() == CLEAN
    trace(rows("{t:%Y-%m-%dT%H:%MZ},5"), name="c.csv")
    with pytest.raises(Refused, match=r"a\.csv and c\.csv differ at 2024-01-13T22:00Z"):
        open_signal(f"{tmp_path}/*.csv")


def test_a_path_may_hold_a_hash_sign(trace):
    assert trace(["time,a,b", *rows("{t:%Y-%m-%dT%H:%MZ},5,{v}")], "#b", name="run #2.csv").actual(T0, T0) == 310.5


def test_a_null_in_a_saved_reply_is_a_gap(trace):
    history = [{"datetime": t.isoformat(), "carbonIntensity": v or None} for t, v in zip(TIMES, VALUES, strict=True)]
    assert trace(json.dumps({"zone": "DE", "history": history})).actuals.periods() == CLEAN[:2] + CLEAN[3:]


def test_a_trace_of_power_is_read_in_watts(tmp_path):
    (path := tmp_path / "site.csv").write_text("\n".join(["time,PV (kW),wind", *rows("{t:%Y-%m-%dT%H:%MZ},{v},2")]))
    assert read_series(str(path)).mean(T0, T0) == 310_500
    assert read_series(f"{path}#wind#unit=MW#scale=0.5").mean(T0, T0) == 1e6
    with pytest.raises(Refused, match="unstated"):
        read_series(f"{path}#wind")


CELLS = ["", "time", "to", "zone", "forecast", "5", "1,5", '"', "2024-01-01", "2024-01-01 01:00Z", "1/2/24", "45292.5"]


@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=6), st.sampled_from(",;"))
def test_any_table_is_read_or_refused(tmp_path, table, separator):
    (path := tmp_path / "any.csv").write_text("\n".join(map(separator.join, table)))
    try:
        series = open_signal(str(path)).actuals
    except Refused:
        return
    assert (series.starts < series.ends).all() and (series.ends[:-1] <= series.starts[1:]).all()
