"""The report and the dashboard in a real Chromium."""

import shutil
import time

import pytest

from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.storage.progress import Changes, Progress
from lowtide_coordinator.storage.store import Store
from tests.support import run_tiny

WIDTHS = pytest.mark.parametrize("width", [1280, 360])


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def check_layout(browser, width):
    browser.ask("document.querySelectorAll('details').forEach(details => { details.open = true })")
    assert browser.ask("document.documentElement.scrollWidth") <= width
    sizes = browser.ask("[...document.images].map(image => [image.naturalWidth, image.width])")
    assert len(sizes) >= 8 and all(natural == 1320 and shown >= 320 for natural, shown in sizes)


@WIDTHS
@pytest.mark.parametrize("study", ["finished", "compared"])
def test_the_page_on_its_own_fits_the_screen_and_asks_for_nothing(browser, request, tmp_path, study, width):
    shutil.copy(request.getfixturevalue(study) / "report.html", tmp_path)
    url = (tmp_path / "report.html").as_uri()
    browser.open(url, width)
    check_layout(browser, width)
    assert browser.complaints() == [] and browser.requests() == {url}


def test_the_browser_check_notices_an_error_and_a_request(browser, tmp_path):
    (tmp_path / "bad.html").write_text("<img src=missing.png><script>undefinedName</script>")
    browser.open((tmp_path / "bad.html").as_uri())
    assert any("undefinedName" in complaint for complaint in browser.complaints())
    assert (tmp_path / "missing.png").as_uri() in browser.requests()


def test_a_users_name_stays_text(browser, compared, hostile):
    browser.open((compared / "report.html").as_uri())
    assert hostile in browser.text("#table-missing-cells")
    assert browser.ask("document.querySelectorAll('[onerror]').length") == 0


@WIDTHS
def test_the_dashboard_follows_a_run_from_before_its_start_without_a_reload(browser, serve, tmp_path, width):
    server = serve(tmp_path / "run")
    browser.open(server.url, width)
    assert "Waiting for a run to start" in browser.text()
    run_tiny(tmp_path / "run")
    wait_until(lambda: "Finished after 4 of 4 rounds" in browser.text("#fleet"))
    wait_until(lambda: "Total carbon" in (text := browser.text()) and "unfinished" not in text)
    check_layout(browser, width)
    assert browser.complaints() == [] and all(url.startswith(server.url) for url in browser.requests())


def test_the_dashboard_shows_each_devices_state_and_keeps_what_the_reader_opened(browser, serve, opened, hostile):
    devices = [
        DeviceRecord(0, "pi", "awake", "active", selected_in=0, began_in=0),
        DeviceRecord(1, "dozer", "asleep", "active", lease_s=60.0),
        DeviceRecord(2, "slow", "offline", "late", selected_in=0, began_in=0),
        DeviceRecord(3, "gone", "offline", "late", problem=hostile),
    ]
    store = Store(opened / "run.sqlite", resumable=True)
    store.apply(Changes(devices, [], None, []))
    server = serve(opened)
    browser.open(server.url, 360)
    for name, state in {"pi": "training", "dozer": "asleep", "slow": "late", "gone": "offline"}.items():
        assert browser.text(f".devices .{state}").split()[:2] == [name, state]
    assert hostile in browser.text(".devices .offline") and "4 of 6 devices" in browser.text("#fleet")

    browser.ask("document.getElementById('states').open = false")
    store.apply(Changes([DeviceRecord(0, "pi", "asleep", "active")], [], Progress("run", round=1), []))
    wait_until(lambda: browser.text(".totals .asleep") == "2 asleep")
    assert not browser.ask("document.getElementById('states').open") and browser.complaints() == []
    store.close()

    server.shutdown()
    server.server_close()
    wait_until(lambda: "no longer updated" in browser.text())
