"""What is learnt, and how: the experiment's `[model]`, `[training]` and `[reinforcement]` tables."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from lowtide_core import hub
from lowtide_core.data.datasets import CUSTOM
from lowtide_core.data.examples import Task
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.file_ref import CodeOrName, DataPath
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.settings import Arguments

# Gymnasium imports whatever precedes a colon in an id, and a dot could make a file's name.
_PLAIN_ID = re.compile(r"([A-Za-z0-9_-]+/)?[A-Za-z0-9_-]+")
_OPTIMIZER_PASSES = {
    "sgd": 1,
    "asgd": 3,
    "adagrad": 4,
    "rmsprop": 5,
    "adam": 7,
    "adamw": 8,
    "adadelta": 11,
    "lbfgs": 50,
}
_LBFGS_ITERATIONS = 20  # torch's default
_LEAST_SHARE = 1e-12  # of the learning rate: algorithms divide by the steps' length, so it must not reach 0
_LOSSES = ("cross-entropy", "mse", "mae")
_METRICS = ("loss", "accuracy", "macro-f1", "perplexity", "mae", "mse", "rmse", "r2")
_REGRESSION = frozenset({"mae", "mse", "rmse", "r2"})


def own_name(reference: str) -> str:
    """The NAME of a user's loss or metric, given as FILE.py:NAME or, on the wire, custom:NAME. Else nothing."""
    source, _, name = reference.rpartition(":")
    return name if source == CUSTOM else split_reference(reference)[1] if is_file_reference(reference) else ""


@dataclass(frozen=True)
class Model:
    """The experiment's `[model]` table."""

    name: hub.ModelOrName = "mlp"
    args: Arguments = field(default_factory=dict, hash=False)
    lora: Arguments = field(default_factory=dict, hash=False)  # for peft's LoraConfig
    start_from: DataPath | None = None  # a run's folder or a model file, in place of the initial weights


@dataclass(frozen=True)
class OwnWorkload:
    """The experiment's `[workload]` table. Without a name, the built-in trainer is used."""

    name: CodeOrName | None = None
    args: Arguments = field(default_factory=dict, hash=False)
    macs: float | None = None  # multiply-accumulates for each sample of a training; default: counted or calibrated

    def __post_init__(self) -> None:
        require(self.macs is None or 1 <= self.macs <= 1e18, "macs must be from 1 to 1e18.")
        require(self.name or not (self.args or self.macs), "args and macs need a name, as FILE.py:NAME.")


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
        amounts = self.loss in _REGRESSION or (
            self.loss != "cross-entropy" and not _REGRESSION.isdisjoint(self.metrics)
        )
        return "regression" if amounts else None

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
            return self.learning_rate * max(float(share), _LEAST_SHARE)
        progress = min(progress, 1)
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (self.decay + (1 - self.decay) * left)

    @property
    def gradients_per_step(self) -> int:
        """The most that one step computes. Only L-BFGS takes more than one."""
        return int(self.optimizer_args.get("max_iter", _LBFGS_ITERATIONS)) if self.is_lbfgs else 1

    @property
    def update_macs(self) -> int:
        """For each parameter and gradient: about one for each pass that the optimiser makes over it."""
        name, momentum = self.optimizer.lower(), self.momentum or self.optimizer_args.get("momentum")
        optimizer = _OPTIMIZER_PASSES.get(name, _OPTIMIZER_PASSES["adam"]) + 2 * bool(momentum)
        return optimizer + bool(self.weight_decay) + 3 * bool(self.proximal) + 2 * (self.clip_norm is not None)


@dataclass(frozen=True)
class Reinforcement:
    """The experiment's `[reinforcement]` table. Without an environment, learning is supervised."""

    environment: CodeOrName | None = None  # a Gymnasium id, "robot-grid" or FILE.py:NAME
    steps: int = 500  # that a device takes in a round
    buffer: int = 10_000  # the latest steps, from which batches are drawn
    discount: float = 0.99
    target_updates: int = 50  # between refreshes of the target network
    exploration: float = 0.1  # the chance of a random action, in the end
    exploration_rounds: int = 20  # over which that chance falls from 1
    episode_steps: int = 1000  # after which an episode is cut short, if the environment has not ended it
    episodes: int = 10  # in an evaluation
    solved_at: float | None = None  # the return that solves an episode; default: the environment's own threshold

    def __post_init__(self) -> None:
        for key in ("steps", "target_updates", "exploration_rounds", "episode_steps", "episodes"):
            require(getattr(self, key) >= 1, f"{key} must be at least 1.")
        require(self.buffer >= self.steps, f"buffer must hold a round's {self.steps} steps. Raise it, or lower steps.")
        require(0 <= self.discount <= 1, "discount must be from 0 to 1.")
        require(0 <= self.exploration <= 1, "exploration is a chance, from 0 to 1.")

    def exploration_in(self, round: int) -> float:
        return max(self.exploration, 1 - (1 - self.exploration) * round / self.exploration_rounds)

    def public(self) -> "Reinforcement":
        plain = self.environment is None or _PLAIN_ID.fullmatch(self.environment)
        return self if plain else replace(self, environment=CUSTOM)

    def with_own(self, environment: str | None) -> "Reinforcement":
        """A device's own environment, such as its robot, also stands in for one that the run names."""
        if not environment and self.environment == CUSTOM:
            raise Refused("The run has an environment of its own. Start the agent with --environment FILE.py:NAME.")
        return replace(self, environment=environment) if environment and self.environment else self


@dataclass(frozen=True)
class OwnFiles:
    """Paths that a device's owner gave it. A path from the network is never opened."""

    model: str | None = None  # FILE.py:NAME, or an entry point
    data: str | None = None  # the device's own examples, or its copy of the run's data set
    environment: str | None = None
    production: str | None = None  # a trace of its on-site power, for choosing a cut
    demand_response: str | None = None  # a schedule of reductions, likewise
    workload: str | None = None  # FILE.py:NAME, or an entry point
    algorithm: str | None = None  # likewise
    tokenizer: str | None = None  # hf:NAME or a folder, where the run's is not its model's


@dataclass(frozen=True)
class TaskConfig:
    """The settings that say what the devices train, and on what."""

    seed: int
    devices: int
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    reinforcement: Reinforcement = field(default_factory=Reinforcement)
    workload: OwnWorkload = field(default_factory=OwnWorkload)
    data_digest: str = ""  # of the coordinator's data set, by which a device knows that its copy is the same
    own_files: bool = False  # whether its paths name one device's files, and not the whole fleet's

    @property
    def kind(self) -> str:
        """Its file in `lowtide_core.learning.workloads`."""
        if self.workload.name:
            return CUSTOM
        return "q-learning" if self.reinforcement.environment else "supervised"

    @property
    def loss(self) -> str:
        return self.training.loss or ("mse" if self.data.task == "regression" else "cross-entropy")

    @property
    def metrics(self) -> tuple[str, ...]:
        """Those of an evaluation: the chosen ones, and the usual ones of the task."""
        training, task = self.training, self.data.task
        if task == "regression":  # a user's loss may train outputs of any shape
            return training.metrics or (() if own_name(self.loss) else ("mae", "rmse", "r2"))
        usual = ("perplexity", "accuracy") if task == "tokens" else ("accuracy",)
        return (*training.metrics, *(name for name in usual if name not in training.metric_names))

    def check_task(self) -> None:
        """Raises Refused if the loss or a metric does not suit the task that the data turned out to have."""
        task = self.data.task or "classification"
        if task == "regression":
            unfit = {self.loss, *self.metrics} & {"cross-entropy", *_METRICS} - {"loss", *_REGRESSION}
        else:
            unfit = {self.loss} & _REGRESSION
        require(
            not unfit,
            f"The task is {task}, which has no {' or '.join(sorted(unfit))}. "
            "Change training.loss or training.metrics, or set data.task.",
        )

    def public(self) -> "TaskConfig":
        """As it is sent to devices: with no path, and no name that could load code."""
        name = self.model.name if self.model.name in MODELS.built_in() else CUSTOM
        model = replace(self.model, name=name, start_from=None)
        workload = replace(self.workload, name=self.workload.name and CUSTOM)
        data = replace(self.data, tokenizer=None) if self.data.tokenizer == self.model.name else self.data
        data, reinforcement = data.public(), self.reinforcement.public()
        config = replace(self, model=model, data=data, reinforcement=reinforcement, workload=workload, own_files=False)
        return config._with_functions_in(CUSTOM)

    def with_own_files(self, own: OwnFiles) -> "TaskConfig":
        config = self.public()
        model, data = config.model, config.data
        if config.workload.name:
            require(own.workload, "The run has a workload of its own. Start the agent with --workload FILE.py:NAME.")
            config = replace(config, workload=replace(config.workload, name=own.workload))
        elif model.name == CUSTOM:
            require(
                own.model, "The run trains a model of its own. Start the agent with --model FILE.py:NAME, or hf:NAME."
            )
            model = replace(model, name=str(own.model))
        if data.tokenizer == CUSTOM:
            data = replace(data, tokenizer=own.tokenizer or CUSTOM)
        elif data.tokenizer is None and hub.is_pretrained(model.name):
            data = replace(data, tokenizer=model.name)
        if needed := [own_name(name) for name in (config.loss, *config.training.metrics) if own_name(name)]:
            require(
                own.model and is_file_reference(own.model),
                f"The run has a loss or metric of its own. Start the agent with --model FILE.py, whose file defines "
                f"{' and '.join(needed)}.",
            )
            config = config._with_functions_in(str(split_reference(str(own.model))[0]))
        if own.data is not None:
            data = replace(data, dir=own.data) if data.is_built_in else data.read_from(own.data)
        reinforcement = config.reinforcement.with_own(own.environment)
        return replace(config, model=model, data=data, reinforcement=reinforcement, own_files=True)

    def _with_functions_in(self, source: str) -> "TaskConfig":
        """With a user's loss and metrics taken from there. Devices need the metrics only if they hold examples out."""

        def moved(name: str) -> str:
            return f"{source}:{own_name(name)}" if own_name(name) else name

        training, devices_score = self.training, self.data.partition == "local" and self.data.held_out
        metrics = tuple(moved(name) for name in training.metrics if devices_score or not own_name(name))
        return replace(self, training=replace(training, loss=training.loss and moved(training.loss), metrics=metrics))
