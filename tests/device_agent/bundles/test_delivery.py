"""What a device refuses, before any process is started. tests/system/test_code_delivery.py runs the code."""

import hashlib
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest

from lowtide_coordinator.devices.code_sender import RunCode
from lowtide_core.bundles.archive import Archive, BundledFile
from lowtide_core.bundles.offer import EntryPoint
from lowtide_core.errors import Refused
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import Instructions, PayloadRef, Response
from tests.support.learning import workloads
from tests.support.testbeds.delivery import Lab, needs_linux

pytestmark = needs_linux

STARTED = "the code was started"
BODY = "def __init__(self, scale=1.0):\n    pass"


@pytest.fixture(autouse=True)
def no_process(monkeypatch):
    def refuse(*_):
        raise Refused(STARTED)

    monkeypatch.setattr("device_agent.bundles.process.CodeProcess", refuse)


@pytest.fixture
def settings(tmp_path):
    return workloads.write(tmp_path, BODY) | {"workload.args.scale": 2.0, "workload.macs": 1}


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "lab")


def bodies(lab, device):
    return [event.body for name, event in lab.received if name == device and isinstance(event.message, Response)]


def signing(monkeypatch, change):
    """The coordinator, which has the keys, offers something that it should not."""
    of = RunCode.of
    monkeypatch.setattr(RunCode, "of", lambda *arguments: change(of(*arguments)))


def test_a_device_without_consent_is_sent_no_code_and_says_what_its_owner_can_do(lab, settings):
    lab.enroll("b", accept_code=False)
    problems = lab.problems(settings)
    assert problems["a"] == STARTED
    assert "--workload FILE.py:NAME" in problems["b"]
    assert "b --update --accept-code" in problems["b"]
    assert not bodies(lab, "b")
    assert any("mine.py (" in notice for notice in lab.notices)


def test_consent_is_needed_in_both_the_join_file_and_the_enrolment(lab, settings):
    lab.enroll("b", accept_code=False)
    lab.edits = {"a": {"accept_code": False}, "b": {"accept_code": True}}
    problems = lab.problems(settings)
    assert "does not accept code" in problems["a"]
    assert "has not enrolled b with --accept-code" in problems["b"]
    assert not any(bodies(lab, "a") + bodies(lab, "b"))


def test_a_devices_own_copy_is_used_and_nothing_is_sent(lab, settings):
    lab.edits = {name: {"workload": settings["workload.name"]} for name in "ab"}
    assert (summary := lab.run(settings)).status == "finished"
    assert "In place of the run's workload, a, b ran the device's own copy." in summary.notes
    assert not bodies(lab, "a")
    assert "a: Running this device's own code, and not the testbed's, for: workload." in lab.notices


def test_a_bundle_is_downloaded_once_and_again_if_the_copy_is_damaged(lab, settings):
    def downloads():
        assert set(lab.problems(settings).values()) == {STARTED}
        return [sum(b"mine.py" in body and b"manifest" in body for body in bodies(lab, name)) for name in "ab"]

    assert downloads() == [1, 1]
    next((lab.folder / "b.home" / "bundles").iterdir()).write_bytes(b"damaged")
    assert downloads() == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b"Mine", b"Base", "fails authentication"), (b"contents", b"Contents", "does not match its hashes")],
)
def test_an_altered_entry_point_or_bundle_is_refused(lab, settings, old, new, cause):
    lab.alter = lambda name, event: replace(event, body=event.body.replace(old, new)) if name == "a" else event
    problems = lab.problems(settings)
    assert cause in problems["a"]
    assert problems["b"] == STARTED


def test_altered_arguments_are_refused(lab, settings):
    def alter(name, event):
        if isinstance(event.message, Instructions) and (config := event.message.config):
            workload = replace(config.task_config.workload, args={"scale": 3.0})
            config = replace(config, task_config=replace(config.task_config, workload=workload))
            return replace(event, message=replace(event.message, config=config))
        return event

    lab.alter = alter
    assert "fails authentication" in lab.problems(settings)["a"]


@pytest.mark.parametrize("source", ["another testbed", "an earlier run"])
def test_a_replayed_offer_is_refused(lab, settings, tmp_path, source):
    first = Lab(tmp_path / "other") if source == "another testbed" else lab
    first.problems(settings)
    offer = bodies(first, "a")[0]
    lab.alter = lambda name, event: replace(event, body=offer) if isinstance(event.message, Response) else event
    assert "fails authentication" in lab.problems(settings)["a"]


def test_a_bundle_that_is_too_large_is_refused_before_it_is_downloaded(lab, settings, monkeypatch):
    def enlarge(name, event):
        if isinstance(event.message, Response) and b"manifest" in event.body:
            return replace(event, message=replace(event.message, payload=PayloadRef(bytes(32), 1 << 30)), body=b"")
        return event

    lab.alter = enlarge
    assert "too large" in lab.problems(settings)["a"]
    signing(monkeypatch, lambda code: replace(code, offer=replace(code.offer, size=1 << 30)))
    assert "too large" in lab.problems(settings)["a"]
    assert len(bodies(lab, "a")) == 1


def test_a_signed_bundle_or_entry_point_with_a_path_outside_is_refused(lab, settings, monkeypatch):
    manifest = records.pack([BundledFile("../escaped.py", 0, hashlib.sha256().digest())])
    archive, digest = records.pack(Archive(manifest, zlib.compress(b""))), hashlib.sha256(manifest).digest()
    signing(monkeypatch, lambda code: replace(code, archive=archive, offer=replace(code.offer, digest=digest)))
    assert "'../escaped.py': it could lead outside" in lab.problems(settings)["a"]
    outside = {"workload": EntryPoint("/elsewhere/mine.py", "Mine")}
    signing(monkeypatch, lambda code: replace(code, offer=replace(code.offer, entry_points=outside)))
    assert "'/elsewhere/mine.py': it could lead outside" in lab.problems(settings)["a"]


def test_a_missing_package_is_named_with_its_device_before_any_download(lab, tmp_path):
    settings = workloads.write(tmp_path, "def train(self, model, context):\n    import robot_arm_sdk")
    assert "imports robot_arm_sdk, which b lacks" in lab.problems(settings)["b"]
    assert len(bodies(lab, "b")) == 1


def test_code_that_cannot_be_sent_stops_only_a_run_whose_devices_accept_code(lab, settings, tmp_path):
    settings["code.include"] = [str(tmp_path / "absent.json")]
    with pytest.raises(Refused, match=r"absent\.json, and there is no such file"):
        lab.run(settings)
    for name in "ab":
        lab.enroll(name, accept_code=False, workload=settings["workload.name"])
    assert lab.run(settings).status == "finished"


def test_code_is_never_run_as_root(lab, settings, monkeypatch):
    monkeypatch.setattr("os.getresuid", lambda: (0, 0, 0))
    for user, cause in (("root", "never run as root or in its group"), ("no-such-user", "there is no user")):
        lab.edits["a"] = {"code_user": user}
        with pytest.raises(Refused, match=cause):
            lab.problems(settings)


def test_the_codes_process_ends_quietly_if_the_agent_has_ended_before_it_is_set_up():
    command = [sys.executable, "-m", "device_agent.bundles.confinement"]
    assert subprocess.run(command, input=b"", capture_output=True, timeout=60).stderr == b""
