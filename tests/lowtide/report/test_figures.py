"""What the plots and tables say, on runs small enough to work out by hand."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from matplotlib.figure import Figure

from lowtide import formats
from lowtide.comparison.outcome import Spread
from lowtide.comparison.target import ChosenTarget, Target
from lowtide.report import drawing, tables
from lowtide.report.contents import sections
from lowtide.report.run import Device, GridHours, Trainings, read_run
from lowtide.report.section import Column, ReportTable
from lowtide.report.sections import grid, learning, participation
from lowtide.report.sections.overview import summarise_study
from lowtide.report.study import Study, Variant
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.summary import Stage
from lowtide_coordinator.storage.summary.scores import Score

MIDNIGHT = datetime(2024, 1, 2, tzinfo=UTC).timestamp()


@pytest.fixture(scope="module")
def run(finished):
    return read_run(finished)


def scoring(run, accuracies, grams_a_round, **summary):
    rounds = [RoundRecord(n, (), 0, 0.0, 0.0, 0.0, score) for n, score in enumerate(accuracies)]
    spent = grams_a_round * np.arange(1.0, len(rounds) + 1)
    best = max(filter(None, accuracies))
    summary = replace(run.summary, best_accuracy=best, best_score=best, **summary)
    rounds = [replace(round, seconds=5.0) for round in rounds]
    return replace(run, rounds=rounds, grams_so_far=spent, training_grams_so_far=spent / 10, summary=summary)


def with_trainings(run, hours, rows, round="1d", zone="UTC"):
    """Each row is a training's round, device, grams and joules."""
    details = run.devices[0].details
    devices = [Device(f"d{n}", 0, own and replace(details, hours=own, timezone=zone)) for n, own in enumerate(hours)]
    experiment = run.description.experiment | {"clock": {"round": round}}
    description = replace(run.description, experiment=experiment, clock_start=MIDNIGHT)
    trainings = Trainings(*map(np.array, zip(*rows, strict=True)))
    return replace(run, description=description, devices=devices, trainings=trainings)


def comparing(**variants):
    return Study("study", True, ("key",), [Variant((name,), runs) for name, runs in variants.items()], [], 0)


def first_axes(plot):
    plot.draw(figure := Figure(layout="constrained"))
    return figure.axes[0]


def test_carbon_to_an_accuracy_counts_the_round_that_first_reached_it(run):
    run = scoring(run, [0.2, None, 0.6, 0.5, 0.7], 2.0)
    assert learning.reached(run, Target(Score(), 0.6)) == learning.Reached(3, 6.0, 0.6, 15.0)
    assert learning.reached(run, Target(Score(), 0.71)) is None


def test_the_targets_hold_the_highest_percent_that_the_competitive_variants_reached_or_the_chosen_one(run):
    study = comparing(**{name: [scoring(run, [best], 1)] for name, best in (("a", 0.09), ("b", 0.58), ("c", 0.62))})
    assert [target.value for target in learning.targets(study)] == [0.5, 0.55, 0.58, 0.6]
    plot = learning.section(replace(study, chosen_target=ChosenTarget(0.605, True))).plots[-1]
    assert plot.title == "Carbon to reach 60.5%"
    assert [text.get_text().split() for text in first_axes(plot).texts] == [["not", "reached"]] * 2 + [["1.00", "g"]]


def test_every_plot_counts_rounds_from_one_as_the_tables_do(run):
    plots = [plot for section in sections(Study("", False, (), [Variant((), [run])], [], 1)) for plot in section.plots]
    by_round = [axes for axes in map(first_axes, plots) if axes.get_xlabel() == "Round"]
    assert len(by_round) == 4
    for axes in by_round:
        assert all(list(line.get_xdata()) == [1, 2, 3, 4] for line in axes.lines)
        assert sum(axes.get_xlim()) / 2 == pytest.approx(2.5)


def test_a_mean_of_only_some_seeds_says_of_how_many(run):
    study = comparing(a=[scoring(run, [0.3, 0.9], 1), scoring(run, [0.3, 0.4], 1)])
    assert learning.section(study).tables[0].rows[-1][:5] == [0.9, "a", "1 of 2", Spread(2, None), Spread(2, None)]


def test_a_line_is_the_mean_of_its_seeds_even_if_one_stopped_early(run):
    study = comparing(a=[scoring(run, [0.2, 0.6, 0.5], 1), scoring(run, [0.4, 0.8], 2)])
    (line,) = first_axes(learning.section(study).plots[0]).lines
    assert line.get_xydata() == pytest.approx(np.array([[1.5, 0.3], [3, 0.7], [3.5, 0.7]]))


def test_an_earlier_stages_best_does_not_hide_a_later_stages_fall(run):
    stages = [Stage(0, 1, 0.9, 0.1, 1.0, 0.9), Stage(1, 2, 0.4, 0.2, 2.0, 0.4)]
    section = learning.section(comparing(a=[scoring(run, [0.9, None, 0.4], 1, stages=stages)]))
    assert list(first_axes(section.plots[0]).lines[0].get_ydata()) == [0.9, 0.9, 0.4]
    assert section.tables[1].rows[1][:4] == ["a", 2, Spread(2, None), Spread(0.4, None)]


@pytest.mark.parametrize(("grams", "scale"), [(1.5, "linear"), (5, "log")])
def test_the_carbon_axis_is_logarithmic_when_totals_differ_severalfold(run, grams, scale):
    study = comparing(a=[scoring(run, [0.2, 0.6], 1)], b=[scoring(run, [0.2, 0.6], grams)])
    assert first_axes(learning.section(study).plots[0]).get_xscale() == scale


@pytest.mark.parametrize(("trainings", "index"), [([3, 3, 3], 1), ([5, 0, 0, 0], 1 / 4), ([1, 2, 3], 6 / 7)])
def test_fairness_is_jains_index(run, trainings, index):
    devices = [Device(f"d{n}", times, None) for n, times in enumerate(trainings)]
    assert participation.fairness(replace(run, devices=devices)) == pytest.approx(index)


def test_the_heat_map_has_the_cleanest_device_on_top(run):
    run = with_trainings(scoring(run, [0.1] * 2, 1), [None] * 3, [(0, 0, 9.0, 1.0), (1, 2, 1.0, 1.0)])
    assert participation.heat_map(run).tolist() == [[0, 1], [1, 0], [0, 0]]


def test_a_large_heat_map_is_pooled_and_loses_no_training(run):
    rows = [(round, device, 1.0, 1.0) for round in range(720) for device in range(round % 100, 1000, 100)]
    shares = participation.heat_map(with_trainings(scoring(run, [0.1] * 720, 1), [None] * 1000, rows))
    assert shares.shape == (200, 360) and shares.mean() == pytest.approx(1 / 100)


def test_the_intensity_paid_is_weighted_by_energy_and_leaves_out_private_devices(run):
    rows = [(0, 0, 100.0, 3.6e6), (0, 1, 1500.0, 3 * 3.6e6), (0, 2, 7.0, np.nan), (1, 2, 7.0, np.nan)]
    paid = grid.paid_intensity(with_trainings(run, [None] * 3, rows))
    assert paid[0] == pytest.approx(400) and np.isnan(paid[1:]).all()


def test_a_training_is_spread_over_its_devices_window(run):
    rows = [(0, 0, 1.0, 1.0), (1, 0, 1.0, 1.0), (1, 1, 1.0, 1.0), (1, 2, 1.0, 1.0)]
    chosen = grid.chosen_hours(with_trainings(run, [(3,), (12, 13), None], rows))
    assert {hour: times for hour, times in enumerate(chosen) if times} == {3: 2, 12: 0.5, 13: 0.5}


def test_a_short_round_chooses_only_its_own_local_hours(run):
    run = with_trainings(run, [tuple(range(24))], [(1, 0, 1.0, 1.0)], round="2h", zone="Asia/Tokyo")
    assert np.flatnonzero(grid.chosen_hours(run)).tolist() == [11, 12]


def test_the_grids_curve_is_in_the_devices_local_time(run):
    hours = GridHours(MIDNIGHT + 3600 * (np.arange(96) + 0.5), 3600, np.tile([50.0] + [500.0] * 23, 4))
    run = with_trainings(run, [(3,)], [(0, 0, 1.0, 1.0)], zone="Asia/Tokyo")
    run = replace(run, grids={run.devices[0].details.grid: hours})
    by_round, by_hour = map(first_axes, grid.section(comparing(a=[run])).plots)
    assert set(by_round.collections[0].get_paths()[0].vertices[:, 1]) == {50, 500}
    assert np.argmin(by_hour.lines[0].get_ydata()) == 9


def test_many_variants_are_told_apart_by_strategy_within_each_other_setting(run):
    variants = [Variant((labels, name), [run]) for labels in ("2", "6") for name in ("random", "oort", "cefl")]
    panels = Study("", True, ("data.labels_per_device", "selection.strategy"), variants, [], 0).panels()
    assert [panel.label for panel in panels] == ["labels_per_device = 2", "labels_per_device = 6"]
    for panel in panels:
        assert [(line.label, line.colour) for line in panel.lines] == [("random", "C0"), ("oort", "C1"), ("cefl", "C2")]


def test_a_caveat_names_the_variant_that_it_belongs_to(run):
    noted = replace(run, summary=replace(run.summary, notes=["A reconstruction."]))
    assert "A reconstruction. (Applies to: cefl.)" in summarise_study(comparing(cefl=[noted], random=[run])).notes


@pytest.mark.filterwarnings("error::UserWarning")
def test_any_name_can_be_drawn(run, hostile):
    study = comparing(**{hostile: [run], "_" + "手机" * 100: [run]})
    plots = [plot for section in sections(study) for plot in section.plots]
    assert len(first_axes(plots[0]).figure.legends[0].texts) == 2
    for plot in plots[0], plots[3]:
        assert drawing.draw(plot, with_pdf=True)[1].startswith(b"%PDF")


def test_two_workers_draw_the_files_that_one_does(run):
    plots = [plot for section in sections(comparing(one=[run])) for plot in section.plots][:2]
    alone, together = (drawing.plot_files(plots, with_pdf=False, workers=count) for count in (1, 2))
    assert together == alone
    assert len(set(alone.values())) == 2


def test_a_table_has_one_unit_on_the_page_and_grams_in_its_file():
    table = ReportTable("", "", [Column("name", "Name"), Column("grams", "Carbon", grams=True)], [])
    table = replace(table, rows=[["@a", Spread(0.0207, 0.00044)], ["b", Spread(0.000528, None)], ["c", None]])
    headings, rows = tables.lay_out(table)
    assert headings[1].text == "Carbon (mg)"
    assert [(row[1].text, row[1].deviation) for row in rows] == [("20.7", "0.4"), ("0.528", ""), ("\N{EN DASH}", "")]
    assert tables.as_csv(table).decode().split() == ["name,grams,grams_sd", "'@a,0.0207,0.00044", "b,0.000528,", "c,,"]


@pytest.mark.parametrize(
    ("value", "text"), [(0.0, "0"), (24.375, "24.4"), (0.99996, "1.00"), (1597.4, "1,597"), (-0.000123, "-0.000123")]
)
def test_numbers_have_three_significant_figures(value, text):
    assert formats.number(value) == text
