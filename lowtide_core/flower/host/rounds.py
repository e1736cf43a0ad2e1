"""Divides what a ServerApp does into Lowtide's rounds, and makes each of its requests. Flower's Grid has no rounds."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .channel import DONE, END_ROUND, EXCHANGE, NODES, STOP, WAITING, Channel, is_training
from .forking import end_process
from .results import Results

_BEFORE_ROUNDS = {"get_parameters", "get_properties"}  # the types of message that are no round's work


class Stopped(BaseException):
    """The run has ended before the app. This unwinds it, so that it closes its files."""


class Rounds:
    """A round ends when a strategy configures its next training or, without one, when the messages begin to repeat."""

    def __init__(self, channel: Channel, results: Results, count: int, selects: bool) -> None:
        self._channel, self.results, self._count = channel, results, count
        self.selects = selects  # whether Lowtide chooses each round's nodes
        self.nodes: list[int] = []
        self._number, self._is_over, self._cpu_s = 0, False, 0.0
        self._types: set[str] = set()  # of the open round's messages
        self._group, self._has_strategy = "", False
        self._configuring: FrameType | None = None  # the call in which a strategy configured its training

    def begin(self) -> None:
        self._cpu_s = time.process_time()
        self.wait_for_nodes(0)

    def wait_for_nodes(self, count: int) -> None:
        self.nodes = self._request({"kind": NODES, "at_least": count})[0]["nodes"]

    def on_waiting(self) -> None:
        self._send({"kind": WAITING})

    def on_sampling(self, configuring: FrameType | None) -> None:
        """The app asks for nodes to work with, within that call of a strategy's if there is one."""
        if configuring is None:
            if self.selects and self._types and not self._has_strategy:  # Flower's servers also ask for their logs
                self._next()
        elif configuring is not self._configuring:
            if self._configuring is not None or any(map(is_training, self._types)):
                self._next()
            self._configuring, self._has_strategy = configuring, True

    def on_sending(self, types: set[str], group: str) -> None:
        """Workflows with several exchanges in a round, such as SecAgg+, give them all its number as their group."""
        if not (types := types - _BEFORE_ROUNDS):
            return
        group, repeated = group if group.isdigit() and int(group) else "", types & self._types
        if group and self._group:
            is_next = group != self._group
        else:
            is_next = any(map(is_training, repeated)) if any(map(is_training, self._types)) else bool(repeated)
        if is_next:
            self._next()
        self._types, self._group = self._types | types, group or self._group

    def exchange(self, messages: list[dict[str, Any]], parts: Sequence[bytes]) -> list[tuple[Any, bytes]]:
        """For each message, its reply's error or None, and its content."""
        overruns = self._is_over and any(is_training(message["type"]) for message in messages)
        answer, contents = self._request({"kind": EXCHANGE, "messages": messages, "overruns": overruns}, parts)
        return list(zip(answer["errors"], contents))

    def end(self, kind: str = DONE) -> None:
        """Of the app or of a round. Lowtide answers only the latter."""
        model = self.results.model()
        self._send({"kind": kind, "metrics": self.results.new_metrics(), "names": list(model)}, [*model.values()])

    def _next(self) -> None:
        self._types, self._group, self._configuring = set(), "", None
        if self._number + 1 == self._count:
            self._is_over = True
            return
        self.end(END_ROUND)
        self._receive()
        self._number += 1
        self.wait_for_nodes(0)

    def _request(self, header: dict[str, Any], blobs: Sequence[bytes] = ()) -> tuple[dict[str, Any], list[bytes]]:
        self._send(header, blobs)
        return self._receive()

    def _send(self, header: dict[str, Any], blobs: Sequence[bytes] = ()) -> None:
        sys.stdout.flush()
        before, self._cpu_s = self._cpu_s, time.process_time()
        self._channel.send(header | {"round": self._number, "cpu_s": self._cpu_s - before}, blobs)

    def _receive(self) -> tuple[dict[str, Any], list[bytes]]:
        answer, blobs = self._channel.receive()
        if STOP not in answer:
            return answer, blobs
        if threading.current_thread() is not threading.main_thread():
            end_process()  # the older Server would take an exception for a client's failure, and carry on
        raise Stopped
