"""Files as providers and meters export them: the quantity, the unit, the time zone and the period."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from lowtide_core.errors import Refused
from lowtide_core.grid.readers.power import read_series
from lowtide_profiles.grids import open_signal

TEN, HOUR = datetime(2024, 5, 14, 10, tzinfo=UTC), timedelta(hours=1)
ISO = "{t:%FT%RZ}"


def table(header, pattern, values=(7, 8, 9, 5)):
    """Rows for the hours from 09:00 UTC, so that the second holds at 10:30. `cest` is the start in Berlin."""
    starts = [TEN + (n - 1) * HOUR for n in range(len(values))]
    rows = (pattern.format(t=t, end=t + HOUR, cest=t + 2 * HOUR, v=v) for t, v in zip(starts, values, strict=True))
    return "\n".join([header, *rows])


def column(name, values=(7, 8, 9, 5)):
    return table(f"time,{name}", ISO + ",{v}", values)


def at_half_past_ten(look_up):
    return look_up(*[TEN.timestamp() + 1800] * 2)


@pytest.fixture
def saved(tmp_path):
    def saved(text, options="", encoding="utf-8"):
        (tmp_path / "export.csv").write_text(text, encoding=encoding)
        return f"{tmp_path / 'export.csv'}{options}"

    return saved


@pytest.mark.parametrize(
    ("name", "grams"),
    [
        ("gCO₂eq/kWh", 100),
        ("kgCO2e/MWh", 100),
        ("g CO2 kWh-1", 100),
        ("Intensity (pounds of CO2 per megawatt-hour)", 45.359237),
        ("lbs_co2_per_mwh", 45.359237),
        ("co2LbsPerMwh", 45.359237),
        ("tCO2/GWh", 100),
        ("Lb Co₂Eq/M Wh", 45.359237),
        ("kilograms of carbon dioxide equivalent per megawatt hour", 100),
        ("gCO2/MJ", 360),
        ("short tons/GWh", 90.718474),
    ],
)
def test_an_intensity_is_converted_from_the_unit_in_its_name(saved, name, grams):
    assert at_half_past_ten(open_signal(saved(column(name, (90, 100)))).actual) == pytest.approx(grams)


PVGIS = "Latitude (decimal degrees):\t48.1\n\ntime,P,G(i),H_sun,T2m"
EIA = "BA,UTC time,Local date,Hour,Demand,CO2 Emissions Intensity for Consumed Electricity"
AREAS = table("HourUTC,HourDK,PriceArea,CO2Emission", "{t:%F %T},{cest:%FT%T},DK1,1\n{t:%F %T},{cest:%FT%T},DK2,{v}")
SITES = table("time,plant,direct,LCA", f"{ISO},North,1,1\n{ISO},South,1,{{v}}")
RECORDS = [{"location": "lab", "time": str(TEN + n * HOUR), "rating": 8 + n, "duration": "01:00:00"} for n in (0, 1)]
WINDOWS = table("Time zone: (UTC+01:00) Amsterdam, Berlin, Bern\ntime,ci", "{cest:%F %R},{v}")
SETTLEMENT = "Settlement Date,Settlement Period,value\n"
READ = {
    "preceding hour": (table("Values are averages over the preceding hour\ntime,ci", "{end:%FT%RZ},{v}"), ""),
    "previous minutes": (table("time,Mean CO2 of the previous 60 minutes", "{end:%FT%RZ},{v}"), ""),
    "a range that ends": (table("End time: 2024-05-15\ntime,ci", ISO + ",{v}") + "\nEnd of report", ""),
    "gaps filled": (table("Missing values are those of the previous period\ntime,ci", ISO + ",{v}"), ""),
    **{
        name: (table(f"{name} (UTC);ci", "{end:%d.%m.%Y %R};{v}"), "")
        for name in ("Intervallende", "Endzeitpunkt", "Eindtijd", "Sluttid", "Ora fine", "endtimestamp")
    },
    "Windows' label": (WINDOWS, "#tz=Europe/Berlin"),
    "a label with no summer": (table("Time zone: (UTC+09:00) Osaka\ntime,ci", "{t:%F} {v}:00,8", (19, 20)), ""),
    "no daylight saving": (table("Time zone: UTC+2, no DST\ntime,ci", "{cest:%F %R},{v}"), ""),
    "UTC despite summer time": (table("Clocks follow daylight saving\nTime (UTC),ci", "{t:%F %R},{v}"), ""),
    "p.m.": (table("Time (UTC+2),ci", "{t:%F} {v},8", ("12:00 p.m.", "1:00 p. m.")), ""),
    "JavaScript": (table("time,ci", "{cest:%a %b %d %Y %T} GMT+0200 (Central European Summer Time),{v}"), ""),
    "settlement periods": (SETTLEMENT + "2024-05-14,23,7\n2024-05-14,24,8\n2024-05-14,25,9", "#tz=Europe/London"),
    "periods and times": (table("settlementDate,settlementPeriod,startTime,ci", "{t:%F},1," + ISO + ",{v}"), ""),
    "carbon beside other gases": (table("time,NOx (g/kWh),CO (g/kWh),CO2e (g/kWh)", ISO + ",1,2,{v}"), ""),
    "gases within CO2e": (table("Includes CH4 and N2O\ntime,gCO2e/kWh", ISO + ",{v}"), ""),
    "a zone that looks like a gas": (column("US-CO (g/kWh)"), ""),
    "a unit given": (column("mTCO2/MWh", (0.007, 0.008)), "#unit=t/MWh"),
    "hour ending": (table("Date,Hour Ending,g/kWh", "{end:%F,%R},{v}"), "#tz=UTC"),
    "numbered hours ending": (table("Date,HE,g/kWh", "{end:%m/%d/%Y},{end.hour},{v}"), "#tz=UTC"),
    "hours from 1 to 24": ("Date,Hour,ci\n" + "".join(f"2024-05-14,{h},{h - 3}\n" for h in range(1, 25)), "#tz=UTC"),
    "dates at midnight": (table("Date,HourEnding,ci", "{end:%F} 00:00:00,{end:%R},{v}"), "#tz=UTC"),
    "end in camel case": (table("PeriodEnd,Period,ci", "{end:%FT%RZ},PT60M,{v}"), ""),
    "end before start": (table("PeriodEnd,PeriodStart,ci", "{end:%FT%RZ},{t:%FT%RZ},{v}"), ""),
    "end beside a date": (table("Date,UTC Time at End of Hour,ci", "{t:%F},{end:%F %R},{v}"), ""),
    "end by a remark": (table("Times mark the end of each hour\ntime,ci", "{end:%FT%RZ},{v}"), ""),
    "end by an option": (table("time,ci", "{end:%FT%RZ},{v}"), "#times=end"),
    "'to' that is no end": (table("Time converted to UTC,ci", "{t:%F %R},{v}"), ""),
    "one date, two clocks": (table("Datum;Anfang;Ende;Wert", "{t:%d.%m.%Y;%R};{end:%R};{v}"), "#tz=UTC"),
    "hours as a range": (table("Date,Hours,ci", "{t:%F,%R}-{end:%R},{v}"), "#tz=UTC"),
    "ISO intervals": (table("period,ci", "{t:%FT%RZ}/{end:%FT%RZ},{v}"), ""),
    "parts of a date": (table("Year,Month,Day,Hour,Minute,ci", "{t:%Y,%m,%d,%H,%M},{v}"), "#tz=UTC#times=start"),
    "zone in a title": (table("Time zone:,Europe/Berlin\n\ntime,ci", "{cest:%F %R},{v}"), ""),
    "zone in a sentence": (table("All times are in UTC+2\ntime,ci", "{cest:%F %R},{v}"), ""),
    "zone in a column": (table("time,timezone,ci", "{cest:%F %R},Europe/Paris,{v}"), ""),
    "zone in each cell": (table("time,ci", "{cest:%F %R} CEST,{v}"), ""),
    "both seasons in the header": (table("Time (CET/CEST),ci", "{cest:%F %R},{v}"), ""),
    "AEMO": (table("SETTLEMENTDATE,REGIONID,ci", "{t:%Y/%m/%d} {v}:00:00,NSW1,8", (20, 21)), ""),
    "a zone that looks like a unit": (table("time,DE,GR", ISO + ",1,{v}"), "#GR"),
    "price areas": (AREAS, "#DK2"),
    "rows and a column": (SITES, "#South#LCA"),
    "JSON records": (json.dumps(RECORDS), ""),
    "intensity beside tonnes": (table("time,CO2 (t/h),Wind (MW),CO2 intensity", ISO + ",900,700,{v}"), ""),
}


@pytest.mark.parametrize(("text", "options"), READ.values(), ids=READ)
def test_an_export_gives_the_value_of_the_right_period(saved, text, options):
    assert at_half_past_ten(open_signal(saved(text, options)).actual) == 8


@pytest.mark.parametrize(
    "text",
    [
        table(EIA, "X,{end:%F %R},{t:%F},{t.hour},900,{v}", (1, 2, 1.5)),
        table("Unit: lb/MWh\ntime,value", ISO + ",{v}", (1000, 2000)),
        table("Emission rates in lb CO2/MWh\ntime,value", ISO + ",{v}", (1000, 2000)),
        table("time,value,unit", ISO + ",{v},lb/kWh", (1, 2)),
    ],
)
def test_a_unit_that_is_given_outside_the_columns_name_counts(saved, text):
    assert at_half_past_ten(open_signal(saved(text)).actual) == pytest.approx(907.18474)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "latin-1", "utf-16"])
def test_accents_survive_each_encoding(saved, encoding):
    text = table("Périmètre\tDate\tHeures\tTaux de Co2", "Rhône\t{cest:%F\t%R}\t{v}")
    assert at_half_past_ten(open_signal(saved(text, "#Rhône#tz=Europe/Paris", encoding)).actual) == 8


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (column("CO2 emissions (tCO2/hr)"), "", "no column of carbon intensity"),
        (column("CO2 (kg)"), "#CO2", "not in a known unit"),
        (column("Carbon intensity (tons/MWh)"), "", "not in a known unit"),
        (column("Emission rate (lb/MMBtu)"), "", "not in a known unit"),
        (column("Wind - MW"), "", "no column of carbon intensity"),
        (column("Demand"), "", "no column of carbon intensity"),
        *(
            (column(name), "", "no column of carbon intensity")
            for name in ("NOx intensity (g/MWh)", "SO₂ (g/kWh)", "pm2.5_rate", "CO (g/kWh)", "Carbon monoxide g/kWh")
        ),
        (column("NOx (g/kWh)"), "#NOx", "of NOX, and not of carbon"),
        (table("Methane emission rates\ntime,g/kWh", ISO + ",{v}"), "", "of METHANE"),
        (table("time,pollutant,g/kWh", ISO + ",SO2,{v}"), "", "of SO2"),
        (table("time,NO1 (g/kWh),NO2 (g/kWh)", ISO + ",1,{v}"), "", "several columns"),
        (column("mTCO2/MWh"), "", "#unit="),
        (column("g/kWh", (200, -1, 210)), "", "may stand for no value"),
        (table("Zeitstempel am Ende der Stunde\ntime,ci", ISO + ",{v}"), "", "may end their periods.*#times="),
        (table("Trailing hourly means\ntime,ci", ISO + ",{v}"), "", "may end their periods"),
        (table("Hour beginning or hour ending\ntime,ci", ISO + ",{v}"), "", "both the starts and the ends"),
        (WINDOWS, "", "daylight saving may change that offset.*#tz="),
        (WINDOWS, "#tz=Asia/Tokyo", "and #tz= says Asia/Tokyo"),
        (table("Time zone: UTC+1, with DST\ntime,ci", "{cest:%F %R},{v}"), "", "daylight saving may change"),
        (SETTLEMENT + "2024-05-14,1,7", "", "which time zone"),
        (SETTLEMENT + "2024-05-14,49,7", "#tz=Europe/London", "line 2: '49' is not one of that day's half hours"),
        (SETTLEMENT + "2024-05-14,96,7", "#tz=Europe/London", "does not show that they are half hours"),
        (SETTLEMENT + "2024-05-14,24,7", "#tz=Europe/Madrid", "does not show that they are half hours"),
        (table("time,ci", "{t:%a %b %d %T UTC %Y},{v}"), "", "line 2: 'Tue May 14.*in a form that Lowtide knows"),
        (column("CO2 emissions"), "", "may be an amount"),
        (column("CO2 intensity", (1.8, 2.1)), "", "look like kg/kWh or lb/kWh"),
        (table("time,Wind,Intensity - kgCO₂e/MWh", ISO + ",{v},NaN"), "", "no values in its column 'Intensity"),
        (table("time,coal,carbon_intensity", ISO + ",{v},"), "", "no values in its column 'carbon_intensity"),
        (table("time,value,unit", ISO + ",{v},MW"), "", "it is in 'MW'"),
        (table("time,value,unit", ISO + ",5,{v}", ("g/kWh", "lb/MWh")), "", "mixes the units"),
        (table("Exported 2025-03-01 10:00 UTC\ntime,ci", "{t:%F %R},{v}"), "", "which time zone"),
        (table("Time (CET),ci", "{t:%F %R},{v}"), "", "which time zone"),
        (table("time,ci", "{t:%F %R} CST,{v}"), "", "which time zone"),
        (table("Time (UTC),ci", "{t:%F %R},{v}"), "#tz=Asia/Tokyo", "are in UTC, and #tz= says Asia/Tokyo"),
        (table("Date,Hour,ci", "{t:%F},{t.hour},{v}"), "#tz=UTC", "from 0 or from 1.*#times="),
        ("time,ci\n2024-05-14 23:00,5\n2024-05-14 24:00,6", "#tz=UTC", "24:00.*#times="),
        (table("time,ci", "{t:%F %R}-{end:%R},{v}"), "", "fourth offset"),
        ("time,ci\n" + "".join(f"{3600 * n},5\n" for n in range(12)), "", "line 2.*an offset from a start"),
        ("time,ci\n0,5\n60,6", "", "line 2.*an offset from a start"),
        ("time,ci\n09:00,5\n10:00,6", "", "time of day with no date"),
        (table("Month,Day,Hour,ci", "{t:%m,%d,%H},{v}"), "#tz=UTC", "no year.*#year="),
        (AREAS, "", "several zones: DK1, DK2"),
        (SITES, "#LCA", "several series, by 'plant': North, South"),
        ("[[1, 2], [3, 4]]", "", "JSON, but not a whole list of records"),
        ("PK\3\4 and more", "", "a spreadsheet or a zip archive"),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_is_guessed(saved, text, options, cause):
    with pytest.raises(Refused, match=cause):
        open_signal(saved(text, options))


@pytest.mark.parametrize(
    ("day", "count", "midnight"), [("2024-03-31", 46, "2024-03-31T00:00Z"), ("2024-10-27", 50, "2024-10-26T23:00Z")]
)
def test_settlement_periods_run_on_through_a_change_of_the_clocks(saved, day, count, midnight):
    text = SETTLEMENT + "".join(f"{day}T00:00:00,{n + 1},{n}\n" for n in range(count))
    first = datetime.fromisoformat(midnight).timestamp()
    expected = [(first + n * 1800, first + (n + 1) * 1800, n) for n in range(count)]
    assert open_signal(saved(text, "#tz=Europe/London")).actuals.periods() == expected


def test_the_empty_rows_of_a_skipped_hour_are_passed_over_and_full_ones_refused(saved):
    text = "time,ci\n2024-03-31 00:00,1\n2024-03-31 01:00,{}\n2024-03-31 02:00,2\n2024-03-31 03:00,3"
    midnight = datetime(2024, 3, 31, tzinfo=UTC).timestamp()
    expected = [(midnight + n * 3600, midnight + (n + 1) * 3600, n + 1) for n in range(3)]
    assert open_signal(saved(text.format(""), "#tz=Europe/Dublin")).actuals.periods() == expected
    with pytest.raises(Refused, match=r"line 3.*never happened in Europe/Dublin"):
        open_signal(saved(text.format(9), "#tz=Europe/Dublin"))


@pytest.mark.parametrize("first", [datetime(2024, 3, 30, 21, tzinfo=UTC), datetime(2024, 10, 26, 21, tzinfo=UTC)])
@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("MTU", "{t:%d.%m.%Y %R} - {plus_an_hour:%d.%m.%Y %R} (CET/CEST)"),
        ("MTU (CET/CEST)", "{t:%d/%m/%Y %T (%Z)} - {end:%d/%m/%Y %T (%Z)}"),
        ("Period end (Europe/Berlin)", "{end:%F %R}"),
        ("Date (Europe/Berlin),Hour ending", "{t:%F},{number}"),
    ],
)
def test_periods_keep_their_place_across_daylight_saving(saved, first, header, pattern):
    times = [(first + n * HOUR).astimezone(ZoneInfo("Europe/Berlin")) for n in range(9)]
    rows = [
        pattern.format(t=t, end=times[n + 1], plus_an_hour=t + HOUR, number=t.hour + 1) + f",{n}"
        for n, t in enumerate(times[:-1])
    ]
    expected = [(times[n].timestamp(), times[n + 1].timestamp(), n) for n in range(8)]
    assert open_signal(saved("\n".join([f"{header},ci", *rows]))).actuals.periods() == expected


ENTSO_E = '"Area","MTU","Solar - Actual Aggregated [MW]","Marine - Actual Aggregated [MW]"'
PVWATTS = '"Requested Location","Golden"\n"Month","Day","Hour","DC Array Output (W)","AC System Output (W)"'
PRODUCED = {
    "milliwatts": (column("power (mW)"), "", 0.008),
    "milliwatts in words": (column("Power in milliwatts"), "", 0.008),
    "milliwatts by an option": (column("solar_mw"), "#unit=mW", 0.008),
    "megawatts": (column("SolarMW"), "", 8e6),
    "a header in title case": (column("Power K W"), "", 8000),
    "thousands points": (table("time;PV (W)", ISO + ";1.20{v},5"), "", 1208.5),
    "empty rows first": (column("PV (W)", [""] * 150).replace("2024", "2023") + column("")[5:], "", 8),
    "a unit after a slash": (column("Power/W"), "", 8),
    "kilowatts": (column("pv_kw"), "", 8000),
    "energy of an hour": (column("PV yield (kWh)"), "", 8000),
    "energy of a quarter": ("time,Energy (Wh)\n2024-05-14T10:15Z,20\n2024-05-14T10:30Z,30", "", 120),
    "energy beside sunlight": (table("time,GHI (W/m2),Yield (Wh)", ISO + ",600,{v}"), "", 8),
    "power beside others": (table("time,Load (W),Price (EUR/MWh),Total (kWh),PV (W)", ISO + ",1,1,1,{v}"), "", 8),
    "sunlight on a panel": (column("GHI (W/m²)"), "#scale=0.5", 4),
    "a legend": (table("# Units: time in UTC, electricity in kW\ntime,electricity", "{t:%F %R},{v}"), "", 8000),
    "PVGIS": (table(PVGIS, "{t:%Y%m%d:%H}10,{v},500,40,17") + "\n\nP: PV system power (W)", "", 8),
    "PVWatts": (table(PVWATTS, '"5","14","{t.hour}","99","{v}"') + '\n"Totals","","","396","29"', "#tz=UTC", 8),
    "PVWatts in standard time": (table(PVWATTS, "5,14,{end.hour},99,{v}"), "#tz=Europe/Berlin", 8),
    "ENTSO-E": (table(ENTSO_E, '"DE","{t:%d.%m.%Y %R} - {end:%d.%m.%Y %R} (UTC)","{v}","n/e"'), "", 8e6),
    "as release 0.1.0 read it": (table("time,solar_mw", "{t:%F %R},{v}"), "#legacy", 8e6),
}


@pytest.mark.parametrize(("text", "options", "watts"), PRODUCED.values(), ids=PRODUCED)
def test_production_is_read_in_watts(saved, text, options, watts):
    assert at_half_past_ten(read_series(saved(text, options)).mean) == pytest.approx(watts)


def test_a_typical_year_holds_in_every_year_and_on_a_leap_day(saved):
    rows = [f"{month},{day},{hour},0,{day}" for month, day in ((2, 28), (3, 1)) for hour in range(24)]
    series = read_series(saved("\n".join([PVWATTS, *rows]), "#tz=UTC"))
    for year, mean in ((2023, (28 + 1) / 2), (2028, (28 + 28 + 1) / 3)):
        days = (datetime(year, 2, 28, tzinfo=UTC), datetime(year, 3, 2, tzinfo=UTC))
        assert series.mean(*map(datetime.timestamp, days)) == pytest.approx(mean)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (table("time,PV", ISO + ",{v} W"), "", "no column of plain numbers. Line 2 has.*'7 W'"),
        (column("solar_mw"), "", "may mean milli or mega"),
        (column("GHI (W/m2)"), "", "an irradiance"),
        (column("ghi"), "#unit=W", "an irradiance"),
        (column("Yield (kWh/kWp)"), "", "not a power or an energy"),
        (column("Energy (Wh)"), "#unit=W", "an energy, not a power. Remove #unit=W"),
        (column("Total yield (kWh)", (7, 8, 9, 9)), "", "running total"),
        (column("Meter (kWh)", (7000, 7001, 7003)), "", "running total"),
        (column("Consumption (W)"), "", "no column of production"),
    ],
    ids=lambda value: value[:30],
)
def test_what_may_not_be_production_in_watts_is_refused(saved, text, options, cause):
    with pytest.raises(Refused, match=cause):
        read_series(saved(text, options))
