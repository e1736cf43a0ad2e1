"""Finds the app's metrics and its model where Flower's own classes keep them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.server import History, LegacyContext, Server

from .channel import CLIENTS, INITIAL, SERVER, TRAINING

_WEIGHT = "num-examples"
_MAX_METRICS = 1_000
_OF_REPLIES = {"train": TRAINING, "evaluate": CLIENTS}


class Results:
    """Remembers each Result, History, Server and LegacyContext that the app makes."""

    def __init__(self) -> None:
        self._made: list[Any] = []
        self._reported: dict[tuple[int, str, str], int] = {}  # how much of each series
        self._replies: defaultdict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        for kind in (History, LegacyContext, Server):
            self._remember(kind)
        with contextlib.suppress(ImportError):  # it came with Flower 1.21
            from flwr.serverapp.strategy import Result

            self._remember(Result)

    def note_reply(self, reply: Any) -> None:
        """An app with a loop of its own has the mean of its replies' metrics, weighted as Flower's strategies do."""
        source = _OF_REPLIES.get(reply.metadata.message_type.partition(".")[0])
        for record in reply.content.metric_records.values() if source and reply.has_content() else ():
            weight = record.get(_WEIGHT, 1)
            for name, value in record.items():
                if (
                    name != _WEIGHT
                    and isinstance(value, (int, float))
                    and isinstance(weight, (int, float))
                    and weight > 0
                ):
                    self._replies[str(source), name].append((float(value), float(weight)))

    def new_metrics(self) -> list[tuple[str, str, float | None]]:
        """The source, name and latest value of each that has been added since the last call. None is for NaN."""
        found = {(source, name): value for source, name, value in self._aggregated()}
        for key, pairs in self._replies.items() if not self._made else ():
            found[key] = sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
        self._replies.clear()
        numbers = [(*key, number) for key, value in found.items() if (number := _number(value)) is not None]
        return [(source, str(name)[:200], n if abs(n) < 1e99 else None) for source, name, n in numbers[:_MAX_METRICS]]

    def model(self) -> dict[str, bytes]:
        """The latest strategy's arrays as Flower holds them, which is usually in NumPy's format."""
        for made in reversed(self._made):
            if isinstance(made, Server) and made.parameters.tensors:
                return {str(index): tensor for index, tensor in enumerate(made.parameters.tensors)}
            is_workflows = isinstance(made, LegacyContext)
            if arrays := made.state.array_records.get("parameters") if is_workflows else getattr(made, "arrays", None):
                return {name: array.data for name, array in arrays.items()}
        return {}

    def _remember(self, kind: Any) -> None:
        initialise = kind.__init__

        @functools.wraps(initialise)
        def initialise_and_remember(made: Any, *arguments: Any, **options: Any) -> None:
            initialise(made, *arguments, **options)
            self._made.append(made)

        kind.__init__ = initialise_and_remember

    def _aggregated(self) -> Iterator[tuple[str, str, Any]]:
        for made in self._made:
            for source, name, series in _series_in(made):
                key = id(made), source, name
                known, self._reported[key] = self._reported.get(key, 0), len(series)
                for round, value in list(itertools.islice(reversed(series), max(0, len(series) - known)))[::-1]:
                    values = value if isinstance(value, Mapping) else {name: value}
                    yield from ((source if round else INITIAL, *item) for item in values.items())


def _series_in(made: Any) -> Iterator[tuple[str, str, Any]]:
    """Each is a sequence of rounds, with one metric's value or with a record of several."""
    if isinstance(made, History):
        for source, losses, metrics in (
            (SERVER, made.losses_centralized, made.metrics_centralized),
            (CLIENTS, made.losses_distributed, made.metrics_distributed),
            (TRAINING, [], made.metrics_distributed_fit),
        ):
            yield from ((source, name, series) for name, series in metrics.items() if name != "loss" or not losses)
            if losses:
                yield source, "loss", losses
    elif hasattr(made, "train_metrics_clientapp"):
        yield SERVER, "", made.evaluate_metrics_serverapp.items()
        yield CLIENTS, "", made.evaluate_metrics_clientapp.items()
        yield TRAINING, "", made.train_metrics_clientapp.items()


def _number(value: Any) -> float | None:
    """Of anything that is one number, such as a tensor of one element."""
    if isinstance(value, (str, bytes)):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    except OverflowError:
        return math.inf
