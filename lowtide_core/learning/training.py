"""The experiment's `[training]` table: the loss, the metrics, the optimiser and its schedule."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from lowtide_core.data.datasets import CUSTOM
from lowtide_core.data.examples import Task
from lowtide_core.errors import require, suggestion
from lowtide_core.file_ref import CodeOrName
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.settings import Arguments

_ADAM_PASSES = 7
_PASSES = {"sgd": 1, "asgd": 3, "adagrad": 4, "rmsprop": 5, "adamw": 8, "adadelta": 11, "lbfgs": 50}
_LBFGS_ITERATIONS = 20  # torch's default
_MIN_SHARE = 1e-12  # of the learning rate: algorithms divide by the steps' length, so it must not reach 0
_LOSSES = ("cross-entropy", "mse", "mae")
_METRICS = ("loss", "accuracy", "macro-f1", "perplexity", "mae", "mse", "rmse", "r2")
_REGRESSION = frozenset({"mae", "mse", "rmse", "r2"})


def own_name(reference: str) -> str:
    """The NAME of a user's loss or metric, given as FILE.py:NAME or, on the wire, custom:NAME. Else nothing."""
    source, _, name = reference.rpartition(":")
    return name if source == CUSTOM else split_reference(reference)[1] if is_file_reference(reference) else ""


@dataclass(frozen=True)
class Training:
    """The experiment's `[training]` table."""

    epochs: int = 5
    batch_size: int = 10
    learning_rate: float = 0.1
    optimizer: str = "sgd"  # any class of torch.optim, in any case
    momentum: float = 0.0
    proximal: float = 0.0  # v in loss + v * ||W - W_t||^2 (Savazzi et al., equation 4)
    clip_norm: float | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    optimizer_args: Arguments = field(default_factory=dict, hash=False)
    weight_decay: float | None = None  # default: the optimiser's own, which is 0 for all but AdamW and Muon
    schedule: Literal["constant", "cosine", "linear", "step", "exponential"] = "constant"
    decay: float = 0.1  # the share of the learning rate that is left after `decay_rounds`
    decay_rounds: int | None = None  # never the run's `rounds`, so that extending a run leaves its past as it was
    warmup_rounds: int = 0
    loss: CodeOrName | None = None  # default: mse for a regression, and else cross-entropy
    metrics: tuple[CodeOrName, ...] = ()
    regression_learning_rate: float | None = None  # replaces `learning_rate` if the data proves to be a regression

    def __post_init__(self) -> None:
        require(self.epochs >= 1, "epochs must be at least 1.")
        require(self.batch_size >= 1, "batch_size must be at least 1.")
        require(self.learning_rate > 0, "learning_rate must be above 0.")
        require(self.regression_learning_rate is None or self.regression_learning_rate > 0, "a rate must be above 0.")
        require(0 <= self.momentum < 1, "momentum must be at least 0 and below 1.")
        require(
            self.optimizer.lower() in ("sgd", "rmsprop", "muon") or not self.momentum,
            f"momentum is for sgd; {self.optimizer} has its own, or none.",
        )
        require(self.proximal >= 0, "proximal cannot be negative.")
        require(self.clip_norm is None or self.clip_norm > 0, "clip_norm must be above 0.")
        require((self.weight_decay or 0) >= 0, "weight_decay cannot be negative.")
        require("lr" not in self.optimizer_args, "the learning rate is learning_rate, not optimizer_args.lr.")
        require(not self.is_lbfgs or self.clip_norm is None, "lbfgs needs the true gradient. Remove clip_norm.")
        require(type(self.optimizer_args.get("max_iter", 1)) is int, "optimizer_args.max_iter must be a whole number.")
        for kind, names, known in (
            ("loss", [self.loss] if self.loss else [], _LOSSES),
            ("metric", self.metrics, _METRICS),
        ):
            for name in names:
                hint = f"{suggestion(name, known)} For your own, write FILE.py:NAME."
                require(name in known or own_name(name).isidentifier(), f"there is no {kind} '{name}'. {hint}")
        own = [own_name(name) for name in self.metrics if own_name(name)]
        require(not {"loss", "samples", "utility"} & set(own), "a metric cannot be named loss, samples or utility.")
        require(len(set(self.metric_names)) == len(self.metrics), "metrics has a name twice.")
        require(0 < self.decay <= 1, "decay must be above 0 and at most 1.")
        require(self.warmup_rounds >= 0, "warmup_rounds cannot be negative.")
        if self.schedule == "constant":
            require(self.decay_rounds is None, "decay_rounds needs a schedule: cosine, linear, step or exponential.")
        else:
            require(
                (self.decay_rounds or 0) >= 1,
                f"the {self.schedule} schedule needs decay_rounds, over which the learning rate falls.",
            )

    @property
    def metric_names(self) -> tuple[str, ...]:
        """As they appear in results: FILE.py:NAME as NAME."""
        return tuple(own_name(name) or name for name in self.metrics)

    @property
    def implied_task(self) -> Task | None:
        regresses = self.loss in _REGRESSION or (
            self.loss != "cross-entropy" and not _REGRESSION.isdisjoint(self.metrics)
        )
        return "regression" if regresses else None

    @property
    def is_lbfgs(self) -> bool:
        return self.optimizer.lower() == "lbfgs"

    @property
    def uses_torch_optim(self) -> bool:
        return self.optimizer.lower() not in ("sgd", "adam") or bool(self.optimizer_args)

    @property
    def is_sgd(self) -> bool:
        """With momentum at most, so that each step's length is known."""
        return self.optimizer.lower() == "sgd" and not self.optimizer_args

    def for_task(self, task: Task | None) -> "Training":
        """Once the data has shown its task. Raises Refused if the loss or a metric does not suit that."""
        if task == "regression":
            unfit = {self.loss, *self.metrics} & {"cross-entropy", "accuracy", "macro-f1", "perplexity"}
        else:
            unfit = {self.loss} & _REGRESSION
        require(
            not unfit,
            f"The task is {task or 'classification'}, which has no {' or '.join(sorted(map(str, unfit)))}. "
            "Change training.loss or training.metrics, or set data.task.",
        )
        rate = self.regression_learning_rate if task == "regression" else None
        return replace(self, learning_rate=rate or self.learning_rate, regression_learning_rate=None)

    def why_no_steps(self) -> str:
        if self.optimizer.lower() != "sgd":
            return f'{self.optimizer} takes steps of no known length. Set training.optimizer = "sgd".'
        cure = (
            "training.optimizer_args may change the length of a step. Use training.momentum and training.weight_decay."
        )
        return "" if self.is_sgd else cure

    def learning_rate_in(self, round: int) -> float:
        if round < self.warmup_rounds:
            return self.learning_rate * (round + 1) / (self.warmup_rounds + 1)
        if self.decay_rounds is None:
            return self.learning_rate
        progress = (round - self.warmup_rounds) / self.decay_rounds
        if self.schedule in ("step", "exponential"):
            share = self.decay ** (math.floor(progress) if self.schedule == "step" else progress)
            return self.learning_rate * max(float(share), _MIN_SHARE)
        progress = min(progress, 1)
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (self.decay + (1 - self.decay) * left)

    @property
    def gradients_per_step(self) -> int:
        """The most that one step computes. Only L-BFGS takes more than one."""
        return int(self.optimizer_args.get("max_iter", _LBFGS_ITERATIONS)) if self.is_lbfgs else 1

    @property
    def optimizer_copies(self) -> int:
        """About how many arrays of the model's size the optimiser holds."""
        return (bool(self.momentum) if self.optimizer.lower() == "sgd" else 2) + 2 * bool(self.proximal)

    @property
    def update_macs(self) -> int:
        """For each parameter and gradient: about one for each pass that the optimiser makes over it."""
        name, momentum = self.optimizer.lower(), self.momentum or self.optimizer_args.get("momentum")
        optimizer = _PASSES.get(name, _ADAM_PASSES) + 2 * bool(momentum)
        return optimizer + bool(self.weight_decay) + 3 * bool(self.proximal) + 2 * (self.clip_norm is not None)
