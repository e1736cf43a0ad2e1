"""Metrics over a whole set of examples, gathered batch by batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowtide_core.data.examples import IGNORED
from lowtide_core.errors import refusing_failure
from lowtide_core.learning.backends.torch.training.losses import Loss, cross_entropies
from lowtide_core.learning.backends.torch.training.own_functions import OwnFunction, load_own, shapes_hint
from lowtide_core.learning.settings import TaskConfig, own_name
from lowtide_core.learning.workloads.base import FINAL_LOSS
from lowtide_core.learning.workloads.interface import Metrics
from lowtide_core.processes.watchdog import made_progress

_PENDING_BATCHES, _PENDING_VALUES = 256, 1 << 22
_MOST_LOG_PERPLEXITY = 200  # beyond this it could not be recorded

Chosen = Mapping[str, OwnFunction | None]  # by name; None for a built-in one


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


def chosen_metrics(config: TaskConfig) -> Chosen:
    return {own_name(m) or m: load_own("metric", m, config) if own_name(m) else None for m in config.metrics}


class RunningMetrics:
    """Scores many batches at a time, since a small batch's own sums cost as much as its step.

    Of each label it keeps the loss and the prediction. It keeps all scores only for a user's metric, and never a
    vocabulary's.
    """

    def __init__(self, loss: Loss, chosen: Chosen | None = None) -> None:
        self._loss = loss
        self._chosen: Chosen = chosen if chosen is not None else {"accuracy": None} if loss.is_plain else {}
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._losses: list[torch.Tensor] = []
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._cross_entropy = 0.0

    def add(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        made_progress()
        self._pending.append((scores, labels))
        if len(self._pending) >= _PENDING_BATCHES or len(self._pending) * scores.numel() >= _PENDING_VALUES:
            self._score()

    def add_step(self, scores: torch.Tensor, labels: torch.Tensor, objective: torch.Tensor) -> None:
        """For a training batch. A costly loss, or a user's, is not computed again."""
        if self._loss.own is None and self._loss.task != "tokens":
            self.add(scores.detach(), labels)
        else:
            made_progress()
            self._losses.append((objective.detach().double() * self._loss.unit).expand(len(labels)))

    def metrics(self, samples: int) -> Metrics:
        """The chosen ones come first. Empty if every label was ignored."""
        self._score()
        if not (count := sum(map(len, self._losses))):
            return {}
        loss = sum(float(part.sum()) for part in self._losses) / count
        utility = samples * math.sqrt(sum(float(part.square().sum()) for part in self._losses) / count)
        values = {} if math.isnan(loss) else {name: self._value(name, loss, count) for name in self._chosen}
        return values | {"loss": loss, "samples": samples, "utility": utility}

    def training_metrics(self, samples: int) -> Metrics:
        """With the root mean square of the last quarter's losses, which tells whether the training settled."""
        metrics, losses = self.metrics(samples), torch.cat(self._losses)
        return metrics | {FINAL_LOSS: float(losses[-math.ceil(len(losses) / 4) :].square().mean().sqrt())}

    def _score(self) -> None:
        if not self._pending:
            return
        columns = zip(*self._pending, strict=True)
        scores, labels = self._loss.restored(*(torch.cat(column) if column[1:] else column[0] for column in columns))
        self._pending.clear()
        self._losses.append(self._loss.each(scores, labels).double())
        if "perplexity" in self._chosen and self._loss.own is not None:
            self._cross_entropy += float(cross_entropies(scores, labels).double().sum())
        if self._loss.task == "tokens":
            scores, labels = scores.argmax(-1)[labels != IGNORED], labels[labels != IGNORED]
        elif self._loss.task == "classification" and not any(self._chosen.values()):
            scores = self._classes(scores)
        if self._chosen:
            self._kept.append((scores.cpu(), labels.cpu()))

    def _classes(self, scores: torch.Tensor) -> torch.Tensor:
        """A single score, which a user's loss may train, is the logit of class 1."""
        if not scores.is_floating_point():
            return scores
        return (scores.flatten() > 0).long() if self._loss.own and scores[0].numel() == 1 else scores.argmax(1)

    def _value(self, name: str, loss: float, count: int) -> float:
        own = self._chosen[name]
        if own is None and name == "loss":
            return loss
        if own is None and name == "perplexity":
            mean = loss if self._loss.own is None else self._cross_entropy / count
            return math.exp(min(mean, _MOST_LOG_PERPLEXITY))
        scores, labels = (torch.cat(column) for column in zip(*self._kept, strict=True))
        if own is not None:
            with refusing_failure(f"The metric {name} failed to give one number", shapes_hint(scores, labels)):
                return float(own(scores, labels))
        if self._loss.task == "regression":
            return float(_FORMULAS[name](scores.double().numpy(), labels.double().numpy()))
        return float(_FORMULAS[name](self._classes(scores).numpy(), labels.numpy()))
