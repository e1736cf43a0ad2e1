"""Links, speeds, drop-outs, windows, batteries and over-selection. Most runs here train nothing."""

import csv
import itertools
import math
from collections import Counter

import pytest

import lowtide
from lowtide.simulation.fleet import build_fleet
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.errors import Failed, Refused
from lowtide_core.runtime.policy import DRY_RUN, RUN, TESTBED
from tests.support import read_csv, run_tiny, tiny
from tests.support.interruption import SMALL, interrupted

MODEL_MBIT = 199_210 * 32e-6
ONE_KIND = {"fleet.profiles": "pixel-5", "fleet.grids": 400}


def dry_run(folder, settings):
    """The summary, the rounds and the ledger."""
    summary = run_tiny(folder, settings, "dry-run")
    return summary, read_csv(folder / "rounds.csv"), list(lowtide.read(folder).ledger())


def trainings(ledger):
    return [entry for entry in ledger if entry.activity == "training"]


def costs(settings):
    resolved = prepare(tiny(settings), DRY_RUN)
    return [device.estimator.expected(resolved.workload.work_size(40), None) for device in build_fleet(resolved)]


def test_a_round_lasts_as_long_as_its_slowest_device_needs_on_its_own_link(tmp_path):
    links = {"fleet.link": ["wifi", "lte"], "fleet.up_mbps": [1, 4], "fleet.down_mbps": 8, "fleet.round_trip_ms": 200}
    _, rounds, ledger = dry_run(tmp_path, ONE_KIND | links)
    resolved = prepare(tiny(ONE_KIND | links), DRY_RUN)
    fleet, training_s = build_fleet(resolved), trainings(ledger)[0].seconds
    assert Counter(device.link for device in fleet) == {"wifi": 3, "lte": 3}
    for number, row in enumerate(rounds):
        indices = [int(name[-1]) for name in row["devices"].split()]
        up_mbps = min({"wifi": 1, "lte": 4}[fleet[index].link] for index in indices)
        expected_s = MODEL_MBIT / 8 + training_s + MODEL_MBIT / up_mbps + 3 * 0.2
        assert float(row["seconds"]) == pytest.approx(expected_s, rel=0.005)
        assert 0.99 * expected_s < max(fleet.task_s(index, number) for index in indices) <= float(row["seconds"])


@pytest.mark.parametrize("mode", ["fa", "fa-d", "cfa", "split", "centralized"])
def test_a_slow_link_takes_its_time_and_nothing_is_asked_for_twice(tmp_path, mode):
    settings = {"mode": mode, "fleet.link": "6tisch", "rounds": 3} | ({"split.cut": 2} if mode == "split" else {})
    summary, _, ledger = dry_run(tmp_path, settings)
    sent = Counter()
    for entry in ledger:
        sent[entry.round, entry.device] += entry.bytes * (entry.activity != "download" and entry.round < 2)
    assert summary.rounds_seconds > max(sent.values()) * 8 / 20_000 > 1
    assert not summary.flagged_rounds and not any(entry.detail == "repair" for entry in ledger)


@pytest.mark.parametrize("profiles", [["pixel-5"], ["pixel-5", "pixel-7a", "pixel-8a"]])
@pytest.mark.parametrize(("spread", "ratio"), [(1, 1), (1.2, 1.2), (10, 10), ("phones", 5.58)])
def test_the_spread_is_the_slowest_devices_time_over_the_fastests(profiles, spread, ratio):
    own, slowed = (costs({"fleet.profiles": profiles} | more) for more in ({}, {"fleet.speed_spread": spread}))
    assert max(cost.seconds for cost in slowed) / min(cost.seconds for cost in slowed) == pytest.approx(ratio)
    for before, after in zip(own, slowed, strict=True):
        assert after.seconds >= before.seconds
        assert after.joules == pytest.approx(before.joules + 0.09 * (after.seconds - before.seconds))


@pytest.mark.parametrize("mode", ["fa-d", "cfa", "split"])
def test_a_drop_out_is_noticed_at_once_and_its_work_so_far_is_wasted(tmp_path, mode):
    settings = ONE_KIND | {"mode": mode, "rounds": 8} | ({"split.cut": 2} if mode == "split" else {})
    _, calm_rounds, calm_ledger = dry_run(tmp_path / "calm", settings)
    summary, rounds, ledger = dry_run(tmp_path / "lossy", settings | {"fleet.dropout": 0.75})
    lost = {(entry.round, entry.device): entry for entry in trainings(ledger) if "dropped out" in entry.note}
    assert any(all(row["merged"] == "0" for row in rounds[n : n + 3]) for n in range(6))  # which is no failure
    assert len(lost) == summary.wasted.tasks == 16 - sum(int(row["merged"]) for row in rounds)
    whole = trainings(calm_ledger)[0]
    assert all(entry.joules == pytest.approx(whole.joules * entry.seconds / whole.seconds) for entry in lost.values())
    assert 0 < sum(entry.joules for entry in lost.values()) < 0.8 * len(lost) * whole.joules
    theirs = [entry for entry in ledger if (entry.round, entry.device) in lost and entry.boundary == "extra"]
    assert summary.wasted.grams == pytest.approx(math.fsum(entry.grams for entry in theirs))
    assert summary.rounds_seconds <= 1.01 * sum(float(row["seconds"]) for row in calm_rounds)
    assert not summary.unknown and not summary.devices_in_trouble and summary.flagged_rounds["drop-out"]


def test_trainings_are_lost_as_often_as_asked():
    fleet = build_fleet(prepare(tiny({"fleet.dropout": 0.2}), DRY_RUN))
    shares = [device.limits.lost_at(round, 1.0, 0, 0) for device in fleet for round in range(250)]
    assert sum(share is not None for share in shares) / len(shares) == pytest.approx(0.2, abs=0.03)


def test_over_selection_closes_on_the_first_results_and_keeps_the_fairness_rules(tmp_path):
    fleet = ONE_KIND | {"fleet.devices": 8, "fleet.speed_spread": 10, "rounds": 8, "selection.max_selections": 4}
    summary, rounds, ledger = dry_run(tmp_path, fleet | {"selection.extra": 1})
    seconds = {entry.device: entry.seconds for entry in trainings(ledger)}
    slowest = {(n, max(row["devices"].split(), key=seconds.get)) for n, row in enumerate(rounds)}
    for row in rounds:
        _, second, _ = sorted(seconds[name] for name in row["devices"].split())
        assert float(row["seconds"]) == pytest.approx(second + MODEL_MBIT * (1 / 27 + 1 / 35) + 0.06, rel=0.01)
    assert [row["merged"] for row in rounds] == ["2"] * 8 and not summary.flagged_rounds
    assert len(trainings(ledger)) == sum(summary.selections.values()) == 24 and summary.wasted.tasks == 8
    assert set(summary.selections.values()) <= {1, 2, 3, 4}
    assert not any(set(a["devices"].split()) & set(b["devices"].split()) for a, b in itertools.pairwise(rounds))
    wasted = [entry for entry in ledger if (entry.round, entry.device) in slowest and entry.boundary == "extra"]
    assert summary.wasted.grams == pytest.approx(math.fsum(entry.grams for entry in wasted))
    assert sum(entry.bytes for entry in wasted if entry.activity == "download") > 8 * MODEL_MBIT * 1e6 / 8


def test_of_equally_quick_devices_not_always_the_same_one_is_wasted(tmp_path):
    settings = {"fleet.devices": 3, "selection.strategy": "round-robin", "selection.extra": 1, "rounds": 12}
    dry_run(tmp_path, ONE_KIND | settings)
    assert len({name for round in lowtide.read(tmp_path).rounds for _, name in round.wasted}) == 3


def test_a_strict_window_ends_a_training_that_outlasts_it(tmp_path):
    slow = ONE_KIND | {"fleet.speed_spread": 1000, "training.epochs": 400, "timing.quorum": 0}
    needed = {f"device-{index}": cost.seconds for index, cost in enumerate(costs(slow))}
    summary, _, ledger = dry_run(tmp_path, slow | {"fleet.strict_windows": True})
    assert 0 < summary.wasted.tasks == sum(needed[entry.device] > 3600 for entry in trainings(ledger)) < 8
    for entry in trainings(ledger):
        assert entry.seconds == pytest.approx(min(needed[entry.device], 3600 - MODEL_MBIT / 35), abs=0.1)


@pytest.mark.parametrize("mode", ["fa", "fa-d"])
def test_a_device_trains_only_when_its_trace_has_it_available(tmp_path, mode):
    days = {0: (2, 4), 1: (3, 5), 2: (2,), 3: (3, 5), 5: (4,)}
    rows = (f"device-{n},2024-01-0{day}T08:00Z,2024-01-0{day}T09:00Z" for n in days for day in days[n])
    (trace := tmp_path / "trace.csv").write_text("\n".join(["device,start,end", *rows]))
    settings = {"mode": mode, "fleet.availability": str(trace), "fleet.grids": 400, "selection.min_selections": 0}
    _, _, ledger = dry_run(tmp_path / "run", settings)
    trained = {(entry.device, entry.round + 2) for entry in trainings(ledger)}
    assert trained == {(f"device-{n}", day) for n in days for day in days[n]}
    with pytest.raises(Refused, match=r"only from 2024-01-02T08:00.*repeat_availability"):
        prepare(tiny(settings | {"rounds": 5}), DRY_RUN)


def test_a_battery_limits_the_trainings_between_two_charges_and_others_step_in(tmp_path):
    battery_joules, hourly = 4.08 * 3.87 * 3600, {"clock.round": "1h", "fleet.window_hours": 24, "rounds": 12}
    settings = hourly | {"training.epochs": 1000, "selection.strategy": "ca-cs", "fleet.profiles": "pixel-5"}
    share = 2.5 * costs(settings)[0].joules / battery_joules
    _, rounds, ledger = dry_run(tmp_path / "run", settings | {"fleet.battery_share": share, "fleet.recharge": "6h"})
    assert set(Counter((entry.device, entry.round // 6) for entry in trainings(ledger)).values()) == {2}
    assert [row["merged"] for row in rounds] == ["2"] * 12
    with pytest.raises(Failed, match="battery_share must allow one training"):
        dry_run(tmp_path / "flat", settings | {"fleet.battery_share": share / 3, "rounds": 2})


@pytest.mark.parametrize(
    "settings",
    [
        {"fleet.link": ["nb-iot", "lte"], "selection.extra": 1, "fleet.dropout": 0.3, "fleet.speed_spread": 10},
        {"mode": "cfa", "fleet.link": "nb-iot", "fleet.dropout": 0.3, "fleet.battery_share": 0.01},
    ],
)
def test_a_replay_with_stragglers_resumes_exactly(tmp_path, monkeypatch, settings):
    whole, stops = run_tiny(tmp_path / "whole", SMALL | settings), 0
    while (resumed := interrupted(monkeypatch, tmp_path / "broken", settings, 170 + 7 * stops)) is None:
        stops += 1
    assert stops and whole.wasted.tasks and resumed.model_sha256 == whole.model_sha256
    for name in ("ledger.csv", "rounds.csv"):
        assert (tmp_path / "broken" / name).read_text() == (tmp_path / "whole" / name).read_text()


@pytest.mark.parametrize(
    ("settings", "policy", "cause"),
    [
        ({"fleet.dropout": 1}, DRY_RUN, "below 1"),
        ({"fleet.speed_spread": 0.5}, DRY_RUN, "from 1 to 1000"),
        ({"fleet.link": ["wifi", "lte"], "fleet.up_mbps": "phones"}, DRY_RUN, "same number"),
        ({"fleet.link": ["wifi", "savazzi-lte"]}, DRY_RUN, "mixes measured links"),
        ({"fleet.battery_share": 0.1, "fleet.profiles": "raspberry-pi-4"}, DRY_RUN, "with a battery"),
        ({"selection.extra": 5}, DRY_RUN, "make 7, but fleet.devices is 6"),
        ({"selection.extra": 1, "mode": "cfa"}, DRY_RUN, "cannot close a round"),
        ({"fleet.up_mbps": 2}, RUN, "loopback"),
        ({"fleet.dropout": 0.1, "fleet.meter": "cpu-time"}, RUN, "cannot measure"),
        ({"fleet.dropout": 0.1}, TESTBED, "for simulated devices"),
    ],
)
def test_what_cannot_work_is_refused(settings, policy, cause):
    with pytest.raises(Refused, match=cause):
        prepare(tiny(settings), policy)


@pytest.mark.parametrize(
    "settings",
    [
        {"fleet.up_mbps": 0.01},
        {"fleet.up_mbps": 0.01, "mode": "fa"},
        {"fleet.up_mbps": 0.01, "mode": "cfa"},
        {"fleet.up_mbps": [0.01, 10], "mode": "fedbuff"},
        {"fleet.round_trip_ms": 60_000},
    ],
    ids=str,
)
def test_a_budget_holds_although_devices_report_their_waiting_late(tmp_path, settings):
    base = {"fleet.devices": 12, "selection.strategy": "random", "rounds": 200, "stop.grams": 0.6}
    summary, _, _ = dry_run(tmp_path, base | settings)
    assert 0.2 < summary.grams["total"] <= 0.6 and summary.rounds < 200


def test_a_battery_that_cannot_run_low_changes_nothing(tmp_path):
    settings = {"fleet.link": "lte", "rounds": 12}
    plain, limited = (
        dry_run(tmp_path / str(n), settings | more)[0] for n, more in enumerate(({}, {"fleet.battery_share": 1}))
    )
    assert limited.grams == plain.grams and limited.notes == plain.notes


def test_an_empty_phone_sleeps_until_its_next_charge(tmp_path):
    settings = {
        "fleet.link": "lte",
        "fleet.profiles": "pixel-5",
        "fleet.battery_share": 0.0008,
        "fleet.recharge": "100d",
    }
    summary, _, ledger = dry_run(tmp_path, settings | {"rounds": 30, "selection.min_selections": 0})
    connections = Counter(entry.device for entry in ledger if entry.detail == "connection")
    assert 0 < sum(summary.selections.values()) < 20 and max(connections.values()) < 10


def test_devices_that_stay_awake_wait_only_while_rounds_last(tmp_path):
    settings = {"mode": "fa", "fleet.strict_windows": True, "fleet.up_mbps": [0.001, 10]}
    summary, _, ledger = dry_run(tmp_path, settings)
    assert sum(entry.seconds for entry in ledger if entry.detail == "waiting") < 2 * 6 * summary.rounds_seconds


def test_a_window_ends_a_split_training_in_the_middle_of_its_exchange(tmp_path):
    settings = {"mode": "split", "split.cut": 2, "fleet.strict_windows": True, "fleet.up_mbps": [0.002, 10]}
    summary, rounds, _ = dry_run(tmp_path, settings | {"data.samples_per_device": 400, "training.epochs": 5})
    assert summary.wasted.tasks and 1800 < max(float(row["seconds"]) for row in rounds) < 3600


def test_a_round_that_outlasts_the_clocks_is_flagged_and_counted_whole_at_the_wall(tmp_path):
    summary, _, _ = dry_run(tmp_path, {"clock.round": "1m", "fleet.window_hours": 24, "fleet.link": "nb-iot"})
    assert summary.flagged_rounds["long"] == summary.rounds
    assert summary.wall.seconds == pytest.approx(summary.rounds_seconds)


def test_a_trace_that_counts_from_one_loses_no_device(tmp_path):
    rows = (f"Device-{n},2024-01-01T00:00Z,2024-02-01T00:00Z" for n in range(1, 7))
    (trace := tmp_path / "trace.csv").write_text("\n".join(["device,start,end", *rows]))
    summary, _, _ = dry_run(tmp_path / "run", {"fleet.availability": str(trace)})
    assert min(summary.selections.values()) > 0
    assert "The availability trace has 6 device(s), which are dealt in turn to the fleet's 6." in summary.notes


def test_the_rounds_hold_the_grams_of_devices_that_wake_long_after_an_early_stop(tmp_path):
    result = lowtide.replay(None, {"stop.grams": 0.02}, out=tmp_path, train=False)
    assert max(entry.round for entry in result.ledger()) > result.summary.rounds
    with (tmp_path / "rounds.csv").open() as file:
        grams = math.fsum(float(row["grams_total"]) for row in csv.DictReader(file))
    assert grams == pytest.approx(result.summary.grams["total"])


def test_no_second_of_a_training_is_also_counted_as_idle(tmp_path):
    def seconds(mode):
        settings = {"mode": mode, "rounds": 3, "fleet.link": "savazzi-wifi"}
        found = {"training": Counter(), "idle": Counter()}
        for entry in lowtide.replay(None, settings, out=tmp_path / mode, train=False).ledger():
            found.get(entry.activity, Counter())[entry.device] += entry.seconds
        return found["training"], found["idle"]

    training, idle = seconds("fa")  # all are awake for the same time, however quick and whether selected or not
    assert max(training.values()) > 2 * min(training.values())
    assert max((training + idle).values()) == pytest.approx(min((training + idle).values()), abs=0.01)
    training, idle = seconds("cfa")  # each sleeps as soon as it has trained
    assert idle.total() < 0.05 * training.total()
