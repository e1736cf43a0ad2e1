"""How an app finds its nodes: Flower's samplers take the ones that Lowtide chose, and no app waits for more in vain."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import flwr.server.server
from flwr.server import SimpleClientManager

from .loading import Unusable
from .rounds import Rounds

if TYPE_CHECKING:
    from .grid import LowtideGrid

_TRAINING, _EVALUATION = ("configure_train", "configure_fit"), "configure_evaluate"  # a strategy's methods
_WAITING_S, _WAITING_CALLS = 2.0, 100_000  # asleep between calls from one line, or calls, that show a waiting loop
_BRIEF_S = 60  # an app that waits no longer than this has a plan for too few nodes


class NodeRequests:
    """Follows the main thread's calls of `get_node_ids`."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self.reset()

    def reset(self) -> None:
        self._line: object = None
        self._calls, self._idle_since, self._is_waiting = 0, 0.0, False

    def note(self) -> None:
        caller, frames = sys._getframe(2), list(_stack())
        if not any(frame.f_code.co_name == _EVALUATION for frame in frames):
            self._rounds.on_sampling(next((f for f in reversed(frames) if f.f_code.co_name in _TRAINING), None))
        idle_s = time.monotonic() - time.thread_time()
        if (line := (caller.f_code, caller.f_lineno)) != self._line:
            self._line, self._calls, self._idle_since = line, 0, idle_s
        self._calls += 1
        waited_s = idle_s - self._idle_since if self._calls > 3 else 0.0
        if self._calls >= _WAITING_CALLS or waited_s >= _BRIEF_S + _WAITING_S:
            self._rounds.wait_for_nodes(len(self._rounds.nodes) + 1)
            self.reset()
        elif waited_s >= _WAITING_S and not self._is_waiting:
            self._is_waiting = True
            self._rounds.on_waiting()


def adapt_flower(grid: LowtideGrid, rounds: Rounds) -> None:
    """Wraps the few functions through which Flower's strategies sample nodes and call them. The strategies stay."""
    for name in ("fit_clients", "evaluate_clients"):
        setattr(flwr.server.server, name, _in_one_exchange(getattr(flwr.server.server, name), grid))
    _adapt_client_manager(rounds)
    with contextlib.suppress(ImportError):  # they came with Flower 1.21
        from flwr.serverapp.strategy import strategy_utils

        original = strategy_utils.sample_nodes
        sample_nodes = functools.partial(_sample_nodes, original, rounds)
        for name, module in list(sys.modules.items()):
            if name.startswith("flwr.serverapp.") and getattr(module, "sample_nodes", None) is original:
                vars(module)["sample_nodes"] = sample_nodes


def _sample_nodes(
    original: Callable[..., Any], rounds: Rounds, grid: Any, min_available_nodes: int, sample_size: int
) -> Any:
    nodes = list(grid.get_node_ids())
    if rounds.selects:
        _check_noise(len(nodes))
        return nodes, list(nodes)
    if len(nodes) < (needed := max(min_available_nodes, sample_size)):
        rounds.wait_for_nodes(needed)
    return original(grid, min_available_nodes, sample_size)


def _adapt_client_manager(rounds: Rounds) -> None:
    wait_for, sample = SimpleClientManager.wait_for, SimpleClientManager.sample

    def wait_for_nodes(manager: Any, num_clients: int, timeout: int = 86_400) -> Any:
        if rounds.selects:
            return True
        if len(rounds.nodes) < num_clients and timeout > _BRIEF_S:
            rounds.wait_for_nodes(num_clients)
            manager.num_available()  # which registers the new ones
        return wait_for(manager, num_clients, timeout)

    def sample_chosen(manager: Any, num_clients: int, min_num_clients: int | None = None, criterion: Any = None) -> Any:
        if not (rounds.selects and any(frame.f_code.co_name in (*_TRAINING, _EVALUATION) for frame in _stack())):
            return sample(manager, num_clients, min_num_clients, criterion)
        chosen = [client for client in manager.clients.values() if criterion is None or criterion.select(client)]
        _check_noise(len(chosen))
        return sorted(chosen, key=lambda client: client.cid)

    SimpleClientManager.wait_for, SimpleClientManager.sample = wait_for_nodes, sample_chosen


def _in_one_exchange(call_clients: Callable[..., Any], grid: LowtideGrid) -> Callable[..., Any]:
    """The older Server calls each client from a thread, and sums the results in an order that differs in every run."""

    def call_together(client_instructions: list[Any], max_workers: int | None, timeout: Any, group_id: int) -> Any:
        grid.expected = len(client_instructions)
        try:
            results, failures = call_clients(client_instructions, max(1, grid.expected), timeout, group_id)
        finally:
            grid.expected = 0
        return sorted(results, key=lambda result: int(result[0].cid)), failures

    return call_together


def _check_noise(chosen: int) -> None:
    """Flower's wrappers for differential privacy divide their noise by a number of clients that they were told."""
    for frame in _stack():
        if frame.f_code.co_name in _TRAINING:
            assumed = getattr(frame.f_locals.get("self"), "num_sampled_clients", chosen)
            if assumed != chosen:
                raise Unusable(
                    f"The app's differential privacy scales its noise to {assumed} clients (num_sampled_clients), and "
                    f"Lowtide chose {chosen}. Make selection.per_round the same, and large enough a fleet to fill it."
                )


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
