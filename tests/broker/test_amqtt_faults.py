"""One test for each fault of stock amqtt 0.12.1, spoken in raw MQTT so that no client library hides it."""

import socket
import struct
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from lowtide_broker import client_socket as line
from lowtide_broker.access import Tokens
from lowtide_broker.embedded import embedded_broker

USERS = ["coordinator", "a", "b", *(f"d{n}" for n in range(150))]
TOKENS = Tokens({user: f"token of {user}" for user in USERS})
CONNACK, PUBLISH, PUBACK, SUBACK, PINGRESP = 2, 3, 4, 9, 13


def field(text):
    return struct.pack(">H", len(text)) + text.encode()


class Client:
    def __init__(self, port, user, *, token=None, client_id=None, keepalive=60, clean=True, will=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream, self.inbox = self.socket.makefile("rb"), []
        flags = 0xC0 | clean << 1 | (0x0C if will else 0)
        names = [client_id or user, *([will, "gone"] if will else []), user, token or f"token of {user}"]
        self.send(0x10, field("MQTT") + struct.pack(">BBH", 4, flags, keepalive) + b"".join(map(field, names)))
        self.admitted = self.expect(CONNACK)[1] == 0

    def send(self, first, body=b"", claimed=None):
        length, head = len(body) if claimed is None else claimed, bytes([first])
        while length > 127:
            head, length = head + bytes([length & 127 | 128]), length >> 7
        self.socket.sendall(head + bytes([length]) + body)

    def expect(self, wanted):
        """The next packet of that kind. Publications that come first go to the inbox. None if the line closes."""
        try:
            while first := self.stream.read(1):
                length = shift = 0
                while (byte := self.stream.read(1)[0]) & 128:
                    length, shift = length | (byte & 127) << shift, shift + 7
                body = self.stream.read(length | byte << shift)
                if first[0] >> 4 == PUBLISH:
                    qos, end = first[0] >> 1 & 3, 2 + int.from_bytes(body[:2])
                    self.inbox.append((body[2:end].decode(), body[end + 2 * qos :], qos))
                if first[0] >> 4 == wanted:
                    return body
        except ConnectionResetError:
            pass
        return None

    def publish(self, topic, data=b"x", qos=1, retain=False):
        self.send(0x30 | qos << 1 | retain, field(topic) + b"\0\1" * qos + data)
        return self.expect(PUBACK) if qos else None

    def subscribe(self, topic):
        self.send(0x82, b"\0\1" + field(topic) + b"\1")
        assert self.expect(SUBACK) is not None
        return self

    def received(self):
        """All that was routed to it before now."""
        self.send(0xC0)
        assert self.expect(PINGRESP) is not None
        return [(topic, data) for topic, data, _ in self.inbox]

    def leave(self):
        self.send(0xE0)
        assert self.expect(None) is None

    def drop(self):
        self.stream.close()
        self.socket.close()


@pytest.fixture
def connect():
    clients = []
    with embedded_broker(TOKENS) as broker:

        def connect(user, **options):
            clients.append(client := Client(broker.port, user, **options))
            return client

        connect.port = broker.port
        yield connect
    for client in clients:
        client.drop()


@pytest.fixture
def head(connect):
    return connect("coordinator").subscribe("lowtide/up/+")


def test_a_retained_message_is_sent_on_subscribing_only_and_to_its_reader_only(connect, head):
    connect("a").subscribe("lowtide/down/a")
    head.publish("lowtide/down/a", b"private", retain=True)
    head.publish("lowtide/all/schedule", b"public", retain=True)
    other = connect("b")
    assert other.received() == []
    assert other.subscribe("#").received() == [("lowtide/all/schedule", b"public")]


def test_no_will_follows_a_clean_goodbye(connect, head):
    for _ in range(30):
        connect("a", will="lowtide/up/a").leave()
    assert head.received() == []


def test_a_will_follows_a_dropped_socket(connect, head):
    connect("a", will="lowtide/up/a").drop()
    assert head.expect(PUBLISH).endswith(b"gone")


def test_a_silent_client_is_cut_and_its_will_published(connect, head):
    silent = connect("a", keepalive=1, will="lowtide/up/a")
    assert silent.expect(None) is None and head.expect(PUBLISH).endswith(b"gone")


def test_nothing_is_queued_or_resumed_for_a_persistent_session(connect, head):
    connect("a", clean=False).subscribe("lowtide/down/a").leave()
    head.publish("lowtide/down/a")
    assert connect("b", client_id="a", clean=False).received() == connect("a", clean=False).received() == []


def test_all_that_was_acknowledged_before_a_goodbye_arrives_in_order(connect, head):
    sender = connect("a")
    for number in range(20):
        sender.publish("lowtide/up/a", bytes([number]))
    sender.leave()
    assert [data[0] for _, data in head.received()] == list(range(20))


@pytest.mark.parametrize("clean", [True, False])
def test_a_second_login_closes_the_first_and_keeps_receiving(connect, head, clean):
    old, new = connect("a", clean=clean), connect("a", clean=clean).subscribe("lowtide/down/a")
    assert old.expect(None) is None
    head.publish("lowtide/down/a")
    assert len(new.received()) == 1


def test_a_crowd_can_join_and_subscribe_while_nothing_is_lost(connect, head):
    head.publish("lowtide/all/schedule", retain=True)

    def join(user):
        client = connect(user).subscribe("lowtide/all/schedule")
        client.publish(f"lowtide/up/{user}")
        return len(client.received())

    with ThreadPoolExecutor(150) as crowd:
        assert list(crowd.map(join, USERS[3:])) == [1] * 150
    assert len(head.received()) == 150


def test_overlapping_filters_give_one_copy_at_the_lower_qos(connect, head):
    sender = connect("a")
    head.subscribe("lowtide/#")
    sender.publish("lowtide/up/a", qos=0)
    sender.received()
    assert len(head.received()) == 1 and head.inbox[0][2] == 0


def test_publishing_to_a_dollar_topic_closes_the_line(connect):
    assert connect("a").publish("$SYS/x") is None


def test_an_oversize_packet_closes_the_line_before_it_is_read(connect):
    client = connect("a")
    client.send(0x32, claimed=200_000_000)
    assert client.expect(None) is None


def test_a_wider_filter_gets_round_no_rule(connect):
    nosy = connect("b").subscribe("lowtide/#").subscribe("lowtide/up/+")
    connect("a").publish("lowtide/up/a")
    assert nosy.received() == []


def test_a_will_on_a_forbidden_topic_is_refused(connect):
    assert not connect("a", will="lowtide/up/b").admitted


@pytest.mark.parametrize("intruder", [{"user": "a", "token": "wrong"}, {"user": "b", "client_id": "a"}])
def test_nobody_evicts_another(connect, head, intruder):
    victim = connect("a").subscribe("lowtide/down/a")
    assert connect(**intruder).admitted == (intruder["user"] == "b")
    head.publish("lowtide/down/a")
    assert len(victim.received()) == 1


def test_a_stalled_reader_pins_nobody_elses_traffic_and_is_cut(connect, head, monkeypatch):
    monkeypatch.setattr(line, "MAX_BACKLOG_BYTES", 4 << 20)
    connect("a", will="lowtide/up/a").subscribe("lowtide/down/a")
    tracemalloc.start()
    for _ in range(30):
        head.publish("lowtide/down/a", bytes(1 << 20))
        head.publish("lowtide/down/b", bytes(1 << 20))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25 << 20 and head.received() == [("lowtide/up/a", b"gone")]


def test_a_socket_that_never_logs_in_is_cut(connect, monkeypatch):
    monkeypatch.setattr(line, "CONNECT_S", 0.1)
    with socket.create_connection(("127.0.0.1", connect.port), timeout=30) as stranger:
        assert stranger.recv(1) == b""


def test_shutdown_waits_for_no_stalled_client():
    with embedded_broker(TOKENS) as broker:
        stranger = socket.create_connection(("127.0.0.1", broker.port), timeout=30)
        client = Client(broker.port, "a")
        time.sleep(0.05)
    with stranger:
        assert stranger.recv(1) == b"" and client.expect(None) is None
    client.drop()
