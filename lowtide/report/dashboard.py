import contextlib
import hashlib
import sqlite3
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Generic, TypeVar

from markupsafe import Markup

from lowtide.comparison.manifest import MANIFEST
from lowtide.report import page, style
from lowtide.report.contents import sections
from lowtide.report.fleet import read_alert, read_fleet
from lowtide.report.sections.overview import summarise_study
from lowtide.report.study import holds_study, read_study
from lowtide_coordinator.storage.record import DATABASE
from lowtide_core.errors import Refused, require

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_HOSTS = (_LOOPBACK, "localhost")
_REST = 4  # times as long as the work took, so that watching a run slows it little


class _Cached(Generic[T]):
    """A view of the folder, made anew when `version` has changed and the last making has been rested from."""

    def __init__(self, version: Callable[[], object], make: Callable[[], T], rest: float) -> None:
        self._version, self._make, self._rest = version, make, rest
        self._lock = threading.Lock()
        self._made: tuple[object, T] | None = None
        self._rested_at = 0.0

    def get(self) -> T:
        with self._lock:
            version, began = self._version(), time.monotonic()
            if self._made is None or (version != self._made[0] and began >= self._rested_at):
                self._made = version, self._make()
                self._rested_at = time.monotonic() + self._rest * (time.monotonic() - began)
            return self._made[1]


class Dashboard(ThreadingHTTPServer):
    """Serves a folder's report on loopback while its run goes on. It only reads."""

    def __init__(self, folder: Path, port: int, *, rest: float = _REST) -> None:
        """Port 0 takes any that is free. The folder need not exist yet."""
        require(not folder.is_file(), f"{folder} is a file. Name the folder given to --out.")
        self.folder = folder
        self._study = _Cached(lambda: _written_ns(folder), self._study_parts, rest)
        # A coordinator that is killed writes nothing, so only the alert tells of it.
        self._fleet = _Cached(lambda: (_written_ns(folder), self._alert_part()), self._fleet_part, rest)
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except OSError as error:
            raise Refused(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from error

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/"

    def content(self, path: str) -> bytes | None:
        if path == "/parts/alert":
            return page.encoded(self._alert_part())
        if path == "/parts/fleet":
            return page.encoded(self._fleet.get())
        if path in ("/parts/heading", "/parts/report"):
            return page.encoded(self._study.get()[path == "/parts/report"])
        if path == "/":
            heading, report = self._study.get()
            parts = {"heading": heading, "alert": self._alert_part(), "fleet": self._fleet.get(), "report": report}
            return page.whole(self.folder.resolve().name, parts, live=True)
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
        pngs = style.plot_files((plot for section in contents for plot in section.plots), with_pdf=False)
        return page.heading_part(top.title, top.subtitle), page.report_part(top, contents, pngs)

    def _alert_part(self) -> Markup:
        try:
            return page.alert_part(read_alert(self.folder))
        except (Refused, sqlite3.Error):  # the heading tells the cause
            return Markup()

    def _fleet_part(self) -> Markup:
        try:
            return page.fleet_part(read_fleet(self.folder), max(_written_ns(self.folder)) / 1e9)
        except (Refused, sqlite3.Error):  # a comparison has no one fleet, and the heading tells of any other cause
            return Markup()


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        # Another site can point a name of its own at 127.0.0.1, but the browser then sends that name.
        # Any port passes, so that an SSH tunnel works.
        if self.headers.get("Host", "").lower().partition(":")[0] not in _HOSTS:
            self.send_error(HTTPStatus.FORBIDDEN, explain=f"The dashboard answers only as {' or '.join(_HOSTS)}")
        elif (content := self.server.content(self.path.partition("?")[0])) is None:
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self._send(content)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the reader closed the page
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """A line for every poll would bury the address."""

    def _send(self, content: bytes) -> None:
        tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
        unchanged = self.headers.get("If-None-Match") == tag
        self.send_response(HTTPStatus.NOT_MODIFIED if unchanged else HTTPStatus.OK)
        self.send_header("ETag", tag)
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Security-Policy", "frame-ancestors 'none'")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        if not unchanged:
            self.wfile.write(content)


def _written_ns(folder: Path) -> list[int]:
    """When each file that a report is read from was last written; 0 for one that is absent or empty."""
    instants = dict.fromkeys((DATABASE, f"{DATABASE}-wal", MANIFEST), 0)
    for name in instants:
        with contextlib.suppress(OSError):
            instants[name] = status.st_mtime_ns if (status := (folder / name).stat()).st_size else 0
    return list(instants.values())
