"""The confined process's work: it loads the run's code, and serves the agent's calls one at a time."""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from device_agent.bundles import frames
from device_agent.bundles.flower import AppWorker
from device_agent.bundles.frames import CODE, DONE, LENGTH, Frame, Opening, packed
from device_agent.runtime.learner import Learner
from lowtide_core.bundles import parts
from lowtide_core.bundles.parts import CodeConfig
from lowtide_core.compression.codecs import Compression
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.errors import Failed, Refused
from lowtide_core.files import cache_folder
from lowtide_core.learning.settings import LocalFiles, TaskConfig, own_name
from lowtide_core.learning.split.cut import Cut, DeviceHalf, Splittable
from lowtide_core.learning.tensors import join_groups, split_groups
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import ModelUse
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.user_code import place_of
from lowtide_core.learning.workloads import open_workload
from lowtide_core.learning.workloads.base import CollectsData, PoolsData, SendsPartitions, Traceable
from lowtide_core.learning.workloads.interface import Context, Update
from lowtide_core.limits import MAX_TEXT
from lowtide_core.plugins.objects import FOLDER
from lowtide_core.processes.watchdog import WATCHDOG, Heartbeat
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors

_NO_MEMORY = re.compile("t allocate memory|bad_alloc|failed to map segment")  # from torch, C++ and the loader
_LONGEST_CAUSE = MAX_TEXT - 300  # which leaves room for a place and a cure


class _Worker:
    """The device's learner, behind the calls of RemoteWorkload and RemoteLearner."""

    def __init__(self, opening: Opening, code: Path) -> None:
        config, WATCHDOG.timeout_s = records.unpack(opening.config, CodeConfig), opening.timeout_s
        delivered = _enter_bundle(opening, code)
        own = replace(opening.own, **{part: name for part, name in delivered.items() if hasattr(LocalFiles, part)})
        self._opened = open_workload(_with_files(config, own, delivered), config.model_spec)
        codec = UpdateCodec(config.model_spec, Compression(), 0)  # never used: the agent packs the updates
        self._learner = Learner(self._opened, codec, config.algorithm.with_local_file(own.algorithm))
        self._index = config.device_index
        self._head: DeviceHalf | None = None

    def answer(self, call: Frame) -> Frame:
        workload = self._learner.workload
        match call.kind:
            case "on_device":
                self._learner = replace(self._learner, workload=(workload := self._opened.on_device(self._index)))
                work, lacks = records.pack(workload.spec.work), workload.config.why_no_code()
                return Frame(DONE, body=work, text=lacks, number=float(workload.knows_samples))
            case "with_partition":
                workload = workload.provide(SendsPartitions).with_partition(call.body)
                self._learner = replace(self._learner, workload=workload)
            case "prepare":
                return Frame(DONE, number=workload.prepare(self._index))
            case "graph_requests":
                dimensions, use = records.unpack(call.body, tuple[Dimensions, ModelUse])
                requests = workload.provide(Traceable).graph_requests(dimensions, use, self._index)
                return Frame(DONE, body=records.pack(requests))
            case "with_graphs":
                workload = workload.provide(Traceable).with_graphs(records.unpack(call.body, Graphs))
                self._learner = replace(self._learner, workload=workload)
            case "check_own_copy":
                workload.provide(Traceable).check_own_copy()
            case "warm_up":
                workload.warm_up()
            case "learn":
                state, given = split_groups(call.tensors("state")), (call.tensors("model"), call.tensors("extras"))
                update = self._learner.train(*given, call.round, self._index, state)
                return _trained(update, join_groups(state))
            case "advance" if self._head is not None:
                batch = self._head.advance(call.body)
                return Frame(DONE, body=batch, number=1) if isinstance(batch, bytes) else Frame(DONE)
            case "head_tensors" if self._head is not None:
                return Frame(DONE, packed(model=self._head.tensors()))
            case _:
                return self._in_context(call, workload.context(call.round, call.device, call.tensors("state")))
        return Frame(DONE)

    def _in_context(self, call: Frame, context: Context) -> Frame:
        workload, model, answer = self._learner.workload, call.tensors("model"), Frame(DONE)
        match call.kind:
            case "train":
                return _trained(workload.train(model, context), context.state)
            case "initial":
                answer = Frame(DONE, packed(model=workload.initial(context)))
            case "collect":
                workload.provide(CollectsData).collect(model, context)
            case "export_data":
                data = workload.provide(PoolsData).export_data(context)
                assert isinstance(data, bytes)
                answer = Frame(DONE, body=data)
            case "open_head":
                self._head = workload.provide(Splittable).open_head(records.unpack(call.body, Cut), model, context)
            case "evaluate" | "validate" | "evaluate_locally" | "probe":
                answer = Frame(DONE, packed(getattr(workload, call.kind)(model, context)))
        return replace(answer, arrays=answer.arrays | packed(state=context.state))


def _trained(update: Update, state: Tensors) -> Frame:
    arrays = packed(update.metrics, model=update.tensors, extras=update.extras, state=state)
    return Frame(DONE, arrays, number=update.weight)


def _enter_bundle(opening: Opening, code: Path) -> dict[str, str]:
    """Each delivered part as a setting would name it. The folder of the main one becomes the current folder."""
    if (objects := code / f".{FOLDER}").is_dir():
        (cache_folder() / FOLDER).mkdir(parents=True, exist_ok=True)
        (cache_folder() / FOLDER / "bundled").symlink_to(objects)
    entries = opening.entry_points
    main = (entries[part].path for part in (parts.WORKLOAD, parts.MODEL, *entries) if part in entries)
    os.chdir(code / Path(next(filter(None, main), "")).parent)
    return {
        part: ":".join(filter(None, (entry.path and str(code / entry.path), entry.name)))
        for part, entry in entries.items()
    }


def _with_files(config: CodeConfig, own: LocalFiles, delivered: dict[str, str]) -> TaskConfig:
    """A device's own loss and metrics are in its model's file, and delivered ones each have a file of their own."""
    task = config.task_config.with_local_files(own, config.model_spec)
    names = task.training.loss or "", *task.training.metrics
    loss, *metrics = (delivered.get(parts.FUNCTION + own_name(name), name) for name in names)
    return replace(task, training=replace(task.training, loss=loss or None, metrics=tuple(metrics)))


class _Heartbeats:
    """Stands in for the watchdog's pipe. Only the thread that serves the calls may write to the channel."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._thread = channel, (os.getpid(), threading.get_ident())

    def send(self, heartbeat: Heartbeat) -> None:
        if heartbeat.thread == self._thread:
            what, timeout_s = heartbeat.call or ("", 0.0)
            self._channel.sendall(bytes(Frame(frames.HEARTBEAT, text=what, number=timeout_s)))


def serve(descriptor: int, traceback_descriptor: int, folder: Path) -> None:
    """Until the agent closes the channel."""
    faulthandler.enable(traceback_descriptor)
    faulthandler.register(signal.SIGUSR1, traceback_descriptor)
    channel, worker = socket.socket(fileno=descriptor), None
    channel.set_inheritable(False)
    WATCHDOG.pipe, calls = _Heartbeats(channel), channel.makefile("rb")
    while length := calls.read(LENGTH.size):
        try:
            call = records.unpack(calls.read(LENGTH.unpack(length)[0]), Frame)
            if worker is None:
                opening = records.unpack(call.body, Opening)
                kind = AppWorker if parts.FLOWER_APP in opening.entry_points else _Worker
                worker, answer = kind(opening, folder / CODE), bytes(Frame(DONE))
            else:
                answer = bytes(worker.answer(call))
        except Exception as error:
            answer = bytes(_failure(error, folder / CODE))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        channel.sendall(answer)


def _failure(error: Exception, code: Path) -> Frame:
    causes = list(_chain(error))
    for cause in causes:
        traceback.clear_frames(cause.__traceback__)  # which may hold all the memory that there is
    text = str(error) if isinstance(error, Refused | Failed) else f"{type(error).__name__}: {error}"
    text = text.replace(f"{code}{os.sep}", "").encode(errors="replace").decode()[:_LONGEST_CAUSE]
    if (place := next(filter(None, map(place_of, reversed(causes))), "")) not in text:
        text = f"{text.rstrip('.')},{place}."
    if isinstance(error, DataUnavailable):
        return Frame(frames.NO_DATA, text=text)
    if any(isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)) for cause in causes):
        return Frame(frames.OUT_OF_MEMORY, text=text)
    if isinstance(causes[-1], ModuleNotFoundError):
        text += " Install that package on this device."
    elif isinstance(causes[-1], PermissionError):
        text += (
            f" Delivered code runs confined, as user {os.getuid()}. The device's data must be readable by that user."
        )
    elif isinstance(causes[-1], FileNotFoundError):
        text += " If that file belongs with the code, name it in code.include."
    return Frame(frames.REFUSED, text=text)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):  # it may be a cycle
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
