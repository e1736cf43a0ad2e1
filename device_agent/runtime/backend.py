"""Chooses what a device computes with in a run, and fetches the model's graphs where it needs them."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Iterator

from device_agent.bundles.policy import how_to_accept
from device_agent.config.device_config import DeviceConfig
from device_agent.runtime.state import RunState
from lowtide_core.errors import Refused, require
from lowtide_core.learning.backends import Backend
from lowtide_core.learning.backends.memory import FreeMemory
from lowtide_core.learning.backends.software import Software, this_software
from lowtide_core.learning.settings import own_name
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import GRAPH, GraphRequest, ModelUse
from lowtide_core.learning.trainer.batching import Dimensions
from lowtide_core.learning.trainer.optimizer import why_numpy_cannot_train
from lowtide_core.learning.workloads.base import ResolvedWorkload, Traceable
from lowtide_core.limits import MAX_PAYLOAD_BYTES
from lowtide_core.protocol import records, topics
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.blob_store import BlobStore
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Coroutine, compute
from lowtide_core.runtime.fetching import TransferFailed
from lowtide_core.runtime.machine import Machine

_TORCH_BYTES = 250 << 20  # that importing torch and training with it add to a process
_MODEL_COPIES = 5  # as received, in training, trained, as an update, and packed
_AMPLE_BYTES = 1 << 30  # with this much to spare, a module's activations are not worth a graph to size them


def graph_keys(run: RunState, blobs: BlobStore) -> set[str]:
    """Of this run's graphs in the blob store."""
    return {key for key in blobs.keys() if key.startswith(_key(run))}  # noqa: SIM118


def _key(run: RunState, request: GraphRequest | None = None) -> str:
    parts = run.run.encode(), *([records.pack(request)] if request else ())
    return "-".join((GRAPH, *(hashlib.sha256(part).hexdigest()[:16] for part in parts)))


class BackendChooser:
    """One device's back end in one run. A simulated device takes its graphs from the coordinator's own workload."""

    def __init__(self, machine: Machine, device: DeviceConfig, run: RunState, blobs: BlobStore) -> None:
        self._machine, self._device, self._run, self._blobs = machine, device, run, blobs
        self._chosen: Backend | None = None
        self._graphs: Graphs | None = None
        self._free = FreeMemory()
        self._fetched: dict[GraphRequest, bytes | str] = {}  # or why it was not sent

    @property
    def software(self) -> Software | None:
        """For the run's record."""
        if not self._device.policy.real_devices:
            return None
        backend = self._chosen or ""
        return this_software(backend) if self._device.backends.shares_versions else Software(backend=backend)

    @property
    def fetches(self) -> bool:
        """Whether the model has come over the network, as graphs."""
        return self._graphs is not None and self._device.policy.real_devices

    def choose(self, workload: ResolvedWorkload, use: ModelUse) -> Coroutine[ResolvedWorkload]:
        """The workload, ready for that use. Raises Refused with the reason for each back end that was tried."""
        model, backends = workload.optional(Traceable), self._device.backends
        if model is None or not model.needs_backend(use):
            return workload
        if not self._device.policy.real_devices:
            return (yield from self._on_graphs("numpy", model, use)) if backends.choice == "numpy" else workload
        self._free, reasons = (yield from compute(backends.free_memory)), {}
        for backend, room in self._candidates():
            try:
                yield from compute(functools.partial(backends.require_working, backend))
                ready = yield from self._on(backend, workload, model, use, room)
            except (Refused, Malformed) as error:
                reasons[backend], self._graphs = f"{str(error).rstrip('.')}.", None
                continue
            if backend == "torch" and self._graphs is None:  # a copy that differs is the owner's to mend
                yield from compute(model.check_own_copy)
            self._chosen, self._fetched = backend, {}
            form = "as a module" if self._graphs is None else "as a graph"
            others = " ".join(reason for name, reason in reasons.items() if name != backend)
            self._machine.notify(
                f"It trains the model {form} on {backend}." + f" Not on torch: {others}" * bool(others)
            )
            return ready
        if len(set(reasons.values())) == 1:
            raise Refused(next(iter(reasons.values())))
        raise Refused(" ".join(f"On {backend}: {reason}" for backend, reason in reasons.items()))

    def extend(self, workload: ResolvedWorkload, use: ModelUse) -> Coroutine[ResolvedWorkload]:
        """The same for a use that only a task has shown, such as a probe."""
        if self._graphs is None:
            return workload
        self._fetched = {}
        return (yield from self._on_graphs(self._graphs.backend, workload.provide(Traceable), use))

    def traces(self) -> Coroutine[bool]:
        """Whether the coordinator can send the run's model as graphs, with the metrics that devices compute."""
        training = self._run.config.task_config.training
        try:
            yield from self._fetch(None, GraphRequest("dimensions"))
            for name in filter(None, map(own_name, training.metrics)):
                yield from self._fetch(None, GraphRequest("metric", training.batch_size, metric=name))
        except Refused:
            return False
        return True

    def _candidates(self) -> Iterator[tuple[Backend, float]]:
        """Swap is slow and wears out a card, so it counts only if nothing fits without it."""
        choice = self._device.backends.choice
        backends: tuple[Backend, ...] = ("torch", "numpy") if choice == "auto" else (choice,)
        return ((backend, room) for room in dict.fromkeys(self._free) for backend in backends)

    def _on(
        self, backend: Backend, workload: ResolvedWorkload, model: Traceable, use: ModelUse, room: float
    ) -> Coroutine[ResolvedWorkload]:
        training, spec = workload.config.training, workload.spec
        if backend == "numpy" and (use.trains or use.cut) and (reason := why_numpy_cannot_train(training)):
            raise Refused(reason)
        _require_memory(needed := self._base_bytes(backend), room)
        if backend == "numpy" or model.why_no_code():
            return (yield from self._on_graphs(backend, model, use, room))
        if room < needed + min(training.batch_size * spec.macs, _AMPLE_BYTES):
            with contextlib.suppress(_NotSent):  # then nothing is known of its activations
                graphs, steps = (yield from self._dimensions(model, backend)), ModelUse(use.trains, use.cut)
                graphs = yield from self._with(graphs, model, steps, only_programs=True)
                _require_memory(needed + max(0, graphs.peak_bytes - spec.frozen_bytes), room)
        return workload

    def _on_graphs(
        self, backend: Backend, model: Traceable, use: ModelUse, room: float | None = None
    ) -> Coroutine[ResolvedWorkload]:
        try:
            graphs = yield from self._with(self._graphs or (yield from self._dimensions(model, backend)), model, use)
        except _NotSent as error:
            cure = model.why_no_code() if backend == "torch" else "It needs a device with torch and a copy of the code."
            if backend == "torch" and self._device.code is None:
                cure += f" {how_to_accept(self._device.name)}"
            raise Refused(f"{error} {cure}") from error
        if graphs is not self._graphs:
            frozen = self._run.config.model_spec.frozen_bytes  # which a graph's peak counts too
            needed = self._base_bytes(backend) + max(0, graphs.peak_bytes - frozen)
            _require_memory(needed, self._free.with_swap if room is None else room)
            if self._device.policy.real_time:  # so that no meter counts it as training
                yield from compute(model.with_graphs(graphs).warm_up)
            self._graphs = graphs
        return model.with_graphs(graphs)

    def _dimensions(self, model: Traceable, backend: Backend) -> Coroutine[Graphs]:
        dimensions = records.unpack((yield from self._fetch(model, GraphRequest("dimensions"))), Dimensions)
        return Graphs(backend, dimensions, device=self._run.config.task_config.training.device)

    def _with(
        self, graphs: Graphs, model: Traceable, use: ModelUse, *, only_programs: bool = False
    ) -> Coroutine[Graphs]:
        wanted = yield from compute(lambda: model.graph_requests(graphs.dimensions, use, self._run.device_index))
        packed = {}
        for request in wanted:
            if request not in graphs and (request.samples or not only_programs):
                packed[request] = yield from self._fetch(model, request)
        return (yield from compute(lambda: graphs.adding(packed, self._run.config.model_spec))) if packed else graphs

    def _fetch(self, model: Traceable | None, request: GraphRequest) -> Coroutine[bytes]:
        if model is not None and not self._device.policy.real_devices:
            return (yield from compute(lambda: model.trace(request)))
        if request not in self._fetched:
            try:
                self._fetched[request] = yield from self._stored_or_sent(request)
            except Declined as error:
                self._fetched[request] = f"{str(error).rstrip('.')}."
        if isinstance(found := self._fetched[request], str):
            raise _NotSent(found)
        return found

    def _stored_or_sent(self, request: GraphRequest) -> Coroutine[bytes]:
        key, blobs = _key(self._run, request), self._blobs
        try:
            blob = yield from compute(lambda: blobs.get(key))
        except KeyError:
            blob = yield from self._ask(request)
            yield from compute(lambda: blobs.put(key, blob, durable=True))
        assert isinstance(blob, bytes)
        return blob

    def _ask(self, request: GraphRequest) -> Coroutine[Blob]:
        call = topics.COORDINATOR, GRAPH, self._run.round, records.pack(request)
        max_bytes = int(min(self._free.with_swap, MAX_PAYLOAD_BYTES))
        try:
            return (yield from self._machine.calls.call(*call, max_bytes=max_bytes))
        except Declined as error:
            if not isinstance(error.__cause__, TransferFailed):  # as when the coordinator restarts
                raise
        return (yield from self._machine.calls.call(*call, max_bytes=max_bytes))

    def _base_bytes(self, backend: Backend) -> int:
        """All that training needs but for one step's activations and gradients."""
        spec, training = self._run.config.model_spec, self._run.config.task_config.training
        model_bytes = sum(tensor.nbytes for tensor in (*spec.parameters, *spec.buffers))
        return _library_bytes(backend) + spec.frozen_bytes + (_MODEL_COPIES + training.optimizer_copies) * model_bytes


class _NotSent(Refused):
    """The coordinator declined to send a graph."""


def _library_bytes(backend: Backend) -> int:
    return _TORCH_BYTES if backend == "torch" and "torch" not in sys.modules else 0


def _require_memory(needed: float, room: float) -> None:
    require(
        needed <= room,
        f"Training needs about {needed / 1e6:,.0f} MB of memory, and {max(0, room) / 1e6:,.0f} MB are free. "
        "Free some, or use a smaller model or training.batch_size.",
    )
