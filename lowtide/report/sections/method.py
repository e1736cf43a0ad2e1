"""What it takes to repeat a study: its settings, its inputs and the software."""

from collections.abc import Callable, Iterable, Iterator

from lowtide.comparison.grid import format_value
from lowtide.report.run import Run
from lowtide.report.section import Cell, Column, ReportTable, Section
from lowtide.report.study import Study


def section(study: Study) -> Section:
    if not study.runs:
        return Section("Method")
    caption = "Where runs differ, every value is listed." if study.compared else ""
    settings = _rows(study, _settings)
    columns = [Column("key", "Key"), Column("value", "Value")]
    tables = [
        ReportTable("settings", "Settings", columns, settings, caption, folded=True),
        ReportTable("versions", "Versions and hashes", columns, _rows(study, _versions), caption, folded=True),
    ]
    return Section("To repeat it", tables=tables)


def _rows(study: Study, facts: Callable[[Run], Iterable[tuple[str, str]]]) -> list[list[Cell]]:
    found: dict[str, dict[str, None]] = {}
    for key, value in (fact for run in study.runs for fact in facts(run)):
        found.setdefault(key, {})[value] = None
    return [[key, " | ".join(values)] for key, values in found.items() if list(values) != ["null"]]


def _settings(run: Run) -> Iterator[tuple[str, str]]:
    for name, setting in run.description.experiment.items():
        if isinstance(setting, dict):
            yield from ((f"{name}.{key}", format_value(value)) for key, value in setting.items())
        else:
            yield name, format_value(setting)


def _versions(run: Run) -> Iterator[tuple[str, str]]:
    yield from run.description.versions.items()
    yield from run.description.hashes.items()
    if run.summary.model_sha256:
        yield "final model", run.summary.model_sha256
