from dataclasses import replace

import pytest

from lowtide_core.accounting.cost import Cost, TrainingStep, WorkSize
from lowtide_core.errors import Refused
from lowtide_profiles.library import load_profile, save_profile
from lowtide_profiles.making import added_to_file, make_profile
from tests.support import read_csv, run_tiny

PIXEL = load_profile("pixel-5")
W1 = WorkSize("fashion-mnist", "mlp", 199_210, 600, 5, 10, TrainingStep(439_600, 0, 199_210))
WHOLE = WorkSize("custom", "custom", 10**7, 100, 1, 10, TrainingStep(3 * 10**7))  # ten steps of 3e8
HEAD = replace(WHOLE, step=TrainingStep(10**7, frozen=True))


def recorded(joules_by_size, **changes):
    readings = {size: [Cost(joules, 1.0, "measured", "test")] for size, joules in joules_by_size.items()}
    return replace(make_profile("bench", "A test.", readings, None), **changes)


def priced(profile, size):
    cost = profile.cost(size)
    return pytest.approx(cost.joules), cost.source


def test_operations_are_those_of_every_forward_and_backward_pass():
    size = WorkSize("d", "m", 100, samples=25, epochs=2, batch_size=10, step=TrainingStep(250, 1000, 77))
    assert size.operations == 50 * 250 + 6 * 1000
    assert replace(size, forward_passes=2).operations == 50 * 250 + 6 * 1000 + 50 * 100
    assert size.forward_only(7).operations == 700
    assert replace(size, step=None).operations == 50 * 300


def test_a_tenth_of_a_recording_is_fixed_unless_the_profile_says_otherwise():
    one_epoch = replace(W1, epochs=1)
    assert priced(PIXEL, W1) == (4.332852, "replayed")
    assert priced(PIXEL, one_epoch) == (4.332852 * (0.1 + 0.9 / 5), "modelled")
    assert priced(replace(PIXEL, fixed_share=0.0), one_epoch) == (4.332852 / 5, "modelled")


def test_a_fit_that_finds_no_fixed_cost_is_saved_as_none(tmp_path):
    save_profile(recorded({WHOLE: 0.9, replace(WHOLE, samples=200): 2.0}), tmp_path / "p.toml")
    assert priced(load_profile(str(tmp_path / "p.toml")), replace(WHOLE, samples=10)) == (0.09, "modelled")


def test_one_recording_is_scaled_with_the_default_overhead_of_a_step():
    profile = recorded({WHOLE: 40.0}, fixed_share=0.0)  # 1 J for 1e8, be it work or overhead
    assert priced(profile, replace(WHOLE, batch_size=50)) == (30 + 2, "modelled")
    assert priced(profile, replace(WHOLE, batch_size=30)) == (30 + 4, "modelled")
    assert priced(profile, replace(WHOLE, step=TrainingStep(3 * 10**7, 0, 10**7))) == (30 + 10 + 1, "modelled")
    assert priced(profile, WHOLE.forward_only(100)) == (10 + 10 / 3, "modelled")


def test_two_sizes_of_step_give_the_devices_own_overhead():
    profile = recorded({WHOLE: 30 + 50.0, replace(WHOLE, batch_size=50): 30 + 10.0}, fixed_share=0.0)  # 5 J a step
    assert priced(profile, replace(WHOLE, batch_size=1)) == (30 + 500, "modelled")


@pytest.mark.parametrize("step", [WHOLE.step, None], ids=["counted", "not counted"])
def test_the_head_alone_is_not_replayed_from_the_whole_model(step):
    profile = recorded({replace(WHOLE, step=step): 40.0}, fixed_share=0.0)
    assert priced(profile, WHOLE) == (40, "replayed")
    assert priced(profile, HEAD) == (10 + 10, "modelled")


def test_a_profile_holds_the_head_beside_the_whole_and_renews_an_uncounted_recording(tmp_path):
    path = tmp_path / "p.toml"
    save_profile(recorded({replace(WHOLE, step=None): 99.0}), path)
    for new in ({HEAD: 17.0}, {WHOLE: 40.0}):
        save_profile(added_to_file(recorded(new), path), path)
    profile = load_profile(str(path))
    assert [priced(profile, HEAD), priced(profile, WHOLE)] == [(17, "replayed"), (40, "replayed")]
    assert len(profile.workloads) == 2
    path.write_text(path.read_text().replace("sample_macs = 10000000", "sample_macs = 0"))
    with pytest.raises(Refused, match="sample_macs must be above 0"):
        load_profile(str(path))


LSTM = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(28, 64, batch_first=True).requires_grad_({trains}), nn.Linear(64, 10)

    def forward(self, x):
        return self.out(self.rnn(x[:, 0])[0][:, -1])
"""


@pytest.mark.parametrize(("trains", "source"), [(True, "replayed"), (False, "modelled")])
def test_a_run_finds_release_0_1_0s_recording_of_its_model_and_names_a_frozen_base(tmp_path, trains, source):
    (tmp_path / "model.py").write_text(LSTM.format(trains=trains))
    # That release counted this LSTM's parameters, not its operations.
    save_profile(recorded({WorkSize("sample", "custom", 24_714, 40, 1, 10): 3.0}), tmp_path / "p.toml")
    settings = {"model.name": f"{tmp_path / 'model.py'}:Net", "fleet.profiles": [str(tmp_path / "p.toml")]}
    run_tiny(tmp_path / "run", settings, "dry-run")
    rows = [row for row in read_csv(tmp_path / "run/ledger.csv") if row["activity"] == "training"]
    assert {(row["source"], float(row["joules"]) < 3) for row in rows} == {(source, not trains)}
    note = "frozen parameters (0.096 MB) are taken to be installed"  # 24,064 of four bytes
    assert (note in (tmp_path / "run/experiment.json").read_text()) == (not trains)
