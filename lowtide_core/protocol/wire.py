"""A packet is one msgpack array: [protocol version, kind, fields, body].

Within a version, releases may add messages, and fields that have a default. Such a field is sent only when it is
used. An older coordinator ignores it in a check-in. Anywhere else it makes the older side ask to be upgraded,
because to ignore an instruction could give a wrong result.
"""

import dataclasses
import struct
from dataclasses import dataclass
from typing import get_args

import msgpack

from lowtide_core import PROTOCOL_VERSION, __version__
from lowtide_core.limits import MAX_PACKET_BYTES
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import CheckIn, Message
from lowtide_core.protocol.records import Blob, Malformed, UnknownField

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
_OPENINGS = {kind: b"\x94" + msgpack.packb(PROTOCOL_VERSION) + msgpack.packb(name) for name, kind in _KINDS.items()}
_CHECK_IN_FIELDS = {each.name for each in dataclasses.fields(CheckIn)}
_BIN32 = struct.Struct(">BI")


class VersionMismatch(Malformed):
    """A packet from a Lowtide that this one cannot work with."""

    def __init__(self, version: int) -> None:
        super().__init__(f"protocol version {version}")
        self.version = version

    def advice(self, sender: str, receiver: str) -> str:
        outdated = sender if self.version < PROTOCOL_VERSION else receiver
        ours = f"{receiver} (Lowtide {__version__})"
        fault = f"speaks protocol version {self.version}, and {ours} version {PROTOCOL_VERSION}"
        if self.version == PROTOCOL_VERSION:
            fault = f"uses a feature that {ours} lacks"
        return f"{sender} {fault}. Upgrade Lowtide on {outdated}."


@dataclass(slots=True)
class Packet:
    """A message with its encoding. The body stays apart, so that it is copied only at the socket."""

    message: Message
    head: bytes
    body: Blob

    def __len__(self) -> int:
        return len(self.head) + len(self.body)

    def __bytes__(self) -> bytes:
        assert isinstance(self.body, bytes)
        return self.head + self.body


def encode(message: Message, body: Blob = b"") -> Packet:
    head = _OPENINGS[type(message)] + records.pack(message) + _BIN32.pack(0xC6, len(body))
    return Packet(message, head, body)


def decode(packet: bytes) -> tuple[Message, bytes]:
    """The message and its body. Raises Malformed, and nothing else, whatever the packet."""
    if len(packet) > MAX_PACKET_BYTES:
        raise Malformed(f"{len(packet)} bytes is over the limit of {MAX_PACKET_BYTES}")
    match records.parse(packet):
        case [int(version), str(kind), *_] if version != PROTOCOL_VERSION or kind not in _KINDS:
            raise VersionMismatch(version)
        case [int(), str(kind), dict(values), bytes(body)]:
            if _KINDS[kind] is CheckIn:
                values = {name: value for name, value in values.items() if name in _CHECK_IN_FIELDS}
            try:
                return records.structure(values, _KINDS[kind]), body
            except UnknownField as error:
                raise VersionMismatch(PROTOCOL_VERSION) from error
    raise Malformed("not a Lowtide message")


def link_bytes(topic: str, packet_bytes: int) -> int:
    """What one QoS 1 publication puts on a link: the PUBLISH packet and its PUBACK."""
    remaining = 2 + len(topic) + 2 + packet_bytes
    return 1 + (remaining.bit_length() + 6) // 7 + remaining + 4
