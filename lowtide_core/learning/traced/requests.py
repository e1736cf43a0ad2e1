"""What a device asks the coordinator for, and the names of the graphs' inputs and outputs."""

from dataclasses import dataclass
from typing import Literal

from lowtide_core.learning.split.cut import Cut

GRAPH = "graph"  # the subject of the call

# Groups of tensors, each named `group/tensor`. A gradient has the name of its parameter.
PARAMETER, BUFFER, FROZEN, INPUT, GRADIENT = "parameter", "buffer", "frozen", "input", "gradient"
LABELS, MEAN, STD = "labels", "mean", "std"  # the last two are of the targets, so a device's own need not leave it
ACTIONS, GOALS = "actions", "goals"
ACTIVATIONS, REPLY = "activations", "reply"  # what a head sends, and their gradients
VALUE = "value"  # of a metric
OBJECTIVE = "objective"  # the loss of a step, for L-BFGS

VALUES_BATCH = 64  # observations whose values are computed at a time


@dataclass(frozen=True)
class GraphRequest:
    """One part of a model. A graph's shapes are fixed, so each size of batch has a graph of its own.

    `dimensions` gives that record. `initial` and `frozen` give graphs whose outputs are those tensors, as constants.
    """

    kind: Literal["dimensions", "initial", "frozen", "step", "head", "q-step", "forward", "features", "score", "metric"]
    samples: int = 0
    cut: int = 0  # of a head
    scaled: bool = False  # whether the targets are standardised
    metric: str = ""  # the name of a user's


@dataclass(frozen=True)
class ModelUse:
    """What a device is about to do with the model."""

    trains: bool = False  # the whole of it
    cut: Cut | None = None  # it trains the head before this
    probes: bool = False
    evaluates: bool = False  # on the test and validation sets
    evaluates_locally: bool = False
    initialises: bool = False  # it needs the initial weights
