"""Runs a call in a child process, and turns that process's crash or stall into an error that names the cause.

A whole party moves into the child, and not only its trainings. So users' code may keep state between calls, no model is
copied between processes, and a meter of the process's CPU time sees the work. Every party survives a kill anyway.
"""

import atexit
import contextlib
import functools
import gc
import io
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from lowtide_core.errors import Failed, Refused
from lowtide_core.exits import exit_at_once
from lowtide_core.plugins import forget_files
from lowtide_core.plugins.objects import shared_object
from lowtide_core.processes.children import Context, follow_parent, how_it_ended, process_context, starting_children
from lowtide_core.processes.watchdog import Call, Heartbeat, Watchdog

NOTICE_AFTER_S = 60.0
_LOOK_S = 0.25
_GOODBYE_S = 5.0


class Listener(Protocol):
    """An object of the parent's, whose methods the child may call. They return nothing.

    The child waits for those that are named as `awaited`, and if one of them raises Failed, so does the child's call.
    """

    def notice(self, text: str) -> None: ...


L = TypeVar("L", bound=Listener)
T = TypeVar("T")


class Crashed(Failed):
    """A supervised process died, or was killed because users' code in it made no progress."""

    in_users_code = False


class _Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


@dataclass
class _Stall:
    call: Call
    seconds: float = 0.0
    noticed: bool = False


class Supervised(Generic[T]):
    """`call(listener)` in a child process. Call `poll` until it is true, then `result`, and `close` in any case."""

    def __init__(self, call: Callable[[L], T], listener: L, context: Context, awaited: Collection[str] = ()) -> None:
        self._listener, self._awaited = listener, awaited
        self._messages, messages = context.Pipe(duplex=bool(awaited))
        self._heartbeats, heartbeats = context.Pipe(duplex=False)  # from the child's own children too
        self._stalls: dict[tuple[int, int], _Stall] = {}
        self._outcome: _Outcome | None = None
        self._polled_at = time.monotonic()
        self._process = context.Process(target=_serve, args=(call, messages, awaited, Watchdog(heartbeats)))
        try:
            with messages, heartbeats, starting_children(context):
                self._process.start()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def wait_for_any(children: "Collection[Supervised[Any]]") -> None:
        """Until one of them should be polled. While no users' code runs, nothing wakes this process."""
        handles: list[Any] = [h for c in children for h in (c._messages, c._heartbeats, c._process.sentinel)]
        wait(handles, _LOOK_S if any(child._stalls for child in children) else None)

    def poll(self) -> bool:
        """Passes the child's calls on to the listener, and says whether it has ended."""
        alive, now = self._process.is_alive(), time.monotonic()
        for stall in self._stalls.values():
            stall.seconds += min(now - self._polled_at, 4 * _LOOK_S)  # after a longer gap, the child too was stopped
        self._polled_at = now
        while isinstance(heartbeat := _receive(self._heartbeats), Heartbeat):
            self._stalls.pop(heartbeat.thread, None)
            if heartbeat.call is not None:
                self._stalls[heartbeat.thread] = _Stall(heartbeat.call)
        while (message := _receive(self._messages)) is not None:
            if isinstance(message, _Outcome):
                self._outcome = message
                self._process.join(_GOODBYE_S)
                return True
            self._pass_on(*message)
        if crash := self._stalled() if alive else self._died():
            self._outcome = _Outcome(error=crash)
            crash.in_users_code = bool(self._stalls)
        return self._outcome is not None

    def result(self) -> T:
        """Raises what the call raised, or Crashed."""
        assert self._outcome is not None
        if self._outcome.error is not None:
            raise self._outcome.error
        result: T = self._outcome.result
        return result

    def close(self, patience_s: float = 0.0) -> None:
        """A child that is still at work has that long to clean up, as after Ctrl-C."""
        if self._process.pid is not None:
            try:
                if patience_s and self._outcome is None:
                    self._process.terminate()
                    self._process.join(patience_s)
            finally:
                self._process.kill()
                self._process.join()
        self._messages.close()
        self._heartbeats.close()

    def _pass_on(self, method: str, arguments: tuple[object, ...]) -> None:
        if method not in self._awaited:
            getattr(self._listener, method)(*arguments)
            return
        failure = None
        try:
            getattr(self._listener, method)(*arguments)
        except Failed as error:
            failure = str(error)
        with contextlib.suppress(OSError):  # it has died, which the next poll reports
            self._messages.send(failure)

    def _stalled(self) -> Crashed | None:
        for stall in self._stalls.values():
            what, timeout_s = stall.call
            if stall.seconds > timeout_s:
                return Crashed(
                    f"{what} made no progress for {timeout_s:g} s, and was stopped. "
                    "Look for an endless loop in it or, if it is only slow, raise timing.timeout."
                )
            if stall.seconds > NOTICE_AFTER_S and not stall.noticed:
                stall.noticed, left_s = True, math.ceil(timeout_s - stall.seconds)
                self._listener.notice(
                    f"{what} has made no progress for {NOTICE_AFTER_S:g} s. It has {left_s} s more (timing.timeout)."
                )
        return None

    def _died(self) -> Crashed:
        how = how_it_ended(self._process.exitcode)
        for stall in self._stalls.values():
            return Crashed(f"{stall.call.what} was running when its process {how}.")
        return Crashed(f"The process {how}.")


def supervise(call: Callable[[L], T], listener: L, context: Context | None = None, awaited: Collection[str] = ()) -> T:
    """Returns or raises what `call(listener)` does in a child process. Raises Crashed if that dies or stalls."""
    child = Supervised(call, listener, context or process_context(), awaited)
    try:
        while not child.poll():
            Supervised.wait_for_any([child])
    finally:
        child.close(_GOODBYE_S)
    return child.result()


def _receive(pipe: "Connection[Any, Any]") -> Any:
    with contextlib.suppress(EOFError, OSError):
        return pipe.recv() if pipe.poll() else None
    return None


class _Relay:
    """Stands in for the listener in the child."""

    def __init__(self, pipe: "Connection[Any, Any]", awaited: Collection[str]) -> None:
        self._pipe, self._awaited, self._lock = pipe, awaited, threading.Lock()

    def __getattr__(self, method: str) -> Callable[..., None]:
        return functools.partial(self._send, method)

    def _send(self, method: str, *arguments: object) -> None:
        with self._lock:
            self._pipe.send((method, arguments))
            if method in self._awaited and (failure := self._pipe.recv()) is not None:
                raise Failed(failure)


def _serve(
    call: Callable[[Any], object], messages: "Connection[Any, Any]", awaited: Collection[str], watchdog: Watchdog
) -> None:
    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a signal to the whole group comes again from the parent
        raise KeyboardInterrupt

    follow_parent(watchdog)
    atexit._clear()  # those are the parent's
    forget_files()
    shared_object.cache_clear()
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # OpenMP would wait for threads that the fork left behind
    try:
        signal.signal(signal.SIGTERM, interrupt)
        outcome = _Outcome(call(_Relay(messages, awaited)))
    except BaseException as error:
        outcome = _Outcome(error=_portable(error))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _tidy_up()
    messages.send(outcome)
    exit_at_once(0)


def _tidy_up() -> None:
    """A child skips Python's shutdown, on which users' code may rely to write out its logs."""
    atexit._run_exitfuncs()
    for file in gc.get_objects():  # the parent's are frozen, and not among them
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _portable(error: BaseException) -> BaseException:
    """The error as the parent can raise it, without importing users' code. Its traceback becomes a note."""
    for kind in (KeyboardInterrupt, Refused, Failed):
        if isinstance(error, kind):
            portable = kind(str(error))
            break
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        portable = Failed(f"{type(error).__name__}: {error} (at {frame.filename}, line {frame.lineno})")
    portable.add_note("In the child process:\n" + "".join(traceback.format_exception(error)))
    return portable
