import math
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from lowtide_core.grid.clock import GridClock
from lowtide_core.grid.round_intensity import RoundIntensity
from lowtide_core.grid.series import Series, Trace
from lowtide_core.grid.signal import SignalInfo, Uncovered
from lowtide_profiles.links import load_link


def intensity(day, zone, hours, round_s=86_400, cleanest=False):
    """Over ten days in which the intensity is the hour of the day in UTC."""
    midnight = datetime(*day, tzinfo=UTC).timestamp()
    starts = midnight + 3600.0 * np.arange(-24, 240)
    series = Series("hours", starts, starts + 3600, np.arange(-24, 240) % 24.0)
    clock = GridClock(datetime(*day, tzinfo=ZoneInfo(zone)).timestamp(), round_s)
    return RoundIntensity(Trace(SignalInfo("hours", "trace"), series, series), clock, ZoneInfo(zone), hours, cleanest)


def test_a_window_is_half_open_and_in_local_time():
    assert intensity((2024, 1, 2), "UTC", (3, 4, 5)).forecast(0) == pytest.approx(4)
    assert intensity((2024, 1, 2), "Australia/Sydney", (3,)).forecast(0) == 16


def test_a_half_hour_zone_straddles_two_values():
    assert intensity((2024, 1, 2), "Australia/Adelaide", (3,)).forecast(0) == 16.5


def test_hours_follow_the_clocks_and_a_skipped_hour_is_made_up():
    autumn = intensity((2024, 4, 6), "Australia/Sydney", (9,))
    assert (autumn.forecast(0), autumn.forecast(2)) == (22, 23)
    assert intensity((2024, 10, 6), "Australia/Sydney", (2,)).forecast(0) == 16


def test_in_a_short_round_outside_its_hours_a_device_is_unavailable():
    hourly = intensity((2024, 1, 2), "UTC", (1,), round_s=3600)
    assert [hourly.forecast(round) for round in range(3)] == [math.inf, 1, math.inf]


def test_the_cleanest_hour_of_a_window():
    assert intensity((2024, 1, 2), "UTC", (22, 23, 0, 1), cleanest=True).actual(0) == 0


def test_past_the_trace_nothing_is_held():
    late = intensity((2024, 1, 2), "UTC", (1,))
    assert math.isnan(late.forecast(11))
    with pytest.raises(Uncovered):
        late.actual(11)


def test_a_link_without_a_sidelink_goes_up_and_down():
    assert load_link("savazzi-lte").peer_joules(1000, pue=1.5) == pytest.approx(8 / 15 + 1.5 * 8 / 25)
    assert load_link("10/50/100").peer_joules(1000, pue=1.5) == pytest.approx(0.08)
