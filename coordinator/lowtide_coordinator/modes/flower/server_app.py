"""A ServerApp's process. After a crash the app is run again from its start, against the answers that it was given."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from lowtide_coordinator.devices.manager import INCOMPLETE_COPY
from lowtide_coordinator.modes.flower.arrays import as_model
from lowtide_coordinator.modes.flower.requests import Answer, AppRequest
from lowtide_core.errors import Failed
from lowtide_core.flower.host.channel import DONE, END_ROUND, STOP, WAITING
from lowtide_core.flower.process import AppProcess, Setup
from lowtide_core.processes.cpu_time import count_reported
from lowtide_core.protocol import records
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.blob_store import BlobStore

_DIFFERS = (
    "The run cannot be resumed: in round {} the ServerApp now asks for something else than it did before. It must "
    "give the same messages whenever it is given the same replies. Lowtide seeds the global generators of Python, "
    "NumPy and torch; look for others without a seed, the time, its own threads, or files that have changed. To start "
    "again, choose another --out."
)
_SELECTING = "Lowtide chooses this run's devices (selection.strategy), so the app sees only those of the round."


class ServerApp:
    """Every method is slow. `journal` holds each answer before the app's next request is served.

    `on_caught_up` is to be called before any message that it has not sent before.
    """

    def __init__(self, setup: Setup, journal: BlobStore, on_caught_up: Callable[[], None]) -> None:
        self._setup, self._journal, self.on_caught_up = setup, journal, on_caught_up
        self._cpu_s = 0.0
        self._start()

    @property
    def version(self) -> str:
        return self._process.version

    def rewind(self) -> None:
        """For a coordinator that starts from the run's record."""
        if self._number or self._pending:
            self._process.close()
            self._start()

    def request(self, round: int) -> AppRequest:
        """The next of that round's, which stays the same until it is answered, if it needs an answer."""
        while (request := self._next()).round < round and request.kind != DONE:
            if request.kind != WAITING:
                self._repeat(request)
        if request.round < round:
            raise Failed(_DIFFERS.format(request.round + 1))
        return request

    @property
    def arrays_at_failure(self) -> Tensors:
        return as_model(self._process.left.items())

    def stored(self, request: AppRequest) -> Answer | None:
        with contextlib.suppress(KeyError, Malformed):
            answer = records.unpack(self._journal.get(str(request.number)), Answer)
            if answer.request != request.digest():
                raise Failed(_DIFFERS.format(request.round + 1))
            return answer
        return None

    def answer(self, request: AppRequest, answer: Answer) -> None:
        replies = [delivery.reply for delivery in answer.deliveries]
        self._send({"nodes": answer.nodes, "errors": [r.error for r in replies]}, [r.content for r in replies])
        if not answer.request:  # while the app works on it
            packed = records.pack(replace(answer, request=request.digest()))
            self._journal.put(str(request.number), packed, durable=True)

    def take_cpu_s(self) -> float:
        """Since the last call."""
        seconds, self._cpu_s = self._cpu_s, 0.0
        return seconds

    def close(self) -> None:
        """An app that waits for an answer, or has ended, may first close its files. One at work is killed."""
        if self._pending is not None:
            self._send({STOP: True})
            self._process.let_exit()
        self._process.close()

    def _start(self) -> None:
        self._pending: AppRequest | None = None
        self._number, self._process = 0, AppProcess.start(self._setup)

    def _repeat(self, request: AppRequest) -> None:
        if request.kind == END_ROUND:
            self._send({})
        elif (answer := self.stored(request)) is not None:
            self.answer(request, answer)
        else:
            raise Failed(f"The run's .work folder lacks the replies of round {request.round + 1}. {INCOMPLETE_COPY}")

    def _next(self) -> AppRequest:
        if self._pending is None:
            try:
                header, blobs = self._process.receive()
                self._pending = records.structure(header | {"blobs": blobs, "number": self._number}, AppRequest)
            except (Failed, Malformed) as error:
                hint = f" {_SELECTING}" * self._setup.selects
                hint += " Its latest arrays are in model.safetensors." * bool(self._process.left)
                raise Failed(f"The ServerApp failed. {error} Its output is in {self._setup.log}.{hint}") from error
            self._cpu_s += self._pending.cpu_s
            count_reported(self._pending.cpu_s)
        if (request := self._pending).kind == WAITING:
            self._pending = None
        return request

    def _send(self, header: dict[str, object], blobs: list[bytes] | None = None) -> None:
        self._process.send(header, blobs or ())
        self._pending, self._number = None, self._number + 1
