"""The devices behind the rounds' flags, each with the cause."""

from lowtide import formats, wording
from lowtide.report.section import Cell, Column, ReportTable, Section
from lowtide.report.study import Study
from lowtide_coordinator.storage.flags import MAX_NAMED
from lowtide_coordinator.storage.summary.trouble import Problem


def section(study: Study) -> Section:
    rows: list[list[Cell]] = [
        [*variant.values, *[run.setting("seed")] * study.compared, each.device, *_cells(each)]
        for variant in study.variants
        for run in variant.runs
        for each in run.summary.problems
    ]
    labels = [*study.key_columns, *[Column("seed", "Seed", str)] * study.compared, Column("device", "Device")]
    columns = [
        *labels,
        Column("cause", "Latest cause"),
        Column("rounds", "Rounds", formats.count),
        Column("first", "First", formats.count),
        Column("last", "Last", formats.count),
        Column("effect", "Each of those rounds"),
        Column("flag", "Flag in rounds.csv"),
    ]
    caption = f"A round records up to {MAX_NAMED} devices under each flag."
    table = ReportTable("trouble", "Devices and causes", columns, rows, caption, labels=len(labels))
    return Section("Trouble", tables=[table] if rows else [])


def _cells(problem: Problem) -> list[Cell]:
    rounds = problem.rounds, problem.first_round + 1, problem.last_round + 1
    return [problem.cause, *rounds, wording.flag_in_words(problem.flag), problem.flag]
