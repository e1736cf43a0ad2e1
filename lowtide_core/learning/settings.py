"""What is learnt, and how: the experiment's `[model]`, `[workload]`, `[flower]` and `[reinforcement]` tables."""

import re
from dataclasses import dataclass, field, replace

from lowtide_core import hub
from lowtide_core.data.datasets import CUSTOM
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused, require
from lowtide_core.file_ref import CodeOrName, CommandOrPath, DataPath
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.training import Training as Training, own_name as own_name
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.settings import Arguments

FLOWER = "flower"  # the workload and the mode of a Flower app
RANDOM_FEATURES = "random-features"  # the built-in model for the algorithm closed-form

# Gymnasium imports whatever precedes a colon in an id, and a dot could make a file's name.
_PLAIN_ID = re.compile(r"([A-Za-z0-9_-]+/)?[A-Za-z0-9_-]+")


@dataclass(frozen=True)
class Model:
    """The experiment's `[model]` table."""

    name: hub.ModelOrName = "mlp"
    args: Arguments = field(default_factory=dict, hash=False)
    lora: Arguments = field(default_factory=dict, hash=False)  # for peft's LoraConfig
    start_from: DataPath | None = None  # a run's folder or a model file, in place of the initial weights


@dataclass(frozen=True)
class WorkloadSettings:
    """The experiment's `[workload]` table. Without a name, the built-in trainer is used."""

    name: CodeOrName | None = None
    args: Arguments = field(default_factory=dict, hash=False)
    macs: float | None = None  # multiply-accumulates for each sample of a training; default: counted or calibrated

    def __post_init__(self) -> None:
        require(self.macs is None or 1 <= self.macs <= 1e18, "macs must be from 1 to 1e18.")
        require(self.name or not (self.args or self.macs), "args and macs need a name, as FILE.py:NAME.")


@dataclass(frozen=True)
class FlowerSettings:
    """The experiment's `[flower]` table."""

    app: DataPath | None = None  # its folder
    python: CommandOrPath | None = None  # default: the app's own environment, or else the one that has `flwr`
    config: Arguments = field(default_factory=dict, hash=False)  # overrides its run config
    node_config: Arguments = field(default_factory=dict, hash=False)  # added to every node's

    def __post_init__(self) -> None:
        require(
            self.app or not (self.python or self.config or self.node_config), "app must name a Flower app's folder."
        )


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

    def for_devices(self) -> "Reinforcement":
        plain = self.environment is None or _PLAIN_ID.fullmatch(self.environment)
        return self if plain else replace(self, environment=CUSTOM)

    def with_own(self, environment: str | None) -> "Reinforcement":
        """A device's own environment, such as its robot, also stands in for one that the run names."""
        if not environment and self.environment == CUSTOM:
            raise Refused("The run has an environment of its own. Start the agent with --environment FILE.py:NAME.")
        return replace(self, environment=environment) if environment and self.environment else self


@dataclass(frozen=True)
class LocalFiles:
    """Paths that a device's owner gave it. A path from the network is never opened."""

    model: str | None = None  # FILE.py:NAME, or an entry point
    data: str | None = None  # the device's own examples, or its copy of the run's data set
    environment: str | None = None
    production: str | None = None  # a trace of its on-site power, for choosing a cut
    demand_response: str | None = None  # a schedule of reductions, likewise
    workload: str | None = None  # FILE.py:NAME, or an entry point
    algorithm: str | None = None  # likewise
    tokenizer: str | None = None  # hf:NAME or a folder, where the run's is not its model's
    flower_python: str | None = None  # the interpreter for Flower apps
    node_config: str | None = None  # for them too, as Flower's --node-config takes it


@dataclass(frozen=True)
class TaskConfig:
    """The settings that say what the devices train, and on what."""

    seed: int
    devices: int
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    reinforcement: Reinforcement = field(default_factory=Reinforcement)
    workload: WorkloadSettings = field(default_factory=WorkloadSettings)
    data_digest: str = ""  # of the coordinator's data set, by which a device knows that its copy is the same
    own_files: bool = False  # whether its paths name one device's files, and not the whole fleet's
    flower: FlowerSettings = field(default_factory=FlowerSettings)
    head_only: bool = False  # under the algorithm closed-form: all but the model's last layer is frozen

    @property
    def kind(self) -> str:
        """Its file in `lowtide_core.learning.workloads`."""
        if self.workload.name:
            return FLOWER if self.flower.app else CUSTOM
        return "q-learning" if self.reinforcement.environment else "closed-form" if self.head_only else "supervised"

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

    @property
    def training_metrics(self) -> tuple[str, ...]:
        """Those that a training reports beside its loss."""
        return ("accuracy",) if self.data.task in (None, "classification") and not own_name(self.loss) else ()

    def why_no_code(self) -> str:
        """On a device: how to give it the run's own model, loss and metrics. Empty if it has them."""
        if self.model.name == CUSTOM:
            return "The run trains a model of its own. Start the agent with --model FILE.py:NAME, or hf:NAME."
        names = (self.loss, *self.training.metrics)
        needed = " and ".join(own_name(name) for name in names if name.startswith(f"{CUSTOM}:"))
        cure = f"Start the agent with --model FILE.py, whose file defines {needed}."
        return f"The run has a loss or metric of its own. {cure}" if needed else ""

    def for_devices(self) -> "TaskConfig":
        """As it is sent to devices: with no path, and no name that could load code."""
        name = self.model.name if self.model.name in MODELS.built_in() else CUSTOM
        model = replace(self.model, name=name, start_from=None)
        workload = replace(self.workload, name=self.workload.name and CUSTOM)
        is_models = self.data.tokenizer == self.model.name != CUSTOM  # then a device takes it from its own model
        data = replace(self.data, tokenizer=None) if is_models else self.data
        data, reinforcement = data.for_devices(), self.reinforcement.for_devices()
        config = replace(self, model=model, data=data, reinforcement=reinforcement, workload=workload, own_files=False)
        flower = replace(self.flower, app=self.flower.app and CUSTOM, python=None)
        return replace(config, flower=flower)._with_functions_in(CUSTOM)

    def with_local_files(self, own: LocalFiles, spec: ModelSpec | None = None) -> "TaskConfig":
        """A model, loss or metric that the device has no copy of stays custom, and must come as a graph."""
        config = self.for_devices()
        model, data = config.model, config.data
        require(not config.flower.app, "The run is a Flower app, which comes as code.")
        if config.workload.name:
            require(own.workload, "The run has a workload of its own. Start the agent with --workload FILE.py:NAME.")
            config = replace(config, workload=replace(config.workload, name=own.workload))
        elif model.name == CUSTOM and own.model:
            model = replace(model, name=own.model)
        elif model.name == CUSTOM and spec is not None and spec.behaviour is None:  # a pretrained one
            data = replace(data, tokenizer=data.tokenizer or CUSTOM)  # it cannot take that from the model
        if data.tokenizer == CUSTOM:
            data = replace(data, tokenizer=own.tokenizer or CUSTOM)
        elif data.tokenizer is None and hub.is_pretrained(model.name):
            data = replace(data, tokenizer=model.name)
        if own.model and is_file_reference(own.model) and not config.workload.name:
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
