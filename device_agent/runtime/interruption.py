"""Stops a real device's training once its run has ended, so that the device is free for the next."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from lowtide_core.accounting.cost import Cost
from lowtide_core.processes.watchdog import WATCHDOG, Call, Heartbeat
from lowtide_core.runtime import events
from lowtide_core.runtime.coroutines import Cancelled

if TYPE_CHECKING:
    from device_agent.runtime.context import DeviceContext

_PATIENCE_S = 10.0
_KILLED = "its run ended, and the agent was restarted to stop it; it is counted by its time"


class Interrupted(Cancelled):
    """A computation was stopped before its end."""


def cost_so_far(whole: Cost, seconds: float, note: str) -> Cost:
    """Of work that was stopped after that long, from what all of it was expected to cost."""
    return whole.part(min(1.0, seconds / whole.seconds) if whole.seconds else 1.0, note)


class _Interrupt(BaseException):
    """Like KeyboardInterrupt, it passes users' `except Exception`."""


class Interruptible:
    """A call that another thread can end, as Ctrl-C would. It then raises Interrupted.

    That takes effect between bytecodes. Users' code that stays in one long call, or catches the interrupt, is left to
    the agent's supervisor, which kills the process.
    """

    def __init__(self, call: Callable[[], object]) -> None:
        self._call, self._lock = call, threading.Lock()
        self._thread: int | None = None
        self._interrupted = False

    def __call__(self) -> object:
        try:
            try:
                with self._lock:
                    if self._interrupted:
                        raise _Interrupt
                    self._thread = threading.get_ident()
                return self._call()
            finally:
                with self._lock:
                    if self._interrupted:
                        self._signal(None, None)  # in case it has not arrived
                    self._thread = None
                del self._call  # or it would pin a model
        except _Interrupt:
            raise Interrupted from None

    def interrupt(self) -> None:
        with self._lock:
            if not self._interrupted:
                self._interrupted = True
                self._signal(ctypes.py_object(_Interrupt), Call("The work of a run that has ended", _PATIENCE_S))

    def _signal(self, exception: object, deadline: Call | None) -> None:
        if self._thread is not None:
            if WATCHDOG.pipe is not None:  # under a key of its own, which the work's progress does not renew
                WATCHDOG.pipe.send(Heartbeat((os.getpid(), 0), deadline))
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), exception)


class Interrupter:
    """Follows an agent's portable computations. They have no side effects, so they can be stopped anywhere."""

    def __init__(self) -> None:
        self._latest: Interruptible | None = None
        self._began, self._stopping = 0.0, False

    def follow(self, actions: Iterable[events.Action], now: float, *, busy: bool) -> None:
        self._stopping &= busy
        for action in actions:
            if isinstance(action, events.Compute) and action.portable:
                action.call = self._latest = Interruptible(action.call)
                self._began = now
                if self._stopping:
                    self._latest.interrupt()

    def interrupt(self, context: "DeviceContext") -> None:
        """Stops the task's computation, also one that is yet to begin."""
        row, ledger = context.run.running, context.ledger
        if row is not None and row.activity == "training":  # the row that stands if the process has to be killed
            seconds = context.machine.port.now - self._began + _PATIENCE_S
            cost = ledger.as_recorded(cost_so_far(context.expected(context.work_size), seconds, _KILLED))
            context.run.running = ledger.accountant.price_work(
                row.round, "training", cost, ledger.instant(), attempt=row.attempt
            )
        self._stopping = True
        if self._latest is not None:
            self._latest.interrupt()
