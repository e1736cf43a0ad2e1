"""Metrics over a whole set of examples, gathered batch by batch."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowtide_core.data.examples import IGNORED, Task
from lowtide_core.learning.settings import own_name
from lowtide_core.learning.trainer.arrays import Array, ArrayOps
from lowtide_core.learning.workloads.base import FINAL_LOSS
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.processes.watchdog import made_progress

_PENDING_BATCHES, _PENDING_VALUES = 256, 1 << 22
# A small array that outlives its batch splits the heap, so that glibc cannot reuse that batch's activations.
_UNJOINED_BATCHES = 8
_MAX_LOG_PERPLEXITY = 200  # beyond this it could not be recorded

# What scoring a batch gives, by these names. All but the losses are there only if a metric needs them.
Scored: TypeAlias = Mapping[str, Array]
LOSSES = "losses"  # one for each sample or token
CROSS_ENTROPIES = "cross_entropies"  # likewise, where the loss is another
PREDICTED = "predicted"  # classes, or numbers in the user's unit
TARGETS = "targets"  # likewise
OUTPUTS = "outputs"  # a classifier's scores, for a user's metric


def _r2(predicted: NDArray[Any], truth: NDArray[Any]) -> Any:
    """The mean over the targets. One that never varies scores 1 if it is met, and else 0."""
    errors, spread = np.square(predicted - truth).sum(0), np.square(truth - truth.mean(0)).sum(0)
    return np.where(spread > 0, 1 - errors / np.where(spread > 0, spread, 1), errors == 0).mean()


def _macro_f1(predicted: NDArray[Any], truth: NDArray[Any]) -> Any:
    """The mean over the classes that are present or predicted."""
    counts = np.bincount(np.concatenate([predicted, truth]))
    hits = np.bincount(truth[predicted == truth], minlength=len(counts))
    return (2 * hits[counts > 0] / counts[counts > 0]).mean()


_FORMULAS: dict[str, Callable[[NDArray[Any], NDArray[Any]], Any]] = {
    "accuracy": lambda predicted, truth: (predicted == truth).mean(),
    "macro-f1": _macro_f1,
    "mae": lambda predicted, truth: np.abs(predicted - truth).mean(),
    "mse": lambda predicted, truth: np.square(predicted - truth).mean(),
    "rmse": lambda predicted, truth: np.sqrt(np.square(predicted - truth).mean()),
    "r2": _r2,
}


class Scorer(Protocol):
    """The parts of the metrics that may be a user's code."""

    def score(self, outputs: Array, labels: Array) -> Scored: ...

    def measure(self, metric: str, outputs: NDArray[Any], targets: NDArray[Any]) -> float:
        """A user's metric, over all the examples."""


@functools.lru_cache(maxsize=16)
def scored_at_once(batch_values: int) -> int:
    """How many batches with that many output values are scored together."""
    return min(_PENDING_BATCHES, math.ceil(_PENDING_VALUES / max(1, batch_values)))


class PartialMetrics(NamedTuple):
    """What a RunningMetrics holds, in NumPy."""

    losses: list[NDArray[Any]]
    cross_entropies: list[float]
    kept: dict[str, list[NDArray[Any]]]
    pending: list[tuple[NDArray[Any], NDArray[Any]]]


class RunningMetrics:
    """Scores many batches at a time, since a small batch's own sums cost as much as its step.

    Of each label it keeps the loss and the prediction. It keeps all scores only for a user's metric, and never a
    vocabulary's.
    """

    def __init__(self, ops: ArrayOps, scorer: Scorer, task: Task, chosen: Sequence[str]) -> None:
        self._ops, self._scorer, self._task, self._chosen = ops, scorer, task, chosen
        self._pending: list[tuple[Array, Array]] = []
        self._pending_sizes: list[int] = []  # of the batches in it
        self._losses: list[Array] = []
        self._kept: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
        self._cross_entropies: list[float] = []

    def add(self, outputs: Array, labels: Array) -> None:
        made_progress()
        self._pending.append((outputs, labels))
        self._pending_sizes.append(labels.shape[0])
        if len(self._pending_sizes) >= scored_at_once(math.prod(outputs.shape)):
            self._score()
        elif len(self._pending) >= _UNJOINED_BATCHES:
            self._pending = [self._joined()]

    def add_scored(self, scored: Scored) -> None:
        made_progress()
        self._losses.append(self._ops.double(scored[LOSSES]))
        if CROSS_ENTROPIES in scored:
            self._cross_entropies.append(float(self._ops.double(scored[CROSS_ENTROPIES]).sum()))
        for name in (PREDICTED, TARGETS, OUTPUTS) if self._chosen else ():
            if name in scored:
                self._kept[name].append(self._ops.numpy(scored[name]))

    def partial(self) -> PartialMetrics:
        numpy, starts = self._ops.numpy, np.cumsum(self._pending_sizes)[:-1]
        columns = [np.split(numpy(column), starts) for column in self._joined()] if self._pending else []
        pending = list(zip(*columns, strict=True))
        return PartialMetrics(list(map(numpy, self._losses)), self._cross_entropies, self._kept, pending)

    def merge(self, part: PartialMetrics) -> None:
        """As if its batches were added here. If it has scored any, none may be pending here."""
        self._losses += map(self._ops.array, part.losses)
        self._cross_entropies += part.cross_entropies
        for name, arrays in part.kept.items():
            self._kept[name] += arrays
        for outputs, labels in part.pending:
            self.add(self._ops.array(outputs), self._ops.array(labels))

    def metrics(self, samples: int) -> Metrics:
        """The chosen ones come first. Empty if every label was ignored."""
        self._score()
        if not (count := sum(map(len, self._losses))):
            return {}
        loss = sum(float(part.sum()) for part in self._losses) / count
        utility = samples * math.sqrt(sum(float((part * part).sum()) for part in self._losses) / count)
        values = {} if math.isnan(loss) else {own_name(m) or m: self._value(m, loss, count) for m in self._chosen}
        return values | {"loss": loss, "samples": samples, "utility": utility}

    def training_metrics(self, samples: int) -> Metrics:
        """With the root mean square of the last quarter's losses, which tells whether the training settled."""
        metrics, losses = self.metrics(samples), self._ops.concatenate(self._losses)
        last = losses[-math.ceil(len(losses) / 4) :]
        return metrics | {FINAL_LOSS: math.sqrt((last * last).mean())}

    def _score(self) -> None:
        if not self._pending:
            return
        outputs, labels = self._joined()
        self._pending, self._pending_sizes = [], []
        scored = dict(self._scorer.score(outputs, labels))
        if self._task == "tokens":
            counted = labels.reshape(-1) != IGNORED
            scored |= {name: each.reshape(-1)[counted] for name, each in scored.items() if name != CROSS_ENTROPIES}
        self.add_scored(scored)

    def _joined(self) -> tuple[Array, Array]:
        columns = zip(*self._pending, strict=True)
        outputs, labels = (self._ops.concatenate(column) if column[1:] else column[0] for column in columns)
        return outputs, labels

    def _value(self, metric: str, loss: float, count: int) -> float:
        if metric == "loss":
            return loss
        if metric == "perplexity":
            mean = sum(self._cross_entropies) / count if self._cross_entropies else loss
            return math.exp(min(mean, _MAX_LOG_PERPLEXITY))
        source = OUTPUTS if own_name(metric) and self._task == "classification" else PREDICTED
        found, targets = np.concatenate(self._kept[source]), np.concatenate(self._kept[TARGETS])
        if own_name(metric):
            return self._scorer.measure(metric, found, targets)
        if self._task == "regression":
            found, targets = found.astype(np.float64), targets.astype(np.float64)
        return float(_FORMULAS[metric](found, targets))
