import hashlib
import http.server
import threading

import pytest

from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.data.readers.download import fetch

CONTENT = b"official bytes" * 1000
CHECKSUM = "sha256:" + hashlib.sha256(CONTENT).hexdigest()


class Mirrors(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        mirror = self.path.split("/")[1]
        body = {"good": CONTENT, "altered": CONTENT[::-1], "cut": CONTENT[:99]}.get(mirror, b"")
        self.send_response({"missing": 404, "moved": 302}.get(mirror, 200))
        self.send_header("Location", "/good/file")
        self.send_header("Content-Length", str(len(CONTENT) if body else 0))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Mirrors) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download(server, *mirrors):
    return fetch("set", "file", CHECKSUM, [f"http://127.0.0.1:{server.server_port}/{name}/" for name in mirrors])


def test_mirrors_are_tried_until_one_has_the_file_whole(server):
    assert download(server, "missing", "altered", "cut", "moved").read_bytes() == CONTENT


def test_a_file_is_downloaded_once(server):
    assert download(server, "good") == download(server, "good")
    assert server.asked == ["/good/file"]


def test_a_failed_download_names_each_cause_and_the_cure_and_leaves_nothing(server, tmp_path):
    with pytest.raises(DataUnavailable, match=r"altered/ \(wrong checksum\) or .*missing/ \(HTTPError\).*data\.dir"):
        download(server, "altered", "missing")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
