"""The report of a run or a comparison: one page, with its figures and tables as files beside it."""

import re
from pathlib import Path

from lowtide.comparison.target import ChosenTarget
from lowtide.report import drawing, page, tables
from lowtide.report.contents import sections
from lowtide.report.fleet import read_alert
from lowtide.report.sections.overview import summarise_study
from lowtide.report.study import read_study
from lowtide_core.errors import Failed
from lowtide_core.files import write_atomically
from lowtide_core.processes.children import usable_cores

_PAGE = "report.html"


def write_report(folder: Path, *, target: ChosenTarget | None = None, figure_files: bool = True) -> Path:
    """Writes report.html into `folder`, and returns its path. Without `figure_files`, it writes nothing else."""
    study = read_study(folder, target)
    top, contents = summarise_study(study), sections(study)
    plots = [plot for section in contents for plot in section.plots]
    files = drawing.plot_files(plots, with_pdf=figure_files, workers=usable_cores())
    files |= {f"tables/{table.name}.csv": tables.as_csv(table) for section in contents for table in section.tables}
    parts = {
        "heading": page.heading_part(top.title, top.subtitle),
        "alert": page.alert_part(read_alert(folder)),
        "report": page.report_part(top, contents, files),
    }
    outputs = (files if figure_files else {}) | {_PAGE: page.whole(top.title, parts)}
    try:
        for name in _files_of_last_report(folder) - outputs.keys():
            (folder / name).unlink(missing_ok=True)
        for name, content in outputs.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / name, content)
    except OSError as error:
        raise Failed(f"The report cannot be written to {error.filename or folder}: {error.strerror}.") from error
    return folder / _PAGE


def _files_of_last_report(folder: Path) -> set[str]:
    """Its page names them, so a file of the user's beside them is never taken for one."""
    html = (folder / _PAGE).read_text("utf-8", "replace") if (folder / _PAGE).is_file() else ""
    figures, listed = (re.findall(rf'<\w+ id="{kind}-([\w-]+)"', html) for kind in ("figure", "table"))
    return {f"figures/{n}.{kind}" for n in figures for kind in ("png", "pdf")} | {f"tables/{n}.csv" for n in listed}
