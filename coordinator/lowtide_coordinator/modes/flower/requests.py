"""What a ServerApp asks of the coordinator, and the answers, which are stored so that it can be run again."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from lowtide_core.flower.messages import FIRST_NODE_ID, Reply
from lowtide_core.protocol import records


@dataclass(frozen=True)
class AppMessage:
    """One message of an exchange."""

    node: int
    type: str
    group: str
    ttl_s: float
    limit_s: float
    parts: tuple[int, ...]  # its records, among the request's blobs

    @property
    def device_index(self) -> int:
        return self.node - FIRST_NODE_ID


@dataclass(frozen=True)
class AppRequest:
    """A frame from the ServerApp's process. `lowtide_core.flower.host.rounds` makes them."""

    kind: Literal["nodes", "waiting", "exchange", "end round", "done"]
    round: int
    cpu_s: float  # since the one before
    blobs: tuple[bytes, ...] = ()
    number: int = 0  # in the run
    at_least: int = 0  # nodes that it waits for
    messages: tuple[AppMessage, ...] = ()  # each to another node
    overruns: bool = False  # they train, though the run's last round is over
    metrics: tuple[tuple[str, str, float | None], ...] = ()  # the round's, each with its source
    names: tuple[str, ...] = ()  # of the model's arrays as a round ends, which are the blobs

    def digest(self) -> bytes:
        """Of all that decides the answer. An app may compute its time limits from the clock."""
        messages = tuple(replace(message, ttl_s=0.0, limit_s=0.0) for message in self.messages)
        blobs = tuple(hashlib.sha256(blob).digest() for blob in self.blobs)
        return hashlib.sha256(records.pack(replace(self, cpu_s=0.0, messages=messages, blobs=blobs))).digest()


@dataclass(frozen=True)
class Delivery:
    """What came of one message."""

    reply: Reply
    flag: str = ""  # for the round, if there is an error
    is_logged: bool = False  # whether that was reported as it arrived


@dataclass(frozen=True)
class Answer:
    """To a request for nodes, or to an exchange."""

    nodes: tuple[int, ...] = ()
    deliveries: tuple[Delivery, ...] = ()
    request: bytes = b""  # its digest
