import contextlib
import json
import os
import threading

import pytest
from selenium import webdriver

from lowtide.comparison.manifest import Cell, ComparisonManifest, write_manifest
from lowtide.report import write_report
from lowtide.report.dashboard import Dashboard
from lowtide_coordinator.config.resolved import prepare
from lowtide_coordinator.storage.folder import open_folder
from lowtide_core.runtime.policy import REPLAY
from tests.support import program, run_tiny, tiny

QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1280):
        self.driver.get("about:blank")
        self.complaints(), self.requests()
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.get(url)

    def ask(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def text(self, selector="body"):
        return self.ask(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def complaints(self):
        """What the console has shown since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self):
        """What the page has asked for since the last call, apart from what it holds itself."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        urls = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
        return {url for url in urls if not url.startswith("data:")}


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in (*QUIET, *(["--no-sandbox"] if as_root else [])):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With the driver's path given, Selenium neither looks for one on the network nor reports its use.
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield Browser(driver)


@pytest.fixture(scope="session")
def hostile():
    """A formula, markup and broken TeX in one name."""
    return "=<img src=x onerror=alert(1)>$\\frac$"


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_tiny(folder)
    write_report(folder)
    return folder


@pytest.fixture
def opened(tmp_path):
    """A run that no device has joined yet."""
    with open_folder(tmp_path / "opened", prepare(tiny(), REPLAY)) as folder:
        return folder.path


@pytest.fixture(scope="session")
def compared(tmp_path_factory, hostile):
    """Two strategies under two seeds, listed backwards, and a third that failed once and was then given up."""
    folder = tmp_path_factory.mktemp("compared")
    cells = [Cell("failed", {"selection.strategy": hostile}, 0, "failed", hostile)]
    for strategy in ("ca-cs", "random"):
        for seed in (1, 0):
            cells.append(Cell(f"{strategy}-{seed}", {"selection.strategy": strategy}, seed, "finished"))
            run_tiny(folder / cells[-1].folder, cells[-1].settings | {"seed": seed})
    write_manifest(folder, ComparisonManifest(1, {"selection.strategy": ["random", "ca-cs", hostile]}, [0, 1], cells))
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def serve():
    """Starts a dashboard that shows every change at once."""
    with contextlib.ExitStack() as stack:

        def start(folder):
            server = stack.enter_context(Dashboard(folder, 0, rest=0))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start
