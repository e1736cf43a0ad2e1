"""Frames between Lowtide and an app's process: a JSON header, then any number of byte strings. Both sides use it."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

# The kinds of frame that an app's process sends.
LOADED, FAILED, REPLY = "loaded", "failed", "reply"
NODES, EXCHANGE, END_ROUND, DONE = "nodes", "exchange", "end round", "done"
WAITING = "waiting"  # for more nodes, perhaps briefly. It has no answer, since its moment differs from run to run

STOP = "stop"  # a key of the answer to a request that comes after the run's end

# Where a metric comes from. The server may also evaluate the initial model.
SERVER, CLIENTS, TRAINING, INITIAL = "server", "clients", "training", "initial"

# Flower's codes for the errors that its runtime gives an app in place of a reply.
RAISED, NO_REPLY, NODE_UNAVAILABLE = 2, 4, 5

SERVER_NODE_ID = 1  # Flower's
LONGEST_TEXT = 1_500

_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES, _MAX_BLOB_BYTES = 256 << 20, 2 << 30


@dataclass(frozen=True)
class Channel:
    """One end of a pair of pipes, or of a socket."""

    reader: IO[bytes]
    writer: IO[bytes]

    def send(self, header: dict[str, Any], blobs: Sequence[bytes] = ()) -> None:
        text = json.dumps([header, [len(blob) for blob in blobs]]).encode()
        self.writer.writelines([_LENGTH.pack(len(text)), text, *blobs])
        self.writer.flush()

    def receive(self) -> tuple[dict[str, Any], list[bytes]]:
        """Raises EOFError once the other side has gone, and ValueError if what came is not a frame."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, _LENGTH.size))
        header, sizes = json.loads(self._read(length, _MAX_HEADER_BYTES))
        return header, [self._read(size, _MAX_BLOB_BYTES) for size in sizes]

    def _read(self, size: int, limit: int) -> bytes:
        if not 0 <= size <= limit:
            raise ValueError(f"it has {size:,} bytes, and the limit is {limit:,}")
        if len(data := self.reader.read(size)) < size:
            raise EOFError
        return data


def is_training(message_type: str) -> bool:
    return message_type.partition(".")[0] == "train"
