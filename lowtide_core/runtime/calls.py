"""A request and its response between any two parties, whatever is lost or repeated on the way.

A caller has one call open to a party at a time. The party serves each call once for as long as it lives,
and keeps only its latest response to that caller.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lowtide_core.limits import CHUNK_BYTES, MAX_PAYLOAD_BYTES, MAX_TEXT
from lowtide_core.protocol.messages import PayloadRef, Request, Response
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.coroutines import Condition, Coroutine, CoroutineHandle, Scheduler, compute, nothing, wait
from lowtide_core.runtime.fetching import RETRY, Fetcher, TransferFailed
from lowtide_core.runtime.offering import Offers
from lowtide_core.runtime.payload import Payload
from lowtide_core.runtime.port import Port

_INCARNATION_SHIFT = 30
Server = Callable[[str, Request, Coroutine[Blob]], Coroutine[Blob]]  # answers a caller's request and its body


class Declined(Exception):
    """The other party will not serve a call, or did not in time."""


class NotReady(Exception):
    """Raised by a server that cannot answer yet. The caller is told nothing, and so asks again."""


class _Forgotten(Exception):
    """The other party no longer knows the call whose response is being fetched."""


@dataclass(slots=True)
class _Open:
    call: int
    response: tuple[Response, Blob] | None = None
    changed: Condition = field(default_factory=Condition)


@dataclass(slots=True)
class _Served:
    call: int
    running: CoroutineHandle | None = None
    response: tuple[Response, Blob] | None = None
    payload: Payload | None = None


class Calls:
    """Makes remote calls and serves them, with retries."""

    def __init__(
        self, port: Port, scheduler: Scheduler, offers: Offers, fetcher: Fetcher, answer: Server, incarnation: int
    ) -> None:
        self._port, self._scheduler, self._offers, self._fetcher = port, scheduler, offers, fetcher
        self._answer = answer
        self.number = incarnation << _INCARNATION_SHIFT  # of the latest call
        self._open: dict[str, _Open] = {}
        self._served: dict[str, _Served] = {}

    def call(
        self,
        party: str,
        subject: str,
        round: int,
        body: Blob = b"",
        *,
        step: int = 0,
        weight: float | None = None,
        deadline: float = math.inf,
        max_bytes: int = MAX_PAYLOAD_BYTES,
        before_fetch: Callable[[], Coroutine[None]] = nothing,
    ) -> Coroutine[Blob]:
        """The response's body. Raises Declined, also if that is over `max_bytes`, and then does not fetch it."""
        payload = yield from self._offer_if_large(party, body)
        self.number += 1
        request = Request(self.number, subject, round, step, payload.ref if payload else None, weight=weight)
        call = self._open[party] = _Open(request.call)
        inline = b"" if payload else body
        self._port.send(party, request, inline, "payload" if inline else "control")
        check = functools.partial(self._check_remembered, party, request, call)
        try:
            while True:
                response, answer = yield from self._response(party, request, inline, call, deadline)
                if response.declined:
                    raise Declined(response.declined)
                if (size := response.payload.size if response.payload else len(answer)) > max_bytes:
                    raise Declined(f"the answer is too large: it has {size:,} bytes, and the limit is {max_bytes:,}")
                if response.payload:
                    yield from before_fetch()
                with contextlib.suppress(_Forgotten):
                    return (yield from self._body(party, response.payload, answer, check))
        finally:
            if self._open.get(party) is call:
                del self._open[party]
            if payload:
                self._offers.withdraw(party, payload)

    def _response(
        self, party: str, request: Request, inline: Blob, call: _Open, deadline: float
    ) -> Coroutine[tuple[Response, Blob]]:
        timeouts = 0
        while call.response is None or call.response[0].resend:
            if self._port.now >= deadline:
                raise Declined(f"{party} did not answer in time")
            if call.response is not None:
                call.response = None
                self._port.send(party, request, inline, "repair")
            timeout_s = max(RETRY.delay_s(timeouts), self._port.least_timeout_s)
            if not (yield from wait(call.changed, min(self._port.now + timeout_s, deadline))):
                self._port.send(party, replace(request, retry=True), kind="repair")
                timeouts += 1
        return call.response

    def _check_remembered(self, party: str, request: Request, call: _Open) -> None:
        """When the response's chunks stop coming. A party that has restarted offers them only if it is called again."""
        if call.response is not None and call.response[0].resend:
            raise _Forgotten
        call.response = None
        self._port.send(party, replace(request, retry=True), kind="repair")

    def on_response(self, party: str, response: Response, body: Blob) -> None:
        call = self._open.get(party)
        if call is not None and call.call == response.call and not (response.resend and call.response):
            call.response = response, body
            call.changed.notify_all()

    def on_request(self, caller: str, request: Request, body: Blob) -> None:
        served = self._served.get(caller)
        same_process = served and served.call >> _INCARNATION_SHIFT == request.call >> _INCARNATION_SHIFT
        if served and same_process and request.call <= served.call:
            if request.call == served.call and served.response is not None:
                self._port.send(caller, *served.response, "repair")
            return
        if request.retry:
            self._port.send(caller, Response(request.call, resend=True), kind="repair")
            return
        self.forget(caller)
        served = self._served[caller] = _Served(request.call)
        served.running = self._scheduler.start(self._serve(caller, request, body, served))

    def forget(self, caller: str) -> None:
        """Drops the call being served to `caller`, or the response kept for it."""
        if served := self._served.pop(caller, None):
            if served.running:
                served.running.cancel()
            if served.payload:
                self._offers.withdraw(caller, served.payload)

    def _serve(self, caller: str, request: Request, inline: Blob, served: _Served) -> Coroutine[None]:
        try:
            body = yield from self._answer(caller, request, self._body(caller, request.payload, inline))
        except NotReady:
            if self._served.get(caller) is served:
                del self._served[caller]
            return
        except Declined as error:
            served.response = Response(request.call, declined=str(error)[:MAX_TEXT]), b""
        else:
            payload = yield from self._offer_if_large(caller, body, lambda: self._served.get(caller) is served)
            if self._served.get(caller) is not served:
                return
            served.payload = payload
            served.response = Response(request.call, payload.ref if payload else None), b"" if payload else body
        self._port.send(caller, *served.response, "payload" if served.response[1] else "control")

    def _offer_if_large(
        self, party: str, body: Blob, wanted: Callable[[], bool] = lambda: True
    ) -> Coroutine[Payload | None]:
        if len(body) <= CHUNK_BYTES:
            return None
        payload = yield from compute(lambda: Payload.of(body))
        if wanted():  # the caller may have moved on while the body was hashed
            self._offers.offer(party, payload)
        return payload

    def _body(
        self, party: str, ref: PayloadRef | None, inline: Blob, on_silence: Callable[[], None] = lambda: None
    ) -> Coroutine[Blob]:
        try:
            return inline if ref is None else (yield from self._fetcher.fetch(party, ref, on_silence))
        except TransferFailed as error:
            raise Declined(str(error)) from error
