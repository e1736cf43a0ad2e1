"""A learner whose work is done in the confined process. The modes use it like any other.

What comes back is checked here again, because the code in that process could have replaced the checks there.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

from device_agent.bundles import frames
from device_agent.bundles.frames import Frame, packed
from device_agent.bundles.policy import CodePolicy
from device_agent.bundles.process import CodeProcess
from device_agent.runtime.interruption import Interrupted
from device_agent.runtime.learner import Learner, LocalState
from lowtide_core.accounting.cost import CustomWork, WorkSize
from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.exits import printable
from lowtide_core.learning import user_code
from lowtide_core.learning.split.cut import Cut, DeviceHalf
from lowtide_core.learning.tensors import is_finite, join_groups, split_groups
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import GraphRequest, ModelUse
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.workloads.base import DIVERGED, CollectsData, ResolvedWorkload, Traceable
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.processes.watchdog import LOADING_FACTOR
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Blob

T = TypeVar("T")

_CLOSING_S = 1.0
_MAX_METRICS = 1024  # as in a TaskResult


class CodeHost:
    """Keeps a process for one run. After a crash it starts another, and repeats the calls that set the last one up."""

    def __init__(self, start: Callable[[], CodeProcess], policy: CodePolicy) -> None:
        self._start, self._policy = start, policy
        self._process: CodeProcess | None = None
        self._setup: dict[str, Frame] = {}
        self._pending: list[Frame] = []  # of those, the ones that the present process has yet to be sent
        self._closed, self._in_use = False, threading.Lock()

    @property
    def is_ready(self) -> bool:
        return self._process is not None and not self._pending

    def set_up(self, frame: Frame) -> Frame:
        """A call that a new process needs too, in the order of their first success."""
        answer = self.call(frame, LOADING_FACTOR)
        self._setup[frame.kind] = frame
        return answer

    def set_up_later(self, frame: Frame) -> None:
        """It goes ahead of the next call, so this does not block."""
        self._setup[frame.kind] = frame
        self._pending.append(frame)

    def call(self, frame: Frame, patience: float = 1) -> Frame:
        with self._in_use:
            try:
                if self._process is None and not self._closed:
                    self._process, self._pending = self._start(), list(self._setup.values())
                self._catch_up()
                return self._exchange(frame, patience)
            except Refused:  # the code raised an error, and its process is sound
                raise
            except BaseException:
                self._stop()
                if self._closed:
                    raise Interrupted from None
                raise

    def close(self) -> None:
        """From any thread. A call that is under way ends at once, with Interrupted."""
        self._closed = True
        if (process := self._process) is not None:
            process.kill()
        if self._in_use.acquire(timeout=_CLOSING_S):  # or else that call cleans up
            self._stop()
            self._in_use.release()

    def _catch_up(self) -> None:
        try:
            while self._pending:
                self._exchange(self._pending.pop(0), LOADING_FACTOR)
        except Refused as error:
            raise Failed(str(error)) from error

    def _exchange(self, frame: Frame, patience: float) -> Frame:
        if self._closed or self._process is None:
            raise Failed("The run has ended.")
        answer = self._process.call(frame, patience * self._policy.timeout_s)
        text = printable(answer.text)
        if answer.kind == frames.OUT_OF_MEMORY:
            limit = f"this device allows it {self._policy.memory_mb} MB (code_memory_mb)"
            raise Failed(f"The run's code ran out of memory: {limit}. {text}")
        if answer.kind != frames.DONE:
            raise (DataUnavailable if answer.kind == frames.NO_DATA else Refused)(text)
        return answer

    def _stop(self) -> None:
        if (process := self._process) is not None:
            process.close()
            self._process = None


class RemoteWorkload(ResolvedWorkload):
    """`local` is the same workload with no name that could load code. It answers what needs none."""

    def __init__(self, local: ResolvedWorkload, host: CodeHost) -> None:
        self._local, self._host, self._knows_samples = local, host, True
        self.config, self.spec, self._why_no_code = local.config, local.spec, ""
        self._graphs: Graphs | None = None

    @property
    def knows_samples(self) -> bool:
        return self._knows_samples

    @property
    def is_warm(self) -> bool:
        return self._host.is_ready

    def optional(self, interface: type[T]) -> T | None:
        """It has a device's half of each interface, and offers those that the real workload has."""
        return None if self._local.optional(interface) is None else cast(T, self)

    def on_device(self, device_index: int) -> Self:
        answer = self._host.set_up(Frame("on_device"))
        self._knows_samples, self._why_no_code = bool(answer.number), printable(answer.text)
        if self.spec.work is not None and self.spec.work.origin == "unknown":  # the device has sized it in a trial
            self.spec = replace(self.spec, work=records.unpack(answer.body, CustomWork))
        return self

    def with_partition(self, partition: Blob) -> Self:
        self._host.set_up(Frame("with_partition", body=_as_bytes(partition)))
        return self

    def prepare(self, device_index: int) -> int:
        samples = self._host.set_up(Frame("prepare")).number
        return math.ceil(user_code.as_weight(samples, "The number of samples")) if samples else 0

    def warm_up(self) -> None:
        self._host.set_up(Frame("warm_up"))

    def needs_backend(self, use: ModelUse) -> bool:
        return self._local.provide(Traceable).needs_backend(use)

    def graph_requests(self, dimensions: Dimensions, use: ModelUse, device_index: int) -> list[GraphRequest]:
        answer = self._host.call(Frame("graph_requests", body=records.pack([dimensions, use])), LOADING_FACTOR)
        return records.unpack(answer.body, list[GraphRequest])

    def with_graphs(self, graphs: Graphs) -> Self:
        if graphs is not self._graphs:
            self._graphs = graphs
            self._host.set_up_later(Frame("with_graphs", body=records.pack(graphs)))
        return self

    def why_no_code(self) -> str:
        return self._why_no_code

    def check_own_copy(self) -> None:
        self._host.call(Frame("check_own_copy"), LOADING_FACTOR)

    def work_size(self, samples: int) -> WorkSize:
        return self.spec.work.size(samples) if self.spec.work else self._local.work_size(samples)

    def collection_size(self, samples: int) -> WorkSize:
        return self._local.provide(CollectsData).collection_size(samples)

    def initial(self, context: Context) -> Tensors:
        return self._call("initial", {}, context).tensors("model")

    def train(self, model: Tensors, context: Context) -> Update:
        return _checked(self._call("train", model, context).update(), model)

    def learn(self, model: Tensors, extras: Tensors, round: int, state: LocalState) -> Update:
        """A training inside the algorithm, as `Learner.train` is."""
        answer = self._host.call(
            Frame("learn", packed(model=model, extras=extras, state=join_groups(state)), round=round)
        )
        update = _checked(answer.update(), model)
        state.clear()
        state.update(split_groups(answer.tensors("state")))
        return update

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate", model, context)

    def validate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("validate", model, context)

    def evaluate_locally(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate_locally", model, context)

    def probe(self, model: Tensors, context: Context) -> Metrics:
        return self._score("probe", model, context)

    def collect(self, model: Tensors, context: Context) -> None:
        self._call("collect", model, context)

    def export_data(self, context: Context) -> Blob:
        return self._call("export_data", {}, context).body

    def open_head(self, cut: Cut, head: Tensors, context: Context) -> DeviceHalf:
        self._call("open_head", head, context, records.pack(cut))
        return _RemoteHead(self._host, head)

    def _score(self, method: str, model: Tensors, context: Context) -> Metrics:
        return user_code.as_metrics(self._call(method, model, context).metrics(), f"The metrics from {method}")

    def _call(self, method: str, model: Tensors, context: Context, body: bytes = b"") -> Frame:
        arrays = packed(model=model, state=context.state)
        answer = self._host.call(Frame(method, arrays, body, round=context.round, device=context.device))
        context.state.clear()
        context.state.update(answer.tensors("state"))
        return answer


@dataclass(frozen=True)
class _RemoteHead:
    host: CodeHost
    received: Tensors

    def advance(self, reply: Blob) -> Blob | None:
        answer = self.host.call(Frame("advance", body=_as_bytes(reply)))
        return answer.body if answer.number else None

    def tensors(self) -> Tensors:
        return user_code.as_model(self.host.call(Frame("head_tensors")).tensors("model"), self.received, "The head")


@dataclass(frozen=True)
class RemoteLearner(Learner):
    """The algorithm calls the workload, so the two run together in the one process."""

    def train(self, model: Tensors, extras: Tensors, round: int, index: int, state: LocalState) -> Update:
        assert isinstance(self.workload, RemoteWorkload)
        return self.workload.learn(model, extras, round, state)


def _checked(update: Update, like: Tensors) -> Update:
    tensors = user_code.as_model(update.tensors, like, "The trained model")
    require(is_finite(tensors) and is_finite(update.extras), DIVERGED)
    require(len(update.metrics) <= _MAX_METRICS, f"The training has over {_MAX_METRICS} metrics.")
    return replace(update, tensors=tensors, weight=user_code.as_weight(update.weight, "The training's weight"))


def _as_bytes(blob: Blob) -> bytes:
    assert isinstance(blob, bytes)
    return blob
