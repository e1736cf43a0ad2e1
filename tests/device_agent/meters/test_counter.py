import contextlib
import math

import pytest

from device_agent.energy.intervals import CounterReading, Interval, shares_of
from device_agent.meters import Place, Readout, SampledMeter, Unreadable, open_meter
from device_agent.meters.support import counter as _counter
from device_agent.meters.support.counter import EnergyCounter
from lowtide_core.accounting.power import DevicePower
from lowtide_core.errors import Refused
from tests.support.stand_ins.meters import Clock, tasmota_plug
from tests.support.testbeds.lan import eventually


class Dial(SampledMeter):
    """Shows what the test sets."""

    period_s = 1000.0

    def __init__(self, shown):
        clock = Clock()
        super().__init__(Place(clock=clock, wall_clock=clock))
        self.shown = shown

    def watts(self):
        raise Unreadable("It is on its charger.")

    def show(self, seconds_later, shown):
        self.place.clock.now += seconds_later
        self.shown = shown

    def readouts(self):
        return contextlib.nullcontext(lambda: self.shown or self.watts())


def counts(meter, steps, earlier=None):
    counter, found = EnergyCounter(meter, earlier), []
    for step in steps:
        meter.show(*step)
        found.append(counter.read())
    return [*found, counter.close()]


def counted(joules, watts=None):
    return Readout(watts, (joules,))


def test_power_is_integrated_and_a_failure_is_unread_time():
    last = counts(
        Dial(Readout(2)), [(10, Readout(4)), (5, None), (5, Readout(math.nan)), (5, Readout(4)), (1, Readout(4))]
    )[-1]
    assert (last.at, last.joules, last.unread_s) == (26, 34, 15)


def test_a_counter_makes_up_for_a_failure_and_wraps():
    meter = Dial(counted(90))
    meter.ranges_joules = [100]
    failed, recovered, _ = counts(meter, [(5, None), (5, counted(20))])
    assert (failed.at, recovered.at, recovered.joules, recovered.unread_s) == (0, 10, 30, 0)


def test_a_counter_that_never_comes_back_leaves_unread_time():
    assert counts(Dial(counted(90)), [(5, None)])[-1].unread_s == 5


@pytest.mark.parametrize(("shown", "joules", "unread_s"), [(150, 50, 0), (3, 0, 60)], ids=["kept", "reset"])
def test_a_restart_carries_on_unless_the_counter_fell(shown, joules, unread_s):
    meter = Dial(counted(100))
    meter.ranges_joules = [1000]
    [earlier] = counts(meter, [])
    meter.show(60, counted(shown))
    [later] = counts(meter, [], earlier)
    assert (later.joules, later.unread_s) == (joules, unread_s)


def test_a_coarse_counter_holds_the_total_within_one_step_and_leaves_short_windows_to_the_power():
    meter = Dial(counted(0, 4.0))  # it really draws 5 W
    meter.step_joules = 100
    last = counts(meter, [(10, counted(50 * step // 100 * 100, 4.0)) for step in range(1, 101)])[-1]
    assert (last.joules, last.fine_joules) == (4900, 4000)


@pytest.mark.parametrize(
    ("before", "after", "sleep"),
    [(counted(0), counted(60), (60, True)), (Readout(3), Readout(3), (180, False))],
    ids=["counter", "power"],
)
def test_a_suspend_is_sleep_which_only_a_counter_can_measure(monkeypatch, before, after, sleep):
    monkeypatch.setattr(_counter, "suspended_s", lambda: 0)
    counter = EnergyCounter(meter := Dial(before), None)
    start = counter.read()
    monkeypatch.setattr(_counter, "suspended_s", lambda: 600)
    meter.show(0, after)
    stretch = Interval(CounterReading(start, 0, 0), CounterReading(counter.close(), 0, 0))
    [share] = [share for share in shares_of(stretch, 3, DevicePower("pi", 1, 0.3, suspends=True)) if share.joules]
    assert (share.activity, share.seconds, share.joules, share.measured) == ("sleep", 600, *sleep)


def test_a_plug_is_followed_on_one_line_and_its_silence_is_noticed(monkeypatch):
    with tasmota_plug(monkeypatch, 7.5) as words:
        counter = EnergyCounter(open_meter(f"{words},timeout_s=1"), None)
        start = counter.read()
        end = eventually(lambda: (count := counter.read()).at > start.at + 0.2 and count)
    assert end.readout == Readout(7.5, (pytest.approx(6.404 * 3.6e6),))
    assert end.joules - start.joules == pytest.approx(7.5 * (end.at - start.at), rel=1e-3)
    eventually(lambda: counter.read() and "reported no power" in counter.failure)
    assert counter.close().unread_s > 0


def test_a_scope_is_one_of_the_known_ones():
    assert open_meter("cpu-time,scope=board").scope == "board"
    with pytest.raises(Refused, match="board"):
        open_meter("cpu-time,scope=bord")
