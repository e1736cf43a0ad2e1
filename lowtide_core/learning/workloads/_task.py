"""Completes a supervised task's settings from its data, and checks that the model fits. It needs torch."""

from dataclasses import replace

from lowtide_core import hub, seeds
from lowtide_core.data import partitions, schema
from lowtide_core.data.datasets import Examples
from lowtide_core.data.notes import data_notes
from lowtide_core.data.partitions import Partitions
from lowtide_core.learning.backends.torch import trainer
from lowtide_core.learning.backends.torch.model import exclusive
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.settings import TaskConfig, own_name
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads._targets import far_from_unit, predicts_targets
from lowtide_core.learning.workloads._torch import model_of, spec_of
from lowtide_core.runtime.policy import RunPolicy


def resolve_task(config: TaskConfig, policy: RunPolicy) -> tuple[TaskConfig, ModelSpec]:
    """Raises Refused for what would fail in the first round."""
    resolved = _resolve(config, policy, scale_own=False)
    if config.data.target_scale is None and _gains_by_scaling(*resolved):
        return _resolve(config, policy, scale_own=True)
    return resolved


def check_training(config: TaskConfig, spec: ModelSpec, examples: Examples | None) -> None:
    with seeds.LOCK:
        model = model_of(config, spec.shape, spec.classes)
        with exclusive(0):
            trainer.check(model, examples, config)


def task_warnings(config: TaskConfig) -> tuple[str, ...]:
    data = config.data
    notes = list(data_notes(data, config.devices))
    notes += filter(None, [Partitions(data, config.devices, config.seed).reuse_note(load=False)])
    is_raw = data.task == "regression" and data.target_scale is None and not config.head_only
    if is_raw and (examples := _some_examples(config)) and far_from_unit(examples):
        notes.append(
            "The targets are far from unit scale and are not standardised for this model, so it may learn slowly "
            "or diverge. Scale them, or set data.target_scale."
        )
    return tuple(notes)


def _resolve(config: TaskConfig, policy: RunPolicy, *, scale_own: bool) -> tuple[TaskConfig, ModelSpec]:
    if not config.data.is_built_in or config.data.dir:
        partitions.forget()
    name, simulated = config.model.name, not policy.real_devices
    data = schema.infer_schema(
        config.data,
        config.devices,
        needs_device_files=simulated,
        as_images=not _is_users(name),
        tokenizer=name if hub.is_pretrained(name) else None,
        task=config.training.implied_task,
        # A user's model and loss may agree on any outputs, and from_pretrained would not know of a scale.
        scale_targets=not hub.is_pretrained(name) and (not _is_users(name) or scale_own or not own_name(config.loss)),
    )
    config = replace(config, data=data, training=config.training.for_task(data.task))
    parts = Partitions(data, config.devices, config.seed)
    info, samples = parts.info(load=policy.trains), parts.partition_size(load=policy.trains)
    if data.partition == "local":  # so that a file that does not fit is refused now
        for index in range(config.devices if simulated else 0):
            parts.own_size(index)
        for stage in range(len(data.datasets)):
            parts.held_out("test", data.first_round(stage))
    else:  # a dry run loads nothing, and sends a stand-in of the same length
        config = replace(config, data_digest=parts.digest() if policy.trains else "0" * partitions.DIGEST_LENGTH)
    spec = spec_of(config, info.shape, info.classes, samples, policy)
    has_examples = not data.is_built_in or policy.trains
    known = parts.held_out("test", 0) if has_examples else None
    check_training(config, spec, known or (parts.partition(0, 0) if has_examples and simulated else None))
    return config, spec


def _gains_by_scaling(config: TaskConfig, spec: ModelSpec) -> bool:
    """Whether a table's targets, left as they are for a user's model and loss, should be standardised after all."""
    data = config.data
    if not (own_name(config.loss) and _is_users(config.model.name) and data.task == "regression" and data.target):
        return False
    if (examples := _some_examples(config)) and not far_from_unit(examples):
        return False
    with seeds.LOCK, exclusive(0):
        return predicts_targets(model_of(config, spec.shape, spec.classes), config, examples)


def _is_users(model: str) -> bool:
    return model not in MODELS.built_in() and not hub.is_pretrained(model)


def _some_examples(config: TaskConfig) -> Examples | None:
    """Of those that the coordinator has."""
    parts = Partitions(config.data, config.devices, config.seed, config.own_files)
    return parts.held_out("test", 0) or (parts.partition(0, 0) if any(schema.locations(parts.data, 1)) else None)
