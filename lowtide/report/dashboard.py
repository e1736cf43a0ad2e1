"""The live page of a run or a comparison."""

import contextlib
import sqlite3
import threading
from pathlib import Path

from markupsafe import Markup

from lowtide.comparison.manifest import MANIFEST
from lowtide.report import drawing, page
from lowtide.report.contents import sections
from lowtide.report.fleet import read_alert, read_fleet
from lowtide.report.sections.overview import summarise_study
from lowtide.report.server import REST, Cached, Content, LoopbackServer
from lowtide.report.study import holds_study, read_study
from lowtide_coordinator.storage.record import DATABASE
from lowtide_core.errors import Refused, require

_DRAWING = threading.Lock()  # Matplotlib's settings are global, and a testbed shows several runs


class Dashboard(LoopbackServer):
    """Serves a folder's report on loopback while its run goes on. It only reads."""

    def __init__(self, folder: Path, port: int, *, rest: float = REST) -> None:
        """Port 0 takes any that is free. The folder need not exist yet."""
        require(not folder.is_file(), f"{folder} is a file. Name the folder given to --out.")
        super().__init__(RunPage(folder, rest).content, port, "--port")


class RunPage:
    """A folder's page, and the parts that it polls for."""

    def __init__(self, folder: Path, rest: float) -> None:
        self.folder = folder
        self._study = Cached(lambda: written_ns(folder), self._study_parts, rest)
        # A coordinator that is killed writes nothing, so only the alert tells of it.
        self._fleet = Cached(lambda: (written_ns(folder), self._alert_part()), self._fleet_part, rest)

    def content(self, path: str) -> Content | None:
        if path == "/parts/alert":
            return Content(page.encoded(self._alert_part()))
        if path == "/parts/fleet":
            return Content(page.encoded(self._fleet.get()))
        if path in ("/parts/heading", "/parts/report"):
            return Content(page.encoded(self._study.get()[path == "/parts/report"]))
        if path == "/":
            heading, report = self._study.get()
            parts = {"heading": heading, "alert": self._alert_part(), "fleet": self._fleet.get(), "report": report}
            return Content(page.whole(self.folder.resolve().name, parts, live=True))
        return None

    def _study_parts(self) -> tuple[Markup, Markup]:
        name = self.folder.resolve().name
        if not holds_study(self.folder):
            return page.heading_part(name, f"Waiting for a run to start in {self.folder}."), Markup()
        try:
            study = read_study(self.folder)
        except Refused as error:  # the next change to the folder may well fix it
            return page.heading_part(name, str(error)), Markup()
        top, contents = summarise_study(study), sections(study)
        with _DRAWING:
            pngs = drawing.plot_files([plot for section in contents for plot in section.plots], with_pdf=False)
        return page.heading_part(top.title, top.subtitle), page.report_part(top, contents, pngs)

    def _alert_part(self) -> Markup:
        try:
            return page.alert_part(read_alert(self.folder))
        except (Refused, sqlite3.Error):  # the heading tells the cause
            return Markup()

    def _fleet_part(self) -> Markup:
        try:
            return page.fleet_part(read_fleet(self.folder), max(written_ns(self.folder)) / 1e9)
        except (Refused, sqlite3.Error):  # a comparison has no one fleet, and the heading tells of any other cause
            return Markup()


def written_ns(folder: Path) -> list[int]:
    """When each file that a report is read from was last written; 0 for one that is absent or empty."""
    instants = dict.fromkeys((DATABASE, f"{DATABASE}-wal", MANIFEST), 0)
    for name in instants:
        with contextlib.suppress(OSError):
            instants[name] = status.st_mtime_ns if (status := (folder / name).stat()).st_size else 0
    return list(instants.values())
