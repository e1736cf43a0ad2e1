"""The mode fa-d under the algorithm closed-form: each device is counted once, and the run ends when all have been."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lowtide_coordinator.aggregation.global_model import ModelVersion
from lowtide_coordinator.aggregation.optimizer import Aggregation
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_coordinator.modes._synchronous import Outcome
from lowtide_coordinator.modes.base import Round, ServerContext, TaskTraffic, Transfer
from lowtide_coordinator.modes.fa_d import DeepSleepAveraging
from lowtide_coordinator.rounds.dispatcher import TaskSpec
from lowtide_coordinator.storage.flags import MAX_NAMED, DeviceProblem
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core import hub
from lowtide_core.accounting.cost import Cost
from lowtide_core.compression.codecs import NONE
from lowtide_core.errors import Refused, require
from lowtide_core.learning import ridge
from lowtide_core.learning.algorithms.closed_form import PENALTY
from lowtide_core.learning.settings import RANDOM_FEATURES
from lowtide_core.learning.workloads.closed_form import head_size
from lowtide_core.learning.workloads.interface import Update
from lowtide_core.limits import MAX_DEVICES
from lowtide_core.protocol.messages import TaskResult
from lowtide_core.protocol.records import Blob, Malformed
from lowtide_core.runtime.coroutines import Coroutine

if TYPE_CHECKING:
    from lowtide_coordinator.config.experiment import Experiment
    from lowtide_coordinator.config.resolved import ResolvedExperiment

COUNTED = "devices_counted"  # a column of rounds.csv


def check_one_shot(experiment: "Experiment") -> None:
    """Raises Refused for a setting that one turn for each device cannot honour."""
    if not experiment.is_one_shot:
        require(experiment.selection.strategy != "one-turn", 'The strategy one-turn needs recipe = "one-shot".')
        return
    compression, selection = experiment.compression, experiment.selection
    reasons: list[tuple[Any, str]] = [
        (experiment.task_config.kind != "closed-form", "is for the built-in trainer's classification and regression"),
        (experiment.mode != "fa-d", f'needs mode = "fa-d", not {experiment.mode}'),
        (experiment.recipe == "frugal", 'has no training for the recipe frugal to cut. Set recipe = "one-shot"'),
        (
            experiment.privacy.clip,
            "sends sums that privacy.clip does not bound and privacy.noise does not cover, so no epsilon would be true "
            "of it. Leave those out, or choose fedavg",
        ),
        ({compression.upload, compression.download} != {NONE}, "needs exact sums. Leave out [compression]"),
        (
            replace(experiment.aggregation, keep_outliers=False) != Aggregation(),
            "solves for the model, so there is nothing for a server's optimiser to do. Leave out [aggregation]",
        ),
        (experiment.data.stages, "gives each device one turn, so it cannot follow data.stages"),
        (experiment.model.lora, "changes only the last layer. Leave out model.lora"),
        (experiment.model.start_from, "does not start from any weights. Leave out model.start_from"),
        (
            experiment.fleet.devices > MAX_DEVICES,
            f"selects every device, which leaves none in a cohort. Lower fleet.devices to {MAX_DEVICES:,}",
        ),
        (selection.extra, "uses every device's sums. Leave out selection.extra"),
        (selection.strategy == "round-robin", 'cannot follow a fixed schedule. Choose the strategy "one-turn"'),
    ]
    for reason in (reason for applies, reason in reasons if applies):
        raise Refused(f"The algorithm closed-form {reason}.")


class OneShot(DeepSleepAveraging):
    """`progress.counted` is committed with the round whose checkpoint has those devices' sums.

    The planner offers a strategy no device that is counted. One whose sums were lost is offered again.
    """

    devices_score = False  # the model that they get has seen none of their data, and perhaps nobody's

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        self._merged: Collection[int] = ()  # in the round that is about to commit
        self._shapes = {name: each.shape for name, each in self.resolved.workload.blank_extras().items()}

    @classmethod
    def notes(cls, resolved: "ResolvedExperiment") -> list[str]:
        name, spec = resolved.experiment.model.name, resolved.workload.spec
        source = "the frozen pretrained model" if hub.is_pretrained(name) else "the model's other layers, as built"
        source = f"the model {RANDOM_FEATURES}" if name == RANDOM_FEATURES else source
        notes = [
            f"One-shot changes the model: it trains no network, but solves for a linear layer on {head_size(spec)[0]} "
            f"fixed features from {source}. Of [training], only the loss and the metrics are used, for scoring."
        ]
        if not resolved.experiment.privacy.secure_aggregation:
            notes.append("Without privacy.secure_aggregation, a device's sums tell the coordinator much of its data.")
        return notes

    @classmethod
    def task_traffic(cls, resolved: "ResolvedExperiment") -> TaskTraffic:
        usual = super().task_traffic(resolved)
        return usual._replace(down_bytes=usual.down_bytes + resolved.config.base_bytes)

    def transfers(self, round: Round) -> list[Transfer]:
        size = self.resolved.config.base_bytes
        return super().transfers(round) + [Transfer(index, "download", size) for index in round.selected if size]

    @property
    def ended(self) -> str:
        left = len(self.context.devices) - self._counted
        if self._are_too_few(left):
            return f"the {left} device(s) that are not counted are too few for a secure sum (privacy.min_devices)"
        return "" if left else "every device has had its turn"

    def unpack(self, device_index: int, base: ModelVersion, result: TaskResult, payload: Blob) -> Update:
        update = super().unpack(device_index, base, result, payload)
        if base.tensors and {name: mean.shape for name, mean in update.extras.items()} != self._shapes:
            raise Malformed("its sums are not those of the model's features")
        if update.weight > self.resolved.workload.max_weight:
            raise Malformed("it claims more samples than a device has")
        return update

    def conclude(
        self, round: Round, specs: Mapping[int, TaskSpec], results: Mapping[int, TaskResult]
    ) -> Coroutine[Outcome]:
        outcome, self._merged = Outcome({}, {}), ()
        if round.selected:
            outcome = yield from super().conclude(round, specs, results)
            summed = self.context.progress.secure_sums.summed if outcome.merged else ()
            self._merged = tuple(summed if self._secure else results)
        if self._are_too_few(len(round.selected)):
            cause = f"its round had fewer than {self.resolved.config.privacy.min_devices} devices (privacy.min_devices)"
            outcome = replace(
                outcome, causes_by_flag=outcome.causes_by_flag | {"no-quorum": dict.fromkeys(round.selected, cause)}
            )
        metrics: dict[str, float] = {COUNTED: self._counted + len(self._merged)}
        if (penalty := self.context.model.algorithm_state.get(PENALTY)) is not None:
            metrics[PENALTY] = float(penalty[0])
        return replace(outcome, metrics=metrics)

    def step(self) -> Coroutine[RoundRecord | None]:
        if self._counted:  # a device that keeps failing is then no fault of the experiment's
            self.context.progress.failed_rounds = 0
        if (record := (yield from super().step())) is None:
            return None
        missing = self._missing_after(record.round)
        flags = [flag for flag in record.flags if flag not in ("short", "empty")] + ["short"] * bool(missing)
        return replace(record, flags=tuple(flags), problems=record.problems + missing)

    def on_commit(self) -> None:
        self.context.progress.counted = self._counted_with_merged().tobytes()

    def needed_in(self, device: DeviceRecord, first: int, planned: int) -> int:
        """A device whose sums are in need not wake again. Any other does when it can next be used."""
        rounds, index = self.resolved.config.rounds, device.device_index
        sums, result = self.context.progress.secure_sums, device.result
        delivered = (index in sums.summed and not sums.failure) if self._secure else result and not result.problem
        # Under a quorum, sums that have arrived may yet be discarded with their round.
        if (delivered and not self.resolved.experiment.timing.quorum) or any(
            self.context.progress.counted[index : index + 1]
        ):
            return rounds
        return next((round for round in range(planned, rounds) if device.estimate(round) != math.inf), rounds)

    @property
    def _counted(self) -> int:
        return self.context.progress.counted.count(1)

    def _counted_with_merged(self) -> NDArray[np.bool_]:
        counted = np.frombuffer(self.context.progress.counted.ljust(len(self.context.devices), b"\0"), bool).copy()
        counted[list(self._merged)] = True
        return counted

    def _are_too_few(self, devices: int) -> bool:
        """For a secure sum."""
        return 0 < devices < (self.resolved.config.privacy.min_devices or 0)

    def _missing_after(self, round: int) -> tuple[DeviceProblem, ...]:
        """The devices that the model lacks, if there is a model and no later round can add them."""
        left, size = np.flatnonzero(~self._counted_with_merged()).tolist(), len(self.context.devices)
        if len(left) == size or not (round + 1 == self.resolved.config.rounds or self._are_too_few(len(left))):
            return ()
        cause = f"not counted: after round {round + 1} the model had the data of {size - len(left)} of {size} devices"
        return tuple(DeviceProblem(self.context.registry.name_of(i), "short", cause) for i in left[:MAX_NAMED])

    def _averaging_cost(self) -> Cost:
        usual = super()._averaging_cost()
        solving = self.resolved.server_operations(ridge.solving_macs(*head_size(self.resolved.workload.spec)))
        return replace(usual, joules=(usual.joules or 0.0) + (solving.joules or 0.0))
