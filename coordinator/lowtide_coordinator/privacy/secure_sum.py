"""Takes a cohort through the four phases of a secure sum, by calls to each device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowtide_coordinator.rounds.dispatcher import WAKING_S, TransferWindow
from lowtide_core.privacy.randomness import SecretSource
from lowtide_core.protocol import records
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Condition, Coroutine, compute
from lowtide_core.secure_aggregation import cost
from lowtide_core.secure_aggregation.messages import KEYS, MASK, SHARE, UNMASK, PublicKeys
from lowtide_core.secure_aggregation.primitives import primitives_for
from lowtide_core.secure_aggregation.quantisation import Plan
from lowtide_core.secure_aggregation.server import ServerSession
from lowtide_core.secure_aggregation.vector import Vector

if TYPE_CHECKING:
    from lowtide_coordinator.modes.base import ServerContext

_ATTEMPTS = 3  # at one sum
_SESSIONS = 8  # in one round, for each start of the coordinator: room for all attempts at both sums
_SHORTEST_PHASE_S = 10.0  # so that a message that is lost can be sent again, however short a training may be
_MAX_SHARES_BYTES = 1 << 16


class NoSum(Exception):
    """Says why a round has no sum."""


@dataclass(frozen=True)
class Total:
    """An unmasked sum, and the indices of the devices that are in it."""

    vector: Vector
    devices: tuple[int, ...]


class SecureSums:
    """Makes one round's sums. `dropped` has the devices that have left one, and why."""

    def __init__(self, context: "ServerContext", round: int, fewest: int) -> None:
        self._context, self._round, self._fewest = context, round, fewest
        self._primitives = primitives_for(context.resolved.policy)
        self._steps, self._step = itertools.count(context.progress.incarnation * _SESSIONS), 0
        self._silent: set[int] = set()
        self.dropped: dict[int, str] = {}

    def sum(
        self, cohort: Sequence[int], plan: Plan, fixed: list[int], may_unmask: Callable[[Collection[int]], bool]
    ) -> Coroutine[Total]:
        """Raises NoSum. An attempt that fails is followed by another with new keys, among the devices that answer.

        `fixed` is stored with the round, and is filled in before any share is asked for. From then on only those very
        devices are summed, since the difference between two sums would show the devices that only one of them has.
        """
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(NoSum):
                return (yield from self._attempt(cohort, plan, fixed, may_unmask))
        return (yield from self._attempt(cohort, plan, fixed, may_unmask))

    def _attempt(
        self, cohort: Sequence[int], plan: Plan, fixed: list[int], may_unmask: Callable[[Collection[int]], bool]
    ) -> Coroutine[Total]:
        context, resolved, keys = self._context, self._context.resolved, dict[int, PublicKeys]()
        self._step, shape, packed = next(self._steps), plan.shape(resolved.codec.spec), records.pack(plan)

        def take_keys(index: int, answer: Blob) -> None:
            keys[index] = records.unpack(answer, PublicKeys)

        cohort = [index for index in fixed or cohort if index not in self._silent]
        self._require_enough(cohort, fixed)
        cohort = yield from self._ask(KEYS, cohort, lambda _: context.progress.run, take_keys)
        self._require_enough(cohort, fixed)
        order = functools.partial(SecretSource.of(resolved.policy, resolved.experiment.seed).token, 16)
        ring = sorted(cohort, key=lambda index: order("ring", self._round, self._step % _SESSIONS, index))
        session = ServerSession(self._primitives, ring, [keys[index] for index in ring], shape)

        cohort = yield from self._ask(SHARE, cohort, session.share_request, session.take_shares)
        self._require_enough(cohort, fixed)
        request = functools.partial(session.mask_request, plan=packed, repeats=tuple(fixed))
        cohort = yield from self._ask(MASK, cohort, request, session.take_masked, max_bytes=shape.nbytes)
        self._require_enough(cohort, fixed)
        if not session.close():
            raise NoSum("too many devices dropped out while they masked their updates")
        if not may_unmask(cohort):
            raise NoSum("another attempt would pass stop.epsilon")

        fixed[:], context.progress.unsaved = cohort, True
        yield from self._ask(UNMASK, cohort, session.unmask_request, session.take_revealed, enough=session.can_unmask)
        if not session.can_unmask():
            raise NoSum("too few devices helped to unmask it")
        seconds = cost.server_seconds(*session.masks, shape.nbytes)
        context.ledger.record_server(self._round, "unmasking", resolved.server_cpu(seconds))
        try:
            return Total((yield from compute(session.unmask)), tuple(cohort))
        except Malformed as error:
            raise NoSum(str(error)) from error

    def _require_enough(self, cohort: Sequence[int], fixed: Sequence[int]) -> None:
        if len(cohort) < len(fixed):
            raise NoSum("it had to be made again from the same devices, and not all of them took part")
        if len(cohort) < self._fewest:
            raise NoSum(f"it needs {self._fewest} devices (privacy.min_devices, timing.quorum), and had {len(cohort)}")

    def _ask(
        self,
        phase: str,
        cohort: Sequence[int],
        request: Callable[[int], object],
        take: Callable[[int, Blob], None],
        *,
        max_bytes: int = _MAX_SHARES_BYTES,
        enough: Callable[[], bool] = bool,
    ) -> Coroutine[list[int]]:
        """Calls them all at once, and returns those whose answers were taken. With `enough`, the rest may be left."""
        context, resolved, machine = self._context, self._context.resolved, self._context.machine
        pending, answered, done, window = set(cohort), set(), Condition(), TransferWindow()

        def call(index: int) -> Coroutine[None]:
            asked = context.devices[index].name, phase, self._round, records.pack(request(index))
            try:
                with window.place(max_bytes) as wait_for_room:
                    answer = yield from machine.calls.call(
                        *asked, step=self._step, max_bytes=max_bytes, before_fetch=wait_for_room
                    )
                if index in pending:  # or else the phase has just closed
                    take(index, answer)
                    answered.add(index)
            except (Declined, Malformed) as error:
                self.dropped[index] = str(error)
            pending.discard(index)
            if not pending:
                done.notify_all()

        calls = [machine.scheduler.start(call(index)) for index in cohort]
        wait_s = max(resolved.deadline_s if phase == MASK else resolved.grace_s, _SHORTEST_PHASE_S)
        deadline, patience_s = machine.port.now + wait_s, WAKING_S
        while not (
            yield from context.manager.wait_until(
                done, lambda: not pending, min(machine.port.now + patience_s, deadline)
            )
        ):
            if enough():
                break
            if machine.port.now >= deadline:
                self._silent |= pending
                for index in pending:
                    self.dropped[index] = context.devices[index].lost or f"it did not answer within {wait_s:g} s"
                break
            patience_s *= 2
        pending.clear()
        for handle in calls:
            handle.cancel()
        return sorted(answered)
