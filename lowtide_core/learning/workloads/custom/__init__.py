"""A user's own Workload, as the engine uses it."""

import contextlib
import hashlib
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lowtide_core.accounting.cost import CustomWork, WorkSize
from lowtide_core.errors import Refused, require
from lowtide_core.learning import user_code
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.tensors import ModelSpec, TensorSpec, is_finite
from lowtide_core.learning.workloads.base import ResolvedWorkload
from lowtide_core.learning.workloads.custom import paths
from lowtide_core.learning.workloads.custom.calibration import best_seconds, calibrated_macs
from lowtide_core.learning.workloads.custom.ignored import ignored_settings
from lowtide_core.learning.workloads.custom.instances import Instances, forget_instances, instances_of
from lowtide_core.learning.workloads.custom.trial import Trial, call, checked_update, train_once, try_training
from lowtide_core.learning.workloads.interface import Context, Metrics, Update
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import RunPolicy

_TRIED_DEVICES = 3  # one device's fault is no reason to refuse a run
_INITIAL_TOLERANCE = 1e-4  # another processor may draw slightly different numbers


@dataclass(frozen=True)
class Findings:
    """What a trial training showed the workload to support. The defaults assume that it supports everything."""

    steps: bool = True  # whether `train` calls `context.step`
    train_loss: bool = True
    probe_loss: bool = True
    rebuilds: bool = False  # whether each call needs the file run anew
    keeps_state: bool = False  # whether `train` leaves anything in `context.state`
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CustomWorkload(ResolvedWorkload):
    """Calls the user's class with seeded generators, and checks what it returns."""

    config: TaskConfig
    spec: ModelSpec
    findings: Findings = field(default_factory=Findings)

    is_custom = True

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        _forget()
        built = cls(config, ModelSpec(()))
        model = built.initial(built.context(state=(begun := Tensors())))
        name, macs = built._instances.name, config.workload.macs
        work = CustomWork(name, "given" if macs else "unknown", round(macs or 1))
        built = replace(built, spec=replace(_spec_of(model, built.buffers(model)), work=work))
        ignored = list(ignored_settings(config, simulated=not policy.real_devices))
        for method in ("evaluate", "validate"):
            with contextlib.suppress(user_code.UserCodeError):  # its code may raise on an untrained model alone
                built._score(method, model, built.context(state=dict(begun)))
        try:
            built = built._tried(model, range(min(config.devices, _TRIED_DEVICES)))
        except user_code.UserCodeError as error:
            if not policy.real_devices:
                raise
            warning = f"The workload could not be tried here, as when only the devices have its data. {error}"
            return replace(built, findings=Findings(warnings=(*ignored, warning)))
        warning = "Without training, every device is taken to have as many samples as the first. Define `samples`."
        warnings = *ignored, *built.warnings, *[warning] * (not (policy.trains or built.knows_samples))
        return replace(built, findings=replace(built.findings, warnings=warnings))

    def on_device(self, device_index: int) -> Self:
        """Raises Refused if the device's file is not fit for the run. It is tried here if the coordinator could not."""
        if not self.config.own_files:
            return self
        _forget()
        if self._instances.name != self.work.name:
            own = _spec_of(self.initial(self.context()), ())
            tolerance = _INITIAL_TOLERANCE * self.spec.initial[1]
            differs = "initial values" * (not np.allclose(own.initial, self.spec.initial, 0, tolerance))
            differs = "tensors' names, shapes or types" if own.fingerprint != self.spec.fingerprint else differs
            require(
                not differs,
                f"This device's workload differs from the coordinator's in its {differs}. Give both the same file.",
            )
        if self.work.origin != "unknown":
            return self
        return self._tried(self.initial(self.context()), range(device_index, device_index + 1))

    @property
    def work(self) -> CustomWork:
        assert self.spec.work is not None
        return self.spec.work

    @property
    def max_weight(self) -> float:
        """Its weights need not be counts of samples."""
        return math.inf

    @property
    def has_bounded_gradients(self) -> bool:
        return False

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.findings.warnings

    @property
    def scores_need_state(self) -> bool:
        return self.findings.keeps_state

    @property
    def knows_samples(self) -> bool:
        return self._instances.defines("samples")

    def why_no_steps(self) -> str:
        cure = "Pass each step's gradients through `context.step(gradients, learning_rate)`, and apply what it returns."
        return "" if self.findings.steps else f"the workload's train never calls context.step. {cure}"

    def why_no_losses(self, *, probes: bool) -> str:
        if probes and not (self._instances.defines("probe") and self.findings.probe_loss):
            return 'the workload has no probe that gives one. Define `probe(model, context)` to return {"loss": ...}.'
        if not probes and not self.findings.train_loss:
            return 'the workload\'s train reports none. Return lowtide.Update(..., metrics={"loss": ...}).'
        return ""

    def why_no_scores(self) -> str:
        scores = any(map(self._instances.defines, ("evaluate", "validate", "evaluate_locally")))
        return "" if scores else "Give the workload a method `evaluate(model, context)`."

    def why_no_validation(self) -> str:
        return "" if self._instances.defines("validate") else "Give the workload a method `validate(model, context)`."

    def context(self, round: int = 0, device_index: int | None = None, state: Tensors | None = None) -> Context:
        data = paths.data_paths(self.config, round).of(device_index)
        return replace(super().context(round, device_index, state), data=data)

    def data_sha256(self) -> str | None:
        data = self.config.data
        places = [paths.data_paths(self.config, data.first_round(at)).whole for at in range(len(data.datasets))]
        return " ".join(paths.sha256(place) for place in places if place) or None

    def prepare(self, device_index: int) -> int:
        return self.samples(self.context(0, device_index)) or self.work.samples

    def work_size(self, samples: int) -> WorkSize:
        return self.work.size(samples)

    def warm_up(self) -> None:
        with self._instances.borrow(rebuild=self.findings.rebuilds):
            pass

    def buffers(self, model: Tensors) -> Collection[str]:
        with self._instances.borrow() as copy, user_code.running("The workload's buffers", self.context()):
            names = set(copy.value.buffers(dict(model)))
        for name in sorted(names - model.keys()):
            raise Refused(f"The workload's buffers names '{name}', and the model has no such tensor.")
        return names

    def samples(self, context: Context) -> int | None:
        if not self.knows_samples:
            return None
        what = f"On device {context.device}, the count from {self._instances.label('samples')}"
        return math.ceil(user_code.as_weight(self._call("samples", context), what))

    def initial(self, context: Context) -> Tensors:
        model = user_code.as_tensors(
            self._call("initial", context), f"The model from {self._instances.label('initial')}"
        )
        require(model and is_finite(model), "The workload's initial must return at least one array, of finite numbers.")
        return model

    def train(self, model: Tensors, context: Context) -> Update:
        try:
            trained = self._call("train", context, model)
        except user_code.UserCodeError as error:
            if self.config.own_files and context.data is None and "None" in str(error):
                raise Refused(f"{error} This agent has no --data, so context.data is None.") from error.__cause__
            raise
        update = checked_update(trained, model, self._instances)
        return replace(update, metrics=_with_utility(update.metrics, update.weight))

    def evaluate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate", model, context)

    def validate(self, model: Tensors, context: Context) -> Metrics:
        return self._score("validate", model, context)

    def evaluate_locally(self, model: Tensors, context: Context) -> Metrics:
        return self._score("evaluate_locally", model, context)

    def probe(self, model: Tensors, context: Context) -> Metrics:
        metrics = self._score("probe", model, context)
        return _with_utility(metrics, metrics.get("samples") or self.prepare(context.device or 0))

    @property
    def _instances(self) -> Instances:
        return instances_of(self.config)

    def _score(self, method: str, model: Tensors, context: Context) -> Metrics:
        if not self._instances.defines(method):
            return {}
        return user_code.as_metrics(
            self._call(method, context, model), f"The metrics from {self._instances.label(method)}"
        )

    def _call(self, method: str, context: Context, *model: Tensors) -> object:
        with self._instances.borrow(rebuild=self.findings.rebuilds) as copy:
            return call(copy, method, context, *model)

    def _tried(self, model: Tensors, devices: range) -> Self:
        """With the work and the findings of the first of these devices that can train."""
        try:
            trial = try_training(self._instances, model, self.context(0, devices[0]))
        except Refused:
            with contextlib.suppress(Refused):
                if devices[1:]:
                    return self._tried(model, devices[1:])
            raise
        probed = self._score("probe", model, self.context(0, trial.context.device))
        has_loss = not trial.update.metrics.keys().isdisjoint({"loss", "utility"})
        findings = Findings(trial.context.steps.count > 0, has_loss, "loss" in probed, not trial.deterministic)
        findings = replace(findings, keeps_state=bool(trial.context.state))
        spec = replace(self.spec, work=self._work_of(trial, model))
        return replace(self, spec=spec, findings=replace(findings, warnings=tuple(_warnings(trial))))

    def _work_of(self, trial: Trial, model: Tensors) -> CustomWork:
        context = self.context(0, trial.context.device)
        samples = self.samples(context) or math.ceil(trial.update.weight)
        work = replace(self.work, samples=samples)
        if work.origin == "given":
            return work
        if trial.macs:
            return replace(
                work, origin="counted", macs=max(1, round(trial.macs / samples)), steps=trial.steps / samples
            )

        def timed() -> float:
            with self._instances.borrow(rebuild=not trial.deterministic) as copy:
                return train_once(self._instances, copy, model, context).seconds

        key = f"{self._instances.name} {self.data_sha256()} {self.config.devices}"
        return replace(work, origin="calibrated", macs=calibrated_macs(key, lambda: best_seconds(timed) / samples))


def _forget() -> None:
    """The files may have changed since an earlier run in this process."""
    forget_instances()
    paths.forget_paths()


def _spec_of(model: Tensors, buffer_names: Collection[str]) -> ModelSpec:
    tensors = TensorSpec.all_of(model)
    parameters = tuple(t for t in tensors if t.is_float and t.name not in buffer_names)
    buffers = tuple(t for t in tensors if not t.is_float or t.name in buffer_names)
    fingerprint = hashlib.sha256(repr(sorted((t.name, t.shape, t.dtype) for t in tensors)).encode()).hexdigest()[:32]
    total = math.fsum(float(tensor.sum(dtype=float)) for tensor in model.values())
    norm = math.hypot(*(float(np.linalg.norm(tensor.astype(float).ravel())) for tensor in model.values()))
    return ModelSpec(parameters, buffers, fingerprint=fingerprint, initial=(total, norm))


def _with_utility(metrics: Metrics, samples: float) -> Metrics:
    """Oort's, as if every sample had the mean loss."""
    return {"utility": samples * abs(metrics["loss"])} | metrics if "loss" in metrics else metrics


def _warnings(trial: Trial) -> Iterator[str]:
    if trial.mutated:
        yield (
            f"The workload's train changes {', '.join(f'self.{name}' for name in trial.mutated)}, and its result "
            "depends on that. Each call begins from `self` as __init__ left it. Keep what must last in context.state."
        )
    if not trial.deterministic:
        yield (
            "The workload's train gave two different models for one input, as when it changes a global variable. So "
            "its file is run anew for each call, which may be slow. Use context.state, and draw from context.rng."
        )


WORKLOAD = CustomWorkload
