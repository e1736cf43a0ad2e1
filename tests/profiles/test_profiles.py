from dataclasses import replace

import pytest

from lowtide_core.accounting.cost import Cost, WorkSize
from lowtide_core.errors import Refused
from lowtide_profiles.cuts import CutRecording
from lowtide_profiles.library import built_in_profiles, load_profile, save_profile
from lowtide_profiles.making import added_to_file, make_profile

W1 = WorkSize("fashion-mnist", "mlp", 199_210, 600, 5, 10)
TYPED = """\
format = 1
name = "bench"
source = "A USB meter."
covers = "the board"
active_watts = 5
idle_watts = 2

[[workloads]]
dataset = "mnist"
model = "mlp"
macs = 199210
samples = 600
epochs = 5
batch_size = 10
joules = 12.5
"""


def made(covers="the board", work_size=W1):
    """2 J a round and 0.01 J a sample, read 10% low, right, and 10% high."""
    readings = {
        replace(work_size, samples=samples): [
            Cost((2 + 0.01 * samples) * error, samples / 100, "measured", "test", covers) for error in (0.9, 1, 1.1)
        ]
        for samples in (100, 200, 600)
    }
    return make_profile("bench", "A test.", readings, 0.5)


def test_a_recorded_workload_costs_the_papers_charge_times_its_voltage():
    cost = load_profile("pixel-5").cost(W1)
    assert (cost.joules, cost.source) == (pytest.approx(0.311 * 3.87 * 3.6), "replayed")


def test_readings_give_a_mean_a_spread_and_the_fixed_cost_of_a_round():
    profile = made()
    assert [(each.joules, each.spread, each.repeats) for each in profile.workloads] == [(j, 0.1, 3) for j in (3, 4, 8)]
    assert (profile.fixed_joules, profile.idle_watts) == (2, 0.5)
    for samples in (10, 300, 6000):
        cost = profile.cost(replace(W1, samples=samples))
        assert (cost.joules, cost.source) == (pytest.approx(2 + 0.01 * samples), "modelled")


@pytest.mark.parametrize("name", built_in_profiles())
def test_a_saved_profile_loads_as_it_was(tmp_path, name):
    cuts = (CutRecording("mlp", 199_210, 10, 1, "device", 0.25),)
    profile = replace(load_profile(name), name='a "quoted"\\\nname', cuts=cuts)
    save_profile(profile, tmp_path / "new folder/p.toml")
    assert load_profile(str(tmp_path / "new folder/p.toml")) == profile


def test_new_figures_are_added_to_a_profile_unless_they_cover_something_else(tmp_path):
    save_profile(made(), tmp_path / "p.toml")
    assert added_to_file(made(), tmp_path / "p.toml") == made()
    assert len(added_to_file(made(work_size=replace(W1, model="cnn")), tmp_path / "p.toml").workloads) == 6
    with pytest.raises(Refused, match="cannot be mixed"):
        added_to_file(made(covers="one app"), tmp_path / "p.toml")


def test_a_profile_saved_on_windows_loads(tmp_path):
    (tmp_path / "p.toml").write_bytes(TYPED.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_profile(str(tmp_path / "p.toml")).workloads[0].joules == 12.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("joules = 12.5", "joule = 12.5", r"Unknown key 'workloads.1..joule'. Did you mean 'workloads.1..joules'"),
        ("joules = 12.5", 'joules = "12,5"', "joules is .12,5., but should be a number"),
        ("joules = 12.5", "joules = 12,5", "line 15"),
        ("joules = 12.5", "joules = nan", "joules is NaN, but should be a number"),
        ("joules = 12.5", "joules = -1", "joules must be above 0"),
        ("joules = 12.5", "mah = 1", "need volts"),
        ("[[workloads]]", "[workloads]", r"head each entry \[\[workloads\]\]"),
        ("active_watts = 5", "", "'active_watts' is missing"),
        ("active_watts = 5", "active_watts = 0", "active_watts must be above 0"),
        ("idle_watts = 2", "idle_watts = 2\nvolts = 3850", "in V"),
        ("format = 1", "format = 2\nnew = 1", "has format 2"),
    ],
)
def test_a_mistyped_profile_is_refused_by_its_key(tmp_path, old, new, message):
    (tmp_path / "p.toml").write_text(TYPED.replace(old, new))
    with pytest.raises(Refused, match=message):
        load_profile(str(tmp_path / "p.toml"))
