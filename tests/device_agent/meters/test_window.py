import math

import pytest

from device_agent.meters import Energy, Measurement, MeterLock, Place, Unreadable, measure
from device_agent.meters.support import window as _window
from device_agent.meters.support.polling import integrate
from tests.support.stand_ins.meters import Clock, SteadyMeter


@pytest.fixture
def meter():
    return SteadyMeter(Place(clock=Clock()))


def working(meter, seconds):
    def work():
        meter.place.clock.now += seconds

    return work


def test_a_reading_says_what_it_covers_and_what_is_above_idle(meter):
    cost = measure(meter, working(meter, 4))
    assert (cost.joules, cost.seconds, cost.source, cost.covers) == (20, 4, "measured", "the test bench")
    assert cost.note == "12 J above idle (2 W)"


def test_short_work_is_repeated_to_fill_the_window_and_costed_once(meter):
    meter.shortest_s = 10
    cost = measure(meter, working(meter, 3))
    assert (cost.joules, cost.seconds, meter.place.clock.now) == (15, 3, 12)


def test_a_window_too_short_for_the_meter_is_unknown_and_the_meter_is_stopped(meter):
    meter.shortest_s = 10
    cost = measure(meter, working(meter, 3), at_least_s=0)
    assert (cost.joules, cost.source, meter.running) == (None, "unknown", False)
    assert "3 s is too short for steady, which needs 10 s" in cost.note


def test_a_window_that_spans_a_suspend_is_unknown(meter, monkeypatch):
    monkeypatch.setattr(_window, "suspended_s", iter([0, 600]).__next__)
    assert "suspended" in measure(meter, working(meter, 4)).note


@pytest.mark.parametrize("joules", [math.nan, math.inf, -1])
def test_an_impossible_figure_is_unknown(meter, joules):
    meter.stop = lambda *_: Energy(joules)
    assert Measurement(meter).close().joules is None


@pytest.mark.parametrize("method", ["start", "stop"])
def test_whatever_a_meter_raises_becomes_the_reason(meter, method):
    setattr(meter, method, lambda *_: 1 / 0)
    cost = Measurement(meter).close()
    assert (cost.joules, cost.note) == (None, "ZeroDivisionError: division by zero")


def test_work_that_fails_stops_the_meter_and_gives_up_its_turn(meter):
    meter.shared_as = None
    with pytest.raises(ZeroDivisionError):
        measure(meter, lambda: 1 / 0)
    assert not meter.running and MeterLock(None).is_free()


@pytest.mark.parametrize("shared_as", [None, "a socket"])
def test_a_turn_has_one_holder(shared_as):
    first, second = MeterLock(shared_as), MeterLock(shared_as)
    assert first.take() and not second.take() and MeterLock("another socket").is_free()
    first.release()
    assert second.is_free()


def test_samples_outside_the_window_are_left_out_and_the_edges_held():
    samples = [(-1, 99), (1, 2), (3, 4), (5, 4), (7, 99)]
    assert integrate(samples, 0, 6) == 1 * 2 + 2 * 3 + 2 * 4 + 1 * 4


@pytest.mark.parametrize(("samples", "reason"), [([(5, 1)], "too few"), ([(1, 1), (2, 1)], "silent for 8 s")])
def test_a_meter_that_fell_silent_gives_no_figure(samples, reason):
    with pytest.raises(Unreadable, match=reason):
        integrate(samples, 0, 10)


def test_locks_leave_one_file_however_many_there_were(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for run in range(20):
        holder, other = MeterLock(f"run {run}"), MeterLock(f"run {run}")
        assert holder.take() and not other.is_free() and not other.take()
        holder.release()
        assert other.is_free()
    assert len(list(tmp_path.iterdir())) <= 1


def test_an_idle_power_above_that_of_the_work_is_read_again():
    meter = SteadyMeter(Place(clock=(clock := Clock())))
    meter.scope, meter.seen_idle_watts = "cpu", 9.0  # as if read while another program was at work

    def work():
        clock.now += 10

    assert [measure(meter, work).as_recorded("physical").joules for _ in range(2)] == [0, (5 - 2) * 10]
