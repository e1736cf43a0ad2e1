"""The physical accounting, against figures worked out by hand."""

import functools
import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

import lowtide
from device_agent.energy.intervals import CounterReading, Interval, shares_of
from device_agent.meters.support.counter import Count
from lowtide_coordinator.accounting.overheads import overheads
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.accounting import units
from lowtide_core.accounting.coefficients import load_coefficients
from lowtide_core.accounting.ledger import Entry
from lowtide_core.accounting.power import DevicePower
from lowtide_core.errors import Refused
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.policy import DRY_RUN
from lowtide_profiles.links import load_link
from tests.support import ROOT, run_tiny, tiny
from tests.support.simulation import DEVICES, ROUNDS, SCENARIOS, Faults, World

PHONE = DevicePower.typical("phone", load_coefficients())
W1 = {"rounds": 100, "fleet.devices": 100, "selection.per_round": 10, "data.dataset": "mnist", "training.epochs": 5}
W1 |= {"data.samples_per_device": 600}


def turn(link_name, training_joules):
    link = load_link(link_name)
    sent = {"upload": 797_247, "download": 797_275}
    joules = {"training": training_joules, "wake": link.connection_joules}
    joules |= {way: link.joules(way, size, pue=1.5) for way, size in sent.items()}
    rows = [Entry(0, a, joules=j, grams=units.grams(j, 500), bytes=sent.get(a, 0)) for a, j in joules.items()]
    rows += list(overheads(rows, "phone", link, PHONE))
    return sum(row.joules for row in rows), sum(row.grams for row in rows)


def test_a_turn_on_wifi_and_its_traffic_on_lte():
    assert turn("wifi", 4.332852) == pytest.approx((7.783, 1.081e-3), rel=2e-4)
    assert turn("lte", 0.0)[0] == pytest.approx(38.27, rel=2e-4)


def test_a_message_between_peers_pays_for_both_legs():
    assert load_link("wifi").whole_joules("peer", 1e6, pue=1.5) == pytest.approx(0.5 + 0.16 + 2 * 0.4)


def test_a_wake_lock_is_extra_for_every_second(tmp_path):
    settings = {"fleet.grids": 500}
    free, held = (run_tiny(tmp_path / str(x), settings | {"fleet.wake_lock": x}, "dry-run") for x in (False, True))
    assert (held.grams["total"] - free.grams["total"]) / (6 * 4) == pytest.approx(1.44, rel=1e-4)
    assert (held.wall.joules - free.wall.joules) / (6 * 4) == pytest.approx(10_368, rel=1e-4)


def test_a_hundred_phones_for_a_hundred_days(tmp_path):
    summary = run_tiny(tmp_path, W1, "dry-run")
    assert summary.grams["total"] == pytest.approx(1.53, rel=0.03)
    assert summary.grams["communication"] / summary.grams["total"] == pytest.approx(0.12, abs=0.02)
    assert summary.grams_range == pytest.approx([1.4, 2.2], rel=0.06)
    assert summary.wall.joules / 3.6e6 == pytest.approx(76.8, rel=1e-3)
    assert summary.embodied_grams == pytest.approx(1.85, rel=0.02)
    assert summary.wall.embodied_grams == pytest.approx(511_000, rel=0.01)


def test_back_to_back_the_hardware_is_on_only_while_rounds_work(tmp_path):
    summary = run_tiny(tmp_path, {"clock.back_to_back": True}, "dry-run")
    trainings = [entry for entry in lowtide.read(tmp_path).ledger() if entry.activity == "training"]
    slowest = sum(max(entry.seconds for entry in trainings if entry.round == number) for number in range(4))
    transfers_s = 199_210 * 32e-6 * (1 / 27 + 1 / 35) + 3 * 0.02
    assert summary.wall.seconds == pytest.approx(slowest + 4 * (1 + transfers_s), rel=0.02)


@pytest.mark.parametrize(("given", "up_kbps"), [({}, 28), ({"coefficients.nb-iot_up_mbps": 0.02}, 20)])
def test_back_to_back_a_round_lasts_as_long_as_its_link_needs(tmp_path, given, up_kbps):
    summary = run_tiny(tmp_path, {"clock.back_to_back": True, "fleet.link": "nb-iot"} | given, "dry-run")
    model_kbit = 199_210 * 32 / 1000
    assert summary.wall.seconds == pytest.approx(4 * (model_kbit / up_kbps + model_kbit / 60 + 3 * 1.5 + 1), rel=0.01)


def test_phi_and_beta_count_as_set_also_at_the_papers_values():
    def costs(settings):
        resolved = prepare(tiny({"fleet.profiles": "pixel-5", "server.pue": 1} | settings), DRY_RUN)
        device_joules = resolved.profiles[0].cost(resolved.workload.work_size(40)).joules
        return resolved.server_training(40).joules / device_joules, resolved.server_round(40).joules / device_joules

    assert costs({"server.phi": 0.22, "server.beta": 0.05}) == pytest.approx((1 / 0.22, 0.05 / 0.22))
    assert costs({})[0] < 0.5 / 0.22


def test_an_hour_of_meter_readings_leaves_its_remainder_unattributed():
    hour = Interval(
        CounterReading(Count(0), 0, 0), CounterReading(Count(3600, 12_000, 12_000), traffic_joules=50, work_joules=1000)
    )
    shares = {share.activity: share.joules for share in shares_of(hour, 3.0, PHONE) if share.joules}
    assert shares == {"idle": 10_800, "unattributed": 150}


def test_a_private_device_is_counted_as_the_hardware_that_it_is(tmp_path):
    settings = {"fleet.share_details": False, "fleet.wake_lock": True, "fleet.profiles": ["pixel-5", "raspberry-pi-4"]}
    world = World(tmp_path, settings=settings | {"fleet.profiles": tuple(settings["fleet.profiles"])})
    world.resolved = replace(world.resolved, profiles=world.resolved.profiles[:1])  # the coordinator expects phones
    rest = [entry for entry in world.start().run().store.ledger() if entry.round == 1 and not entry.device]
    found = {(entry.activity, entry.meter, entry.detail) for entry in rest if entry.activity in ("idle", "wake")}
    assert found == {("idle", "pi", "3 device(s)"), ("idle", "phone", "3 device(s)"), ("wake", "phone", "3 device(s)")}


def test_a_pi_is_never_taken_to_be_asleep(tmp_path):
    summary = run_tiny(tmp_path, {"fleet.profiles": "raspberry-pi-4"}, "dry-run")
    assert summary.hindsight <= summary.grams["training"] * (1 + 1e-5)  # both are above idle
    rest = [entry for entry in lowtide.read(tmp_path).ledger() if entry.activity in ("idle", "sleep")]
    assert {entry.activity for entry in rest} == {"idle"}
    assert 2 < sum(entry.joules for entry in rest) / (6 * 4 * 86_400) < 4


@pytest.mark.parametrize("seed", range(2 * len(SCENARIOS)))
def test_each_second_of_each_device_is_counted_once_whatever_the_faults(tmp_path, seed):
    mode, strategy = SCENARIOS[seed % len(SCENARIOS)]
    settings = {"timing.join": "1d"}
    faults = Faults.drawn(random.Random(seed))
    world = World(tmp_path, mode, strategy, replace(faults, crashes=0), seed, settings)
    world.start().run(until=lambda: world.round > 0)  # a device's rest counts from when it joins
    for _ in range(faults.crashes):
        name, downtime_s = world.rng.choice(list(world.nodes)), world.rng.uniform(0, faults.downtime_s)
        world.bus.at(world.bus.now + world.rng.uniform(0, 60), functools.partial(world.crash, name, downtime_s))
    up, lives = [(world.bus.now, True)], set()

    def note_whether_the_coordinator_is_up():
        up.append((world.bus.now, world.nodes[COORDINATOR].alive))
        lives.add(world.nodes[COORDINATOR])
        return world.round == ROUNDS

    world.run(until=note_whether_the_coordinator_is_up).run()
    up_s = sum(end - start for (start, alive), (end, _) in itertools.pairwise(up) if alive)
    billed_s = sum(record.seconds for record in world.store.rounds()[1:])
    assert up_s - 5 * (len(lives) - 1) - 1e-6 <= billed_s <= up_s + 1e-6  # its time is saved every 5 s
    rest, clock = Counter(), Counter()
    for entry in world.store.ledger():
        rest[entry.round] += entry.seconds * (entry.activity in ("idle", "sleep"))
        clock[entry.round] += entry.seconds * (entry.activity == "infrastructure")
    lasted = {record.round: record.seconds for record in world.store.rounds()}
    assert len(lasted) == ROUNDS and dict(clock) == pytest.approx(lasted)
    assert dict(rest) == pytest.approx({number: DEVICES * seconds for number, seconds in lasted.items()})


def test_a_coefficient_that_is_set_moves_the_total_and_narrows_the_range(tmp_path):
    usual = run_tiny(tmp_path / "usual", {}, "dry-run")
    certain = {f"coefficients.{name}": [each.central] * 3 for name, each in load_coefficients().items()}
    narrow = run_tiny(tmp_path / "narrow", certain, "dry-run")
    assert usual.grams_range[0] < usual.grams["total"] < usual.grams_range[1]
    assert narrow.grams_range == pytest.approx([narrow.grams["total"]] * 2)
    doubled = run_tiny(tmp_path / "doubled", {"coefficients.wifi_up": 1}, "dry-run")
    assert doubled.grams["upload"] == pytest.approx(2 * usual.grams["upload"], rel=1e-3)


def test_a_rest_power_that_is_set_overrules_the_profiles(tmp_path):
    summary = run_tiny(tmp_path, {"fleet.profiles": "raspberry-pi-4", "coefficients.pi_rest_watts": 1}, "dry-run")
    assert summary.wall.joules / summary.wall.seconds == pytest.approx(6 * 1 + 15, rel=1e-3)


def test_the_summary_says_when_rows_are_not_on_their_devices_grid(tmp_path):
    for shared in (False, True):
        notes = run_tiny(tmp_path / str(shared), {"fleet.share_details": shared}, "dry-run").notes
        assert any("coordinator's grid" in note for note in notes) != shared


def test_the_worlds_mean_grid_widens_the_range(tmp_path):
    guessed, known = (run_tiny(tmp_path / str(g), {"fleet.grids": g}, "dry-run") for g in ("world", 458))
    assert math.isclose(guessed.grams["total"], known.grams["total"], rel_tol=1e-3)
    assert guessed.grams_range[0] < known.grams_range[0] / 5 and guessed.grams_range[1] > known.grams_range[1]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("wifi_upp", 1, "Did you mean 'wifi_up'"),
        ("wifi_up", [3, 2, 1], "low, central, high"),
        ("wifi_up", 0, "above 0"),
        ("phone_efficiency", 75, "1 at most"),
    ],
)
def test_a_bad_coefficient_is_refused_with_its_cause(name, value, cause):
    with pytest.raises(Refused, match=cause):
        tiny({f"coefficients.{name}": value})


def test_the_manual_gives_every_coefficient_as_it_is():
    page = (ROOT / "docs/reference/coefficients.md").read_text(encoding="utf-8")
    for name, each in load_coefficients().items():
        assert f"| `{name}` | {each.central:g} | {each.low:g} to {each.high:g} | {each.source} |" in page
