"""Calls the ClientApp with one message after another. Each comes with its node's whole context, so any may be next."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import forking
from .channel import LOADED, LONGEST_TEXT, RAISED, REPLY, SERVER_NODE_ID, Channel
from .loading import RUN_ID, act_as, explain, flower_version, load, seed_generators


class _WorkClock:
    """CPU time without that of imports. Simulated devices share a process, so the first would pay for them all."""

    def __init__(self) -> None:
        self._importing, self._imports_s, self._import = False, 0.0, builtins.__import__
        builtins.__import__ = self._timed

    def seconds(self) -> float:
        children = os.times()  # such as a DataLoader's workers, once they have ended
        return time.process_time() + children.children_user + children.children_system - self._imports_s

    def _timed(self, name: str, *arguments: Any, **options: Any) -> Any:
        if self._importing or name in sys.modules:
            return self._import(name, *arguments, **options)
        self._importing, began = True, time.thread_time()
        try:
            return self._import(name, *arguments, **options)
        finally:
            self._importing = False
            self._imports_s += time.thread_time() - began


def serve(channel: Channel, setup: dict[str, Any]) -> None:
    load_client(setup)(channel)


def load_client(setup: dict[str, Any]) -> Callable[[Channel], None]:
    version = flower_version(setup)
    from flwr.client import ClientApp

    return functools.partial(_serve, load(setup["client"], setup["folder"], ClientApp), setup, version)


def _serve(app: Any, setup: dict[str, Any], version: str, channel: Channel) -> None:
    forking.end_on_hang_up(channel)
    channel.send({"kind": LOADED, "version": version, "pid": os.getpid()})
    clock = _WorkClock()
    while True:
        call, (content, state) = channel.receive()
        seed_generators(call["seed"])
        began, error = clock.seconds(), None
        try:
            content, state, error = _call(app, setup["config"], call, content, state)
        except (Exception, SystemExit) as raised:  # the state stays as it was, as under Flower
            traceback.print_exc()
            content, error = b"", (RAISED, explain(raised, setup))
        sys.stdout.flush()
        channel.send({"kind": REPLY, "error": error, "cpu_s": max(0.0, clock.seconds() - began)}, [content, state])


def _call(
    app: Any, config: dict[str, Any], call: dict[str, Any], content: bytes, state: bytes
) -> tuple[bytes, bytes, tuple[int, str] | None]:
    from flwr.common import Context, Message, serde
    from flwr.common.config import parse_config_args
    from flwr.proto.message_pb2 import Message as ProtoMessage, Metadata

    from .records import pack, unpack

    node = call["node"]
    act_as(node)
    names = {"message_id": call["id"], "group_id": call["group"], "message_type": call["type"]}
    route = {"run_id": RUN_ID, "src_node_id": SERVER_NODE_ID, "dst_node_id": node}
    proto = ProtoMessage(metadata=Metadata(**names, **route, ttl=call["ttl_s"], created_at=time.time()))
    proto.content.SetInParent()
    proto.content.MergeFromString(content)
    node_config = call["node_config"] | (parse_config_args([call["own_config"]]) if call["own_config"] else {})
    context = Context(RUN_ID, node, node_config, unpack(state), dict(config))
    reply = app(serde.message_from_proto(proto), context)
    if not isinstance(reply, Message):
        raise TypeError(f"the ClientApp returned {type(reply).__name__}, and not a Message")
    if reply.has_error():
        return b"", pack(context.state), (int(reply.error.code), (reply.error.reason or "")[:LONGEST_TEXT])
    return pack(reply.content), pack(context.state), None
