import http.client
import shutil

import pytest

from lowtide.comparison.manifest import ComparisonManifest, write_manifest
from lowtide.report.dashboard import Dashboard
from lowtide.report.fleet import DeviceState, Fleet, read_alert
from lowtide_core.errors import Refused
from lowtide_core.locks import locked


def get(server, path="/", **headers):
    connection = http.client.HTTPConnection(*server.server_address, timeout=120)
    connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        return response.status, response.read().decode(), response.headers


def test_it_listens_on_loopback_alone(serve, opened):
    assert serve(opened).socket.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("127.0.0.1", 200), ("site.example", 403), ("localhost.example:80", 403), ("", 403)],
)
def test_it_answers_only_under_its_own_names(serve, opened, host, status):
    found, body, _ = get(serve(opened), Host=host)
    assert found == status and ("0 of 4 rounds" in body) == (status == 200)


@pytest.mark.parametrize("path", ["/run.sqlite", "/parts/../summary.json", "/parts/"])
def test_it_serves_no_files(serve, opened, path):
    assert get(serve(opened), path)[0] == 404


def test_an_unchanged_part_is_not_sent_again(serve, opened):
    server = serve(opened)
    _, body, headers = get(server, "/parts/report")
    assert body and get(server, "/parts/report", If_None_Match=headers["ETag"])[:2] == (304, "")


def test_it_tells_of_a_record_that_cannot_be_read_and_recovers(serve, opened, tmp_path):
    folder = tmp_path / "watched"
    folder.mkdir()
    (folder / "run.sqlite").write_text("not a database, " * 10)
    server = serve(folder)
    assert "cannot be read" in get(server)[1]
    shutil.copy(opened / "run.sqlite", folder)
    assert "0 of 4 rounds" in get(server)[1]


def test_a_port_in_use_and_a_file_are_refused(serve, opened):
    with pytest.raises(Refused, match="--port"):
        Dashboard(opened, serve(opened).server_port)
    with pytest.raises(Refused, match="is a file"):
        Dashboard(opened / "run.sqlite", 0)


def test_of_a_large_fleet_the_devices_in_trouble_are_shown_first():
    states = ["asleep", "training", "offline", "training", "late"]
    fleet = Fleet(0, 1, "running", 5, [DeviceState(f"d{n}", state, 0, "") for n, state in enumerate(states)])
    assert [device.name for device in fleet.most_notable(3)] == ["d4", "d2", "d1"]
    assert [device.name for device in fleet.most_notable(5)] == ["d4", "d2", "d0", "d1", "d3"]


def test_a_comparison_with_cells_to_run_is_said_to_have_stopped_unless_it_holds_its_lock(tmp_path):
    write_manifest(tmp_path, ComparisonManifest(1, {"rounds": [1, 2]}, [0, 1], []))
    with locked(tmp_path / ".lock", ""):
        assert read_alert(tmp_path).text == ""
    assert "has stopped with 4 cells still to run" in read_alert(tmp_path).text
