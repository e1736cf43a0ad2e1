import math
from datetime import UTC, datetime

import numpy as np
import pytest

import lowtide
from lowtide_coordinator.selection.base import STRATEGIES
from lowtide_coordinator.storage.folder import RunFolder
from lowtide_core.grid.clock import GridClock
from lowtide_core.grid.round_intensity import RoundIntensity
from lowtide_core.grid.signal import format_time
from lowtide_profiles.grids import open_signal
from tests.support import TINY
from tests.support.simulation import ROUNDS, Faults, World

HOUR, DAY = 3600, 86_400
START = datetime(2024, 1, 2, tzinfo=UTC).timestamp()  # of a run, by default
FLEET = TINY | {"rounds": 14, "fleet.devices": 8, "timing.horizon": 4, "selection.max_selections": 4}


def write_trace(path, values, days_before=0, columns=("actual",)):
    first = START - days_before * DAY
    rows = (format_time(first + HOUR * hour) + f",{value}" * len(columns) for hour, value in enumerate(values))
    path.write_text("\n".join([",".join(["time", *columns]), *rows]))
    return str(path)


def noise(days=20, changed_from=None):
    values = np.random.default_rng(0).integers(50, 900, 24 * days)
    if changed_from is not None:
        values[24 * changed_from :] = np.random.default_rng(1).integers(0, 3000, 24 * (days - changed_from))
    return values


def schedule(out, settings, start=lowtide.replay, **options):
    return [round.devices for round in start(None, FLEET | settings, out=out, workers=1, **options).rounds]


def schedules_on_two_futures(folder, settings, first_changed, options="", *, train=False, **layout):
    """The traces agree up to the start of round `first_changed`."""
    for index, day in enumerate((None, first_changed + layout.get("days_before", 0))):
        trace = write_trace(folder / f"{index}.csv", noise(changed_from=day), **layout) + options
        yield schedule(folder / f"run-{index}", settings | {"fleet.grids": [trace]}, train=train)


def daily(source, hours, cleanest_hour=False, **clock):
    return RoundIntensity.of(open_signal(source), GridClock(START, DAY, **clock), "UTC", hours, cleanest_hour)


def test_a_forecast_is_the_past_weeks_mean_at_that_time_of_day(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", [100 * day + hour for day in range(20) for hour in range(24)], 9)
    at_three = daily(trace, (3,), forecast_every=4)
    # Round 0 is day 9, so its week is days 2 to 8. The next forecast is made in round 4, from days 6 to 12.
    assert [at_three.forecast(round) for round in (0, 3, 4)] == pytest.approx([503, 503, 903])
    assert (at_three.forecast(10, as_of=3), at_three.actual(10)) == pytest.approx((503, 1903))
    assert daily(trace, (22, 23, 0, 1)).forecast(0) == pytest.approx(500 + 46 / 4)
    assert "its forecast is the mean of its past week" in open_signal(trace).info.describe()


def test_a_trace_that_begins_with_the_run_is_learnt_after_a_day_and_after_a_week(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", [100 * day + hour + 5 for day in range(20) for hour in range(24)])
    at_three = daily(trace, (3,))
    assert [at_three.forecast(round) for round in (0, 1, 6, 7, 19)] == pytest.approx([5, 8, 8, 308, 308])
    assert math.isnan(at_three.forecast(20))


def test_hours_that_the_past_lacks_take_the_mean_of_the_others(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", [100, 300, *[900] * 48], days_before=2 / 24)
    assert [daily(trace, (hour,)).forecast(0) for hour in (22, 23, 12)] == pytest.approx([100, 300, 200])


def test_after_a_long_gap_the_week_before_it_counts(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", [*range(24), *[""] * 24 * 10, *[900] * 24], days_before=11)
    assert daily(trace, (3,)).forecast(0) == pytest.approx(3)


def test_the_cleanest_hour_is_the_one_that_was_cleanest_before(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", [*range(24), *range(500, 476, -1)], days_before=1)
    assert daily(trace, (4, 5, 6), cleanest_hour=True).actual(0) == 496


@pytest.mark.parametrize("strategy", sorted(set(STRATEGIES.built_in()) - {"app", "one-turn"}))
def test_changing_a_trace_after_a_round_never_changes_the_selections_up_to_it(tmp_path, strategy):
    settings = {"selection.strategy": strategy, "data.validation": 0.05, "data.samples_per_device": 10}
    train = strategy not in ("ca-cs", "ca-fcs", "ca-fcs-periodic", "planned", "random", "round-robin")
    same, changed = schedules_on_two_futures(tmp_path, settings, 6, train=train)
    assert same[:7] == changed[:7]  # round 6 is chosen as it opens, so not even its own values count


def test_changing_a_trace_after_a_round_never_changes_the_single_turns_up_to_it(tmp_path):
    settings = {"recipe": "one-shot", "selection.per_round": 1, "data.samples_per_device": 10}
    same, changed = schedules_on_two_futures(tmp_path, settings, 1, train=False)
    assert same[:2] == changed[:2]


@pytest.mark.parametrize("first_changed", [1, 3, 4, 7])
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({}, {}),
        ({"selection.count_traffic": True, "selection.cleanest_hour": True, "fleet.window_hours": 6}, {}),
        ({"mode": "fa"}, {"days_before": 3}),
        ({}, {"days_before": 3, "columns": ("actual", "forecast")}),
    ],
)
def test_a_plan_never_rests_on_the_future(tmp_path, settings, layout, first_changed):
    settings = settings | {"selection.strategy": "planned"}
    same, changed = schedules_on_two_futures(tmp_path, settings, first_changed, **layout)
    assert same[: first_changed + 1] == changed[: first_changed + 1]
    assert same != changed  # it does learn, once that future is past


@pytest.mark.parametrize("options", ["#forecast=actual", "#forecast=yesterday"])
def test_a_plan_sees_the_future_when_asked_to(tmp_path, options):
    same, changed = schedules_on_two_futures(tmp_path, {"selection.strategy": "planned"}, 6, options, days_before=1)
    assert same[:6] != changed[:6]


def test_a_recorded_forecast_serves_for_the_present_round(tmp_path):
    trace = write_trace(tmp_path / "grid.csv", noise(), columns=("actual", "forecast"))
    recorded, perfect = ({"fleet.grids": [source]} for source in (trace, f"{trace}#forecast=actual"))
    assert schedule(tmp_path / "a", recorded, train=False) == schedule(tmp_path / "b", perfect, train=False)


def test_devices_still_sleep_between_forecasts(tmp_path):
    trace, sent = write_trace(tmp_path / "grid.csv", noise(70), days_before=7), []
    for index, source in enumerate((trace, f"{trace}#forecast=actual")):
        settings = TINY | {"rounds": 60, "fleet.devices": 30, "fleet.grids": [source]}
        ledger = lowtide.replay(None, settings, out=tmp_path / str(index), train=False).ledger()
        sent.append(sum(entry.bytes for entry in ledger if (entry.activity, entry.detail) == ("download", "control")))
    assert 0 < sent[0] < 1.5 * sent[1]


def test_no_fault_stalls_a_run_that_waits_for_new_forecasts(tmp_path):
    settings = {"fleet.grids": write_trace(tmp_path / "grid.csv", noise())}
    for seed in range(4):
        (folder := tmp_path / str(seed)).mkdir()
        faults = Faults(loss=0.1, duplication=0.1, delay_s=1.0, crashes=4, downtime_s=5.0)
        world = World(folder, "fa-d", "ca-fcs", faults, seed, settings=settings).start().run()
        assert [len(round.devices) for round in world.store.rounds()] == [2] * ROUNDS
        world.store.close()


def test_a_live_run_and_a_resumed_one_select_as_a_replay_does(tmp_path, monkeypatch):
    trace = write_trace(tmp_path / "grid.csv", noise())
    settings = {"selection.strategy": "planned", "fleet.grids": [trace], "data.samples_per_device": 10}
    replayed, save = schedule(tmp_path / "replay", settings), RunFolder.save
    assert schedule(tmp_path / "live", settings, lowtide.run) == replayed

    def save_and_stop(folder, changes):
        save(folder, changes)
        if any(round.round in (3, 5) for round in changes.rounds):
            raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "save", save_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            schedule(tmp_path / "resumed", settings)
    assert schedule(tmp_path / "resumed", settings) == replayed
