import contextlib
import math

import msgpack
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lowtide_core import PROTOCOL_VERSION
from lowtide_core.accounting.ledger import Entry
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.arrays import pack_arrays, unpack_arrays
from lowtide_core.protocol.messages import CheckIn, Chunk, ChunkRequest, Estimates, PayloadRef, TaskResult
from lowtide_core.protocol.records import Malformed

counts = st.integers(0, 10**9)
amounts = st.none() | st.floats(0, 1e12)
digests = st.binary(min_size=32, max_size=32)
entries = st.builds(Entry, counts, st.sampled_from(["training", "sleep"]), grams=amounts, note=st.text(max_size=20))
results = st.builds(
    TaskResult, counts, st.text(max_size=9), counts, amounts, payload=st.builds(PayloadRef, digests, counts)
)
estimates = st.builds(Estimates, counts, counts, st.binary(min_size=16, max_size=16))
messages = st.one_of(
    st.builds(ChunkRequest, digests, counts, st.lists(counts).map(tuple), st.booleans()),
    st.builds(Chunk, digests, counts),
    st.builds(CheckIn, entries=st.lists(entries, max_size=3).map(tuple), result=results, estimates=estimates),
)
plain = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5) | st.binary(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["round", "activity", "size"]), inner),
    max_leaves=8,
)


def packed(kind, **values):
    return msgpack.packb([PROTOCOL_VERSION, kind, values, b""])


@given(messages, st.binary())
def test_a_message_survives_the_wire(message, body):
    packet = wire.encode(message, body)
    assert wire.decode(bytes(packet)) == (message, body)
    assert len(packet) == len(bytes(packet))


@given(messages, st.data())
def test_damage_gives_a_message_or_malformed_and_nothing_else(message, data):
    payload = bytearray(bytes(wire.encode(message)))
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(Malformed):
        decoded, body = wire.decode(bytes(payload))
        assert wire.decode(bytes(wire.encode(decoded, body))) == (decoded, body)


@given(st.sampled_from(["run", "sequence", "entries", "result", "estimates", "details"]), plain)
def test_a_field_of_any_type_is_checked_and_never_coerced(name, value):
    with contextlib.suppress(Malformed):
        decoded, _ = wire.decode(packed("CheckIn", **{name: value}))
        assert type(decoded.run) is str and type(decoded.sequence) is int
        assert all(type(entry) is Entry for entry in decoded.entries)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (msgpack.packb([1, "CheckIn", {}, b""]), "protocol version 1"),
        (msgpack.packb({"kind": "CheckIn"}), "not a Lowtide message"),
        (packed("CheckIn", result={"round": 0, "kind": "", "loss": math.nan}), "float"),
        (packed("ChunkRequest", digest=10**10, sequence=0), "bytes"),
        (b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00K\x01.", "not msgpack"),
        (b"\x91" * 100_000, "not msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not msgpack"),
        (bytes(2_000_001), "over the limit"),
    ],
    ids=range(8),
)
def test_what_is_not_a_message_is_refused(payload, cause):
    with pytest.raises(Malformed, match=cause):
        wire.decode(payload)


def test_a_field_from_a_later_release_is_ignored_in_a_check_in_and_never_in_instructions():
    assert wire.decode(packed("CheckIn", round=3, battery=0.5))[0] == CheckIn(round=3)
    for payload in (packed("Instructions", run="", incarnation=1, sequence=1, round=0, mask=1), packed("Hello")):
        with pytest.raises(wire.VersionMismatch) as raised:
            wire.decode(payload)
        assert raised.value.advice("the coordinator", "pi").endswith("Upgrade Lowtide on pi.")


@given(arrays(st.sampled_from(["u1", "<f2", ">f4", "<i8", "?"]), array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_in_any_byte_order(array):
    np.testing.assert_array_equal(unpack_arrays(pack_arrays({"x": array.T}))["x"], array.T)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("|O", [1]), ("<f8", [10**9, 10**9]), ("<f8", [-1]), ("<f8", [2**62] * 200_000)],  # that product takes minutes
    ids=range(4),
)
def test_an_array_that_lies_about_itself_is_refused(dtype, shape):
    with pytest.raises(Malformed):
        unpack_arrays(msgpack.packb({"x": {"dtype": dtype, "shape": shape, "data": bytes(8)}}))


@pytest.mark.parametrize("name", ["", "a/b", "+", "#", "$SYS", "coordinator", "a b", "..", "x" * 65, "a\n"])
def test_a_name_that_a_topic_would_read_specially_is_no_device_name(name):
    assert not topics.is_device_name(name)


def test_link_bytes_counts_the_mqtt_framing():
    assert wire.link_bytes("a/b", 100) == 2 + 5 + 2 + 100 + 4
    assert wire.link_bytes("a/b", 200) == 3 + 5 + 2 + 200 + 4
