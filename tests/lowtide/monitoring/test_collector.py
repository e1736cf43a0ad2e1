import csv
import io
import random
import time

import msgpack
import pytest

from device_agent.health.log import DeviceLog
from device_agent.health.reporter import Reporter
from device_agent.runtime.state_dir import LEDGER_COLUMNS, StateDir
from lowtide.monitoring import ledgers
from lowtide.monitoring.collector import MAX_MESSAGES, Collector, Discovery
from lowtide.monitoring.logs import read_log
from lowtide.monitoring.store import KEPT_LINES, open_store
from lowtide.monitoring.terminal import status_text
from lowtide.testbed.enrolment import enroll, revoke
from lowtide.testbed.status import known_status, read_status
from lowtide_core import PROTOCOL_VERSION
from lowtide_core.errors import Refused
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.health import Health, LogLine, Readings
from lowtide_core.protocol.messages import CheckIn, LastWill, TaskResult
from tests.support import read_csv
from tests.support.testbeds.lan import make_testbed

HEADER = ",".join(LEDGER_COLUMNS) + "\r\n"


@pytest.fixture
def collector(tmp_path):
    testbed = make_testbed(tmp_path, "pi")
    with open_store(testbed) as store:
        yield Collector(testbed, store)


def hear(collector, *messages, now=1000.0, name="pi"):
    for message in messages:
        topic = topics.health(name) if isinstance(message, Health) else topics.up(name)
        collector.receive(topic, bytes(wire.encode(message)), now)
    return collector.flush().get(name)


def row(round, **cells):
    text = io.StringIO()
    csv.DictWriter(text, LEDGER_COLUMNS).writerow({"run": "r", "round": round, "activity": "wake"} | cells)
    return text.getvalue()


def collect(collector, home, lose=lambda: False):
    """Passes reports and requests back and forth, and gives the testbed's file."""
    reporter, request = Reporter(("ledger",), DeviceLog(home), None, home / "ledger.csv", None), None
    while (request := hear(collector, reporter.report(1, request))) and not lose():
        pass
    ledgers.export(collector.store, path := collector.testbed.path / ledgers.FILE)
    return read_csv(path) if path.exists() else []


def test_a_long_ledger_arrives_whole_and_once_through_lost_requests_and_restarts(collector, tmp_path):
    rng, rounds = random.Random(0), [number // 2 for number in range(900)]  # equal rows are still two rows
    (tmp_path / "ledger.csv").write_bytes((HEADER + "".join(row(n, note="é," * 100) for n in rounds)).encode())
    for _ in range(4):
        collect(Collector(collector.testbed, collector.store), tmp_path, lambda: rng.random() < 0.5)
    rows = collect(collector, tmp_path)
    assert [int(each["round"]) for each in rows] == rounds and {each["note"] for each in rows} == {"é," * 100}


@pytest.mark.parametrize(
    ("later", "expected"),
    [([0, 1, 2, 3], "0123"), ([0, 7, 8, 9], "012789"), ([0, 7], "0127"), ([5], "0125")],
    ids=["grown", "restored-and-longer", "restored-and-shorter", "deleted"],
)
def test_a_ledger_that_was_restored_or_deleted_adds_only_its_new_rows(collector, tmp_path, later, expected):
    for rounds in ([0, 1, 2], later):
        (tmp_path / "ledger.csv").write_bytes((HEADER + "".join(map(row, rounds))).encode())
        rows = collect(collector, tmp_path)
    assert "".join(each["round"] for each in rows) == expected


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.open("ab", 0).write(b"r,1,wa")])
def test_the_file_is_mended_after_a_deletion_or_a_kill_in_mid_write(collector, tmp_path, damage):
    (tmp_path / "ledger.csv").write_bytes((HEADER + row(0) + row(1)).encode())
    whole = collect(collector, tmp_path)
    damage(collector.testbed.path / ledgers.FILE)
    assert collect(collector, tmp_path) == whole and len(whole) == 2


def test_a_released_ledger_is_widened_and_collected(collector, tmp_path):
    columns = LEDGER_COLUMNS[:-1]
    (tmp_path / "ledger.csv").write_bytes(f"{','.join(columns)}\r\n{row(4)[:-3]}\r\n".encode())
    StateDir(tmp_path).load()
    assert list(read_csv(tmp_path / "ledger.csv")[0]) == list(LEDGER_COLUMNS)
    assert [(each["round"], each["recorded"]) for each in collect(collector, tmp_path)] == [("4", "")]


def test_a_devices_rows_stay_text_and_bear_its_own_name(collector, tmp_path):
    hostile = row(0, device="other", note="=cmd()", meter=" @x", covers="a\x1b[2J", joules=-1.5e-05, grams="-1+cmd")
    junk = "\0" * 70_000 + "\r\n" + 'r,1,"torn\r\n'
    (tmp_path / "ledger.csv").write_bytes((HEADER + hostile + junk + row(2)).encode())
    collect(collector, tmp_path)
    first, second = collect(collector, tmp_path)
    cells = [first[key] for key in ("device", "note", "meter", "covers", "joules", "grams")]
    assert cells == ["pi", "'=cmd()", "'@x", "a [2J", "-1.5e-05", "'-1+cmd"] and second["round"] == "2"


def test_a_log_is_bounded_and_one_that_began_again_replaces_the_old(collector):
    for first in range(0, 1200, 200):
        lines = tuple(LogLine(number, 1.0, "a\x1b[2Jb") for number in range(first, first + 200))
        assert hear(collector, Health(("logs",), log_first=first, log_end=first + 200, log=lines)) is None
    kept = collector.store.log("pi")
    assert (len(kept), kept[-1].number, kept[-1].text) == (KEPT_LINES, 1199, "a [2Jb")
    hear(collector, Health(("logs",), log_end=1, log=(LogLine(0, 2.0, "new"),)))
    assert [line.text for line in collector.store.log("pi")] == ["new"]


@pytest.mark.parametrize(
    "fields",
    [
        {"readings": [{"temperature_celsius": float("nan")}]},
        {"readings": [{"battery": 7.0}]},
        {"readings": [{}] * 5},
        {"software": {"python": "3\n"}},
        {"log_end": 1, "log": [{"number": 0, "at": 1e30, "text": ""}]},
        {"log_end": 1, "log": [{"number": 0, "at": 1.0, "text": "x" * 501}]},
        {"sleep_s": 1e99},
    ],
)
def test_a_report_that_is_out_of_range_is_dropped(collector, fields):
    packet = [PROTOCOL_VERSION, "Health", {"shares": ["health", "logs"]} | fields, b""]
    collector.receive(topics.health("pi"), msgpack.packb(packet), 5.0)
    collector.flush()
    assert (collector.store.device("pi").shares, collector.store.device("pi").last_seen) == ((), 5.0)


def test_a_flood_and_a_stranger_are_not_stored(collector):
    hear(collector, *(Health(("health",), readings=(Readings(0, float(n)),)) for n in range(100)))
    hear(collector, Health(("health",)), name="stranger")
    assert list(collector.store.devices()) == ["pi"]
    assert collector.store.device("pi").readings["temperature_celsius"].value == MAX_MESSAGES - 1


def test_a_devices_state_follows_what_is_heard_and_what_it_shares(collector, monkeypatch):
    def status(at):
        monkeypatch.setattr("time.time", lambda: at)
        return known_status(collector.testbed, []).devices[0]

    assert (status(1000).state, status(1000).last_seen) == ("offline", None)
    hear(collector, Health(("health", "details"), 1, (Readings(30.0, battery=0.5),)), CheckIn(incarnation=1))
    assert (status(1100).state, status(1200).state, status(1100).health["battery"].at) == ("online", "offline", 970)
    hear(collector, Health(("health", "details"), 1, sleep_s=3600.0))
    assert (status(4000).state, status(4000).next_wake, status(4700).state) == ("asleep", 4600, "offline")
    hear(collector, Health(("health",), 2, (Readings(0.0, 50.0),)), LastWill(1))
    assert (status(1001).state, list(status(1001).health)) == ("online", ["temperature_celsius"])
    hear(collector, LastWill(2))
    assert status(1001).state == "offline"
    failing = CheckIn("r", 3, result=TaskResult(4, "train", problem="no memory"))  # its owner now shares nothing
    hear(collector, failing, now=2000.0), hear(collector, failing, now=2100.0)
    last = status(9000)
    assert (last.state, last.health, last.last_error, last.last_error_at) == ("quiet", {}, "Round 5: no memory", 2000)


def test_a_damaged_store_names_its_cure(tmp_path):
    testbed = make_testbed(tmp_path)
    (testbed.private / "health.sqlite").write_text("not a database " * 20)
    with pytest.raises(Refused, match="delete it"):
        known_status(testbed, [])


def test_an_agent_of_the_first_release_is_offline_with_the_cure_until_it_is_upgraded(collector, monkeypatch):
    monkeypatch.setattr("lowtide.testbed.status.discover", lambda *_: Discovery("", {"pi"}))
    collector.receive(topics.up("pi"), msgpack.packb([1, "CheckIn", {"life": 7}, b""]), time.time())
    collector.flush()
    for status in (known_status(collector.testbed, []), read_status(collector.testbed)):
        assert status.devices[0].state == "offline" and status.devices[0].note.endswith("Upgrade Lowtide on pi.")
    with pytest.raises(Refused, match="Upgrade Lowtide on pi"):
        read_log(collector.testbed, "pi")
    hear(collector, CheckIn(incarnation=2), now=time.time())
    assert [(each.state, each.note) for each in known_status(collector.testbed, []).devices] == [("online", "")]


def test_a_device_that_takes_a_revoked_ones_name_inherits_neither_its_state_nor_its_log(collector, tmp_path):
    testbed = collector.testbed
    hear(collector, Health(("logs",), log_end=1, log=(LogLine(0, 1e9, "old"),)), now=time.time())
    revoke(testbed, "pi")
    enroll(testbed, "pi", tmp_path / "new.join", {})
    assert "pi  offline         never seen" in status_text(known_status(testbed, []))
    assert collector.store.log("pi") == []
