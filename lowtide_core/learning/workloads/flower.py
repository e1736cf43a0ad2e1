"""A Flower app. It keeps its own model and data, so the engine sees only messages, which the mode `flower` carries."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lowtide_core.accounting.cost import CustomWork, WorkSize
from lowtide_core.errors import require
from lowtide_core.flower.app import App
from lowtide_core.flower.client import Client
from lowtide_core.learning.settings import FlowerSettings, TaskConfig
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads.base import ResolvedWorkload
from lowtide_core.learning.workloads.interface import Context, Update
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import RunPolicy

# A training of the size that the shipped profiles recorded. Devices estimate with it, since an app's work is not known
# until it is done, and an estimate from CPU time would give another schedule in every replay.
NOMINAL_SAMPLES, NOMINAL_MACS = 600, 52_000_000


@dataclass(frozen=True)
class FlowerWorkload(ResolvedWorkload):
    """`client` is set where devices can call the ClientApp."""

    config: TaskConfig
    spec: ModelSpec
    client: Client | None = None

    is_custom = computes_elsewhere = True

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        require(policy.trains, "Only a Flower app's own code knows its messages, so it cannot run with --no-train.")
        return cls(config, ModelSpec((), fingerprint=app_fingerprint(config.flower)))

    def initial(self, context: Context) -> Tensors:
        return {}

    def train(self, model: Tensors, context: Context) -> Update:
        raise NotImplementedError

    def why_no_losses(self, *, probes: bool) -> str:
        return "a Flower app tells its losses to its ServerApp alone. Choose one that goes by carbon, such as ca-fcs."

    def why_no_validation(self) -> str:
        return "A Flower app keeps its data to itself, so choose another."

    def prepare(self, device_index: int) -> int:
        return NOMINAL_SAMPLES

    def work_size(self, samples: int) -> WorkSize:
        return CustomWork(f"flower {self.spec.fingerprint[:12]}", "calibrated", NOMINAL_MACS).size(NOMINAL_SAMPLES)

    def warm_up(self) -> None:
        if self.client is not None:
            self.client.warm_up()


def app_fingerprint(settings: FlowerSettings) -> str:
    """Of its code and its run config."""
    app = App.read(Path(str(settings.app)))
    identity = json.dumps([app.digest(), app.run_config(settings.config)], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()


WORKLOAD = FlowerWorkload
