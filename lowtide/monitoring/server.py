"""The HTTP side of `lowtide serve`: the testbed's page, each run's dashboard, and /metrics."""

import contextlib
import functools
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from markupsafe import Markup
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from lowtide import formats
from lowtide.monitoring.metrics import Metrics
from lowtide.monitoring.snapshot import Snapshot, take_snapshot
from lowtide.monitoring.wording import STATES, TROUBLE, by_versions, facts
from lowtide.report import page
from lowtide.report.dashboard import RunPage
from lowtide.report.fleet import Alert
from lowtide.report.server import REST, Cached, Content, LoopbackServer
from lowtide.testbed.folder import Testbed
from lowtide_core.errors import Refused

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_DEVICES = 400
_OPEN_RUNS = 8  # whose drawn plots are kept
_POLL_S = 0.1  # how soon the server notices that it is to stop


class TestbedPage:
    """The testbed's live page. It only reads, and asks no device for anything, so watching costs them nothing."""

    __test__ = False  # whatever its name suggests to pytest

    def __init__(self, testbed: Testbed, rest: float = REST) -> None:
        self._name = testbed.path.resolve().name
        self._snapshot = Cached(time.monotonic_ns, lambda: take_snapshot(testbed), rest)
        self._parts = Cached(lambda: int(time.monotonic()), self._render, rest)
        self._run_page = functools.lru_cache(_OPEN_RUNS)(lambda folder: RunPage(Path(folder), rest))
        self.registry = CollectorRegistry()
        self.registry.register(Metrics(self._snapshot.get))

    def content(self, path: str) -> Content | None:
        if path == "/metrics":
            return Content(generate_latest(self.registry), _METRICS_TYPE)
        if path == "/":
            return Content(page.whole(self._name, self._parts.get(), live=True))
        if found := re.fullmatch(r"/runs/(\d+)(/.*)", path):
            folders = {run.id: run.folder for run in self._snapshot.get().queue}
            return self._run_page(folders[found[1]]).content(found[2]) if found[1] in folders else None
        part = self._parts.get().get(path.removeprefix("/parts/"))
        return None if part is None else Content(page.encoded(part))

    def _render(self) -> dict[str, Markup]:
        try:
            snapshot = self._snapshot.get()
        except Refused as error:
            alert = page.alert_part(Alert(str(error), stopped=True))
            return {"heading": page.heading_part(self._name, "") + alert, "queue": Markup(), "health": Markup()}
        counts = Counter(run.status for run in snapshot.queue)
        devices = formats.counted(len(snapshot.devices), "device")
        subtitle = f"{devices} · {formats.counted(counts['running'], 'run')} under way · {counts['queued']} queued"
        older = len(snapshot.queue) - len(snapshot.runs)
        queue = page.render("queue.html", runs=snapshot.runs, older=older, mass=formats.mass, number=formats.number)
        return {"heading": page.heading_part(self._name, subtitle), "queue": queue, "health": _health_part(snapshot)}


def _health_part(snapshot: Snapshot) -> Markup:
    """Devices that need a look come first. The others keep their places."""
    rows = [(device, list(facts(device))) for device in snapshot.devices]
    rows.sort(key=lambda row: (row[0].state not in TROUBLE, not any(fact.alarming for fact in row[1])))
    counts = Counter(device.state for device in snapshot.devices)
    return page.render(
        "health.html",
        devices=rows[:_MAX_DEVICES],
        hidden=len(rows[_MAX_DEVICES:]),
        totals={state: counts[state] for state in STATES if counts[state]},
        by_versions=by_versions(snapshot.devices),
        capitalised=formats.capitalised,
    )


@contextlib.contextmanager
def serving(testbed: Testbed, port: int, metrics_listen: str | None = None) -> Iterator[str]:
    """Serves on threads until the block ends, and gives the page's URL.

    `metrics_listen` is an ADDRESS:PORT at which anyone may read the metrics, and nothing else.
    """
    pages = TestbedPage(testbed)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(LoopbackServer(pages.content, port, "--http-port"))
        threading.Thread(target=server.serve_forever, args=(_POLL_S,), daemon=True).start()
        stack.callback(server.shutdown)
        if metrics_listen is not None:
            address, metrics_port = _parse_address(metrics_listen)
            try:
                exporter, _ = start_http_server(metrics_port, address, pages.registry)
            except (OSError, UnicodeError) as error:
                raise Refused(f"{metrics_listen} cannot be listened on: {error}. Change --metrics-listen.") from error
            stack.enter_context(exporter)
            stack.callback(exporter.shutdown)
        yield server.url


def _parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]+)):(\d{1,5})", text, re.ASCII)
    if found is None or not 0 < int(found[3]) < 1 << 16:
        raise Refused(f"--metrics-listen cannot be {text!r}. Give an address and a port, such as 192.168.1.5:9464.")
    return found[1] or found[2], int(found[3])
