import contextlib
import http.client
import http.server
import json
import socket
import ssl
import stat
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from benchmarks.lan.support import free_port
from device_agent.config.join_file import read_join_file
from device_agent.pairing import client
from device_agent.pairing.codes import new_code, parse_code
from device_agent.pairing.protocol import CLAIM_HEADER, PROOF_HEADER, Address
from lowtide.testbed.enrolment import enroll, revoke
from lowtide.testbed.folder import FORMAT, Settings, Testbed
from lowtide.testbed.pairing import pairing_endpoint, server
from lowtide.testbed.pairing.commands import python_program, shell_command
from lowtide.testbed.pairing.offers import issue_codes
from lowtide_broker.certificates import serving
from lowtide_core.errors import Failed, Refused
from tests.support import program
from tests.support.commands import cli


def new_testbed(folder, pairing_port):
    return Testbed.create(folder, Settings(FORMAT, "127.0.0.1", 8883, grid="300", pairing=f"127.0.0.1:{pairing_port}"))


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(server, "_STOP_S", 0.005)
    monkeypatch.setattr(server, "build_installer", lambda: b"import sys; print('installing', *sys.argv[1:])")
    testbed = new_testbed(tmp_path / "lab", free_port())
    lab = SimpleNamespace(testbed=testbed, address=testbed.settings.pairing_address, now=time.time(), said=[])
    lab.enrolled = enroll(testbed, "phone", tmp_path / "elsewhere.join", {"hours": "22-6"})
    lab.code = issue_codes(testbed, ["phone"], lab.now + 600)["phone"]
    lab.join = lambda code=lab.code, out=None, address=lab.address: client.join(address, code, out)[0]
    with pairing_endpoint(testbed, lab.said.append, lambda: lab.now):
        yield lab


@contextlib.contextmanager
def other_server(testbed, answer):
    """Another testbed's certificate, and `answer(headers)` for the status, headers and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            status, headers, body = answer(self.headers)
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        other.socket = serving(testbed.broker_pem).wrap_socket(other.socket, server_side=True)
        thread = threading.Thread(target=other.handle_request, daemon=True)
        thread.start()
        yield Address(*other.server_address)
        thread.join()


def post(address, headers):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with contextlib.closing(http.client.HTTPSConnection(*address, context=context)) as line:
        line.request("POST", "/join", headers={name: headers[name] for name in (CLAIM_HEADER, PROOF_HEADER)})
        with line.getresponse() as answer:
            return answer.status, {PROOF_HEADER: answer.getheader(PROOF_HEADER)}, answer.read()


def test_a_code_brings_the_join_file_once(lab, tmp_path):
    offered = json.loads(cli("pair", lab.testbed.path, "--json"))["devices"][0]
    said = cli("join", offered["address"], *offered["code"].lower().split("-"))
    assert "does not run code" in said and read_join_file(tmp_path / "phone.join") == lab.enrolled
    assert stat.S_IMODE((tmp_path / "phone.join").stat().st_mode) == 0o600
    with pytest.raises(Refused, match="has been used"):
        lab.join(offered["code"], tmp_path / "second.join")
    with pytest.raises(Refused, match="does not know this code"):
        lab.join()  # the one before
    assert not (tmp_path / "second.join").exists()


def test_a_code_forgives_case_spaces_and_look_alikes_and_catches_slips():
    code = next(code for code in iter(new_code, None) if {"0", "1"} <= set(code))
    for typed in (code.replace("0", "o").replace("1", "l"), code.replace("1", "I").replace("-", " \N{EN DASH} ")):
        assert parse_code(f" {typed}\n") == code
    with pytest.raises(Refused, match="this has 15"):
        parse_code(code[1:])
    with pytest.raises(Refused, match="mistyped"):
        parse_code(code[:-1] + ("X" if code[-1] != "X" else "Y"))


def test_a_code_ends_with_its_time_or_its_enrolment(lab, tmp_path):
    lab.now += 600
    with pytest.raises(Refused, match="expired"):
        lab.join()
    lab.now -= 1
    revoke(lab.testbed, "phone")
    enroll(lab.testbed, "phone", tmp_path / "elsewhere.join", {})
    with pytest.raises(Refused, match="does not know this code"):
        lab.join()


def test_a_join_that_broke_is_repeated_by_that_device_alone(lab, tmp_path, monkeypatch):
    (tmp_path / "phone.join").write_text("someone's notes")
    with pytest.raises(Refused, match="exists, and is not phone's"):
        lab.join()
    with monkeypatch.context() as other_device, pytest.raises(Refused, match="has been used"):
        other_device.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        lab.join(out=tmp_path / "other.join")
    assert lab.join(out=tmp_path / "again" / "phone.join") == lab.enrolled


def test_a_machine_in_the_middle_gets_nothing_and_burns_no_code(lab, tmp_path):
    seen = []

    def relay(headers):
        seen.append(post(lab.address, headers))
        return seen[-1]

    with other_server(new_testbed(tmp_path / "other", 1), relay) as address, pytest.raises(Refused, match="posing"):
        lab.join(address=address)
    assert [(status, body) for status, _, body in seen] == [(403, b"")]
    assert lab.join() == lab.enrolled


def test_a_join_file_from_a_server_without_the_code_is_not_saved(lab, tmp_path):
    def pose(headers):
        return 200, {PROOF_HEADER: headers[PROOF_HEADER]}, (tmp_path / "elsewhere.join").read_bytes()

    with (
        other_server(new_testbed(tmp_path / "other", 1), pose) as address,
        pytest.raises(Failed, match="not the testbed"),
    ):
        lab.join(address=address)
    assert not (tmp_path / "phone.join").exists()


def test_wrong_codes_are_limited_for_a_minute_and_burn_nothing(lab):
    guess = {CLAIM_HEADER: "0" * 32, PROOF_HEADER: "0" * 64}
    with socket.create_connection(lab.address):  # a silent client holds up nobody
        assert [post(lab.address, guess)[0] for _ in range(11)] == [403] * 10 + [429]
    with pytest.raises(Refused, match="in a minute"):
        lab.join()
    lab.now += 60
    assert lab.join() == lab.enrolled


def test_an_oversized_request_is_cut_off(lab):
    with pytest.raises(OSError):
        post(lab.address, {CLAIM_HEADER: "0" * 32, PROOF_HEADER: "0" * 5000})
    assert lab.join() == lab.enrolled


@pytest.mark.parametrize("form", ["shell", "python"])
def test_what_is_pasted_runs_the_installer_of_that_testbed_alone(lab, tmp_path, form):
    def paste(testbed):
        if form == "shell":
            program("curl")
        command = ["sh", "-c", shell_command(testbed, lab.code)]
        command = command if form == "shell" else [sys.executable, "-c", python_program(testbed, lab.code)]
        return subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"})

    assert paste(lab.testbed).stdout == f"installing {lab.address} {lab.code}\n"
    refused = paste(new_testbed(tmp_path / "other", lab.address.port))
    assert (
        refused.returncode
        and not refused.stdout
        and ("pinned" in refused.stderr or "Not the testbed" in refused.stderr)
    )


def test_a_port_that_is_taken_does_not_stop_the_testbed(lab):
    with pairing_endpoint(lab.testbed, lab.said.append):
        assert "Devices cannot pair" in lab.said[0]


def test_a_join_at_a_port_that_does_not_pair_points_to_the_port(lab):
    with pytest.raises(Failed, match="the port for pairing, not the broker's"):
        lab.join(address=Address("127.0.0.1", free_port()))


def test_the_qr_code_fits_a_terminal_of_80_columns(lab):
    drawn = [line for line in cli("pair", lab.testbed.path, "phone", "--qr").splitlines() if "\N{FULL BLOCK}" in line]
    assert 20 < len(drawn) <= 40 and max(map(len, drawn)) <= 80
