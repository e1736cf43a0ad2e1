from dataclasses import replace

import pytest

from lowtide_core.accounting.cost import Cost, TrainingStep, WorkSize
from lowtide_core.learning.split.cut import Cut
from lowtide_profiles.cuts import CutRecording, head_cost, tail_cost

WORK_SIZE = WorkSize("cifar10", "cnn", 1000, samples=50, epochs=2, batch_size=10)  # ten batches
WHOLE = Cost(100.0, 40.0, "replayed", "profile phone")
FIRST, LAST = Cut(1, 0.25, 1, 0, (4,)), Cut(2, 1.0, 2, 0, last=True)


def recorded(cut, side="device", **figures):
    return replace(CutRecording("cnn", 1000, 10, cut, side, seconds=1.0), **figures)


def head(*recordings, cut=FIRST):
    cost = head_cost(recordings, WORK_SIZE, cut, LAST, WHOLE)
    return pytest.approx(cost.joules), pytest.approx(cost.seconds), cost.source


def test_without_a_recording_a_half_is_modelled_from_its_multiply_accumulates():
    assert head() == (25, 10, "modelled")
    assert head(cut=LAST) == (100, 40, "replayed")
    assert tail_cost([], WORK_SIZE, FIRST, WHOLE, 1.5).joules == 75


def test_recorded_time_scales_the_profiles_energy():
    assert head(recorded(1, cpu_seconds=0.1), recorded(2, cpu_seconds=1.0)) == (10, 4, "modelled")
    assert head(recorded(1, seconds=0.5), recorded(2)) == (50, 20, "modelled")


def test_metered_batches_are_replayed():
    assert head(recorded(1, joules=0.7)) == (7, 10, "replayed")
    assert tail_cost([recorded(1, "server", joules=2.0)], WORK_SIZE, FIRST, WHOLE, 1.5).joules == 30


def test_the_nearest_batch_size_is_scaled_and_labelled_modelled():
    assert head(recorded(1, joules=2.0, batch_size=20), recorded(1, joules=1.0, batch_size=128)) == (10, 5, "modelled")


def test_another_models_recording_or_the_other_sides_is_not_used():
    assert head(recorded(1, joules=9.0, macs=2000), recorded(1, "server", joules=9.0)) == (25, 10, "modelled")


def test_a_recording_is_used_only_with_the_same_parameters_frozen():
    frozen = replace(WORK_SIZE, step=TrainingStep(1200, frozen=True))
    whole, partial = recorded(1, joules=9.0), recorded(1, joules=0.7, frozen_sample_macs=1200)
    assert head_cost([whole], frozen, FIRST, LAST, WHOLE).source == "modelled"
    assert head_cost([partial, whole], frozen, FIRST, LAST, WHOLE).joules == pytest.approx(7)
    assert head(partial) == (25, 10, "modelled")
