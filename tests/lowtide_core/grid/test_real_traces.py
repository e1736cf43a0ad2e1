"""Other people's real files, against the values that their manifest lists."""

import json
from datetime import UTC, datetime

import pytest

from lowtide_core.errors import Refused
from lowtide_core.grid.readers.power import read_series
from lowtide_profiles.grids import open_signal
from tests.support import sample


def listed(*folders):
    files = json.loads(sample("carbon/MANIFEST.json").read_text(encoding="utf-8"))["files"]
    entries = [(sample(f"carbon/{entry['file']}"), entry) for entry in files if entry["file"].startswith(folders)]
    assert entries
    return entries


def instant(text):
    if "/" in text:
        return datetime.strptime(f"{text}Z", "%m/%d/%Y %H:%M:%S%z").timestamp()
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def series_of(path, entry, column):
    """Reached as a user would: a column is named only where the file has one for each zone."""
    if column == "solar":
        return read_series(f"{path}#solar#unit=W")
    if "forecast" in column.lower():
        return open_signal(str(path)).forecasts
    if column.endswith(("(LCA)", "(Life cycle)")):
        return open_signal(f"{path}#lifecycle").actuals
    return open_signal(f"{path}#{column}" if "column per" in entry["layout"] else str(path)).actuals


def test_every_trace_gives_its_rows_span_summary_and_spot_values():
    for path, entry in listed("traces/"):
        for column, summary in entry["summary"].items():
            series = series_of(path, entry, column)
            assert len(series.values) == entry["rows"]
            assert (series.starts[0], series.starts[-1]) == (instant(entry["first"]), instant(entry["last"]))
            assert set(series.ends - series.starts) == {entry["step_seconds"]}
            found = {"min": series.values.min(), "mean": series.values.mean(), "max": series.values.max()}
            assert found == pytest.approx(summary, abs=0.0051), (path.name, column)
            for spot in entry["spot_values"]:
                at = instant(next(iter(spot.values())))
                assert series.mean(at, at) == float(spot[column])


def test_every_reply_gives_its_spot_values_or_a_refusal():
    for path, entry in listed("api/electricitymaps", "api/neso", "api/watttime"):
        if "spot_values" not in entry or path.name == "signal_index.json":
            with pytest.raises(Refused, match=path.name):
                open_signal(str(path))
            continue
        signal = open_signal(str(path))
        assert signal.info.marginal == ("watttime" in entry["file"])
        for spot in entry["spot_values"]:
            at = instant(next(spot[key] for key in ("datetime", "from", "point_time", "generated_at") if key in spot))
            if "from" in spot:
                values = spot.get("intensity", {"forecast": 266})
                expected = (values.get("actual", values["forecast"]), values["forecast"])
            else:
                expected = (spot.get("carbonIntensity") or spot.get("value", 870) * 0.45359237,) * 2
            assert (signal.actual(at, at), signal.forecasts.mean(at, at)) == pytest.approx(expected), path.name
