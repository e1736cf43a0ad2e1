"""The report of a run or a comparison: one page, with its figures and tables as files beside it."""

from pathlib import Path

from lowtide.report import page, style, tables
from lowtide.report.contents import sections
from lowtide.report.sections.overview import summarise_study
from lowtide.report.study import read_study
from lowtide_core.errors import Failed
from lowtide_core.files import write_atomically


def write_report(folder: Path, *, figure_files: bool = True) -> Path:
    """Writes report.html into `folder`, and returns its path. Without `figure_files`, it writes nothing else."""
    study = read_study(folder)
    top, contents = summarise_study(study), sections(study)
    drawn = {plot.name: style.draw(plot, with_pdf=figure_files) for section in contents for plot in section.plots}
    outputs: dict[str, bytes] = {}
    if figure_files:
        for name, (png, pdf) in drawn.items():
            outputs |= {f"figures/{name}.png": png, f"figures/{name}.pdf": pdf}
        outputs |= {f"tables/{t.name}.csv": tables.as_csv(t) for section in contents for t in section.tables}
    parts = {
        "heading": page.heading_part(top.title, top.subtitle),
        "report": page.report_part(top, contents, {name: png for name, (png, _) in drawn.items()}, linked=figure_files),
    }
    outputs["report.html"] = page.whole(top.title, parts)
    try:
        for name, content in outputs.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / name, content)
    except OSError as error:
        raise Failed(f"The report cannot be written to {error.filename or folder}: {error.strerror}.") from error
    return folder / "report.html"
