"""The run's torch model: how it is built, traced and shared within a process."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lowtide_core import hub, seeds
from lowtide_core.accounting.cost import TrainingStep
from lowtide_core.data.examples import Input, Task
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning.backends.torch.feed import Feed, Lookups, logits_of, looks_up_inputs
from lowtide_core.learning.backends.torch.format_1 import counting_layers
from lowtide_core.learning.backends.torch.head import freeze_all_but_head
from lowtide_core.learning.backends.torch.hidden_state import checksum
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.backends.torch.module import TorchModule, can_travel
from lowtide_core.learning.backends.torch.operations import count_forward, count_step, disposable_copy, forward_macs
from lowtide_core.learning.backends.torch.pooling import install_quick_pooling
from lowtide_core.learning.backends.torch.pretrained.loading import build_pretrained
from lowtide_core.learning.backends.torch.pretrained.lora import adapt
from lowtide_core.learning.backends.torch.training.fast_steps import quickest_layout
from lowtide_core.learning.settings import Model, TaskConfig, own_name
from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.plugins import call_with
from lowtide_core.processes.watchdog import watched
from lowtide_core.settings import Arguments


@contextlib.contextmanager
def exclusive(seed: int) -> Iterator[None]:
    """Has torch, `random` and `numpy.random` to itself, all seeded, so that results repeat."""
    with seeds.seeding_globals(seed), exclusive_torch(seed):
        yield


@contextlib.contextmanager
def exclusive_torch(seed: int) -> Iterator[None]:
    """Has torch to itself, on one thread and with a generator of its own."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with seeds.LOCK, watched("The model"), torch.random.fork_rng(gpus):
        install_quick_pooling()
        threads = torch.get_num_threads()
        torch.set_num_threads(int(os.environ.get("LOWTIDE_THREADS", "1")))
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def choose_device(wish: str) -> torch.device:
    if wish == "cpu" or not torch.cuda.is_available():
        require(wish != "cuda", "training.device is 'cuda', but torch finds no GPU here.")
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """numpy has no bfloat16, in which a frozen base often comes. float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).to_dense().cpu().numpy()


class TorchModel(TorchModule):
    """The run's whole model. One serves every device in a process, so it is used only inside `exclusive`.

    `package` holds the code of a user's model. A built-in one has none, and keeps nothing but its tensors.
    """

    def __init__(
        self,
        module: nn.Module,
        shape: tuple[int, ...],
        classes: int,
        device: torch.device,
        package: str = "",
        inputs: tuple[Input, ...] = (),
        task: Task | None = "classification",
    ) -> None:
        """`inputs` default to one array of `shape`. With no `task`, the outputs may have any shape."""
        self.shape, self.classes, self.device, self.package = shape, classes, device, package
        feed, scores, self.macs, self._format_1_macs = _trace(module, Feed(inputs or (Input("", shape),)))
        self.feed, self.output_shape = replace(feed, device=device), _output_shape(scores, task, classes)
        super().__init__(quickest_layout(module.to(device)))
        require(self.parameters, "The model has no parameters to train.")
        for name, parameter in self.parameters.items():
            require(can_travel(parameter), f"The model's trainable parameter {name} must start as finite numbers.")
        self.initial = self.tensors()
        self._pristine = self._checksum()
        self._digests: dict[bool, str] = {}

    def scores(self, fed: Any) -> torch.Tensor:
        return self.with_batch_axis(super().scores(fed))

    def with_batch_axis(self, scores: torch.Tensor) -> torch.Tensor:
        """A model that calls `squeeze()` drops it from a batch of one."""
        return scores[None] if scores.shape == self.output_shape else scores

    def is_as_built(self) -> bool:
        """Whether nothing that `load` leaves alone has changed."""
        return self._pristine is not None and self._checksum() == self._pristine

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Without what `get_extra_state` adds, unless that is a tensor."""
        state = self.module.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    @functools.cached_property
    def step(self) -> TrainingStep:
        """Counted when first asked for. The coordinator does that, and sends the count to the devices."""
        try:
            with exclusive(0):
                return count_step(self.module, self.feed)
        except Exception:  # it may fail on these zeros alone; if not, its first training reports the error
            updated = sum(parameter.numel() for parameter in self.parameters.values())
            return TrainingStep(3 * self.macs, 0, updated, frozen=bool(self.frozen()), assumed=True)

    def spec(self, samples: int) -> ModelSpec:
        return replace(self.layout(samples), step=self.step)

    def layout(self, samples: int) -> ModelSpec:
        """The spec without the count of a step."""
        tensors, count, fingerprint = TensorSpec.all_of(self.initial), len(self.parameters), self.digest()
        spec = ModelSpec(tensors[:count], tensors[count:], self.macs, fingerprint, self.shape, self.classes, samples)
        frozen_bytes = sum(frozen.nbytes for frozen in self.frozen())
        return replace(spec, frozen_bytes=frozen_bytes, format_1_macs=self._format_1_macs)

    def digest(self, *, frozen_values: bool = True) -> str:
        """Of the model as built. It is kept, since a pretrained base takes seconds to read."""
        if frozen_values not in self._digests:
            self._digests[frozen_values] = self._digest(frozen_values)
        return self._digests[frozen_values]

    def _digest(self, frozen_values: bool) -> str:
        digest = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype} {tensor.requires_grad};".encode())
        for name, layer in self.module.named_modules():
            digest.update(f"{name} {type(layer).__name__};".encode())
        for frozen in self.frozen() if frozen_values else ():
            digest.update(np.ascontiguousarray(as_array(frozen)).data)
        return digest.hexdigest()[:32]

    def frozen(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if not parameter.requires_grad]

    def _checksum(self) -> int | None:
        if not self.package:
            return 0
        trainable = (parameter for parameter in self.module.parameters() if parameter.requires_grad)
        return checksum(self.module, [*trainable, *self.buffers().values()], self.package)


@dataclass(frozen=True)
class _Blueprint:
    """All that a model is built from."""

    settings: Model
    shape: tuple[int, ...]
    classes: int
    seed: int = 0
    device: str = "cpu"
    inputs: tuple[Input, ...] = ()
    task: Task = "classification"
    own_loss: bool = False
    class_names: tuple[str, ...] = ()
    head_only: bool = False


_reloader = functools.lru_cache(maxsize=2)(MODELS.reloader)  # so a file that is edited during a run has no effect


def forget() -> None:
    _reloader.cache_clear()
    _build.cache_clear()


def clean_model(config: TaskConfig, shape: tuple[int, ...], classes: int) -> TorchModel:
    """The process's model, built again if its last use left anything in it. Hold `seeds.LOCK` until it is used."""
    settings, data = replace(config.model, start_from=None), config.data
    task, own_loss = data.task or "classification", bool(own_name(config.loss))
    blueprint = _Blueprint(
        settings, shape, classes, config.seed, config.training.device, data.inputs, task, own_loss, data.class_names
    )
    blueprint = replace(blueprint, head_only=config.head_only)
    with seeds.LOCK:
        builds = _build.cache_info().misses
        built = _build(blueprint)
        if _build.cache_info().misses > builds or built.is_as_built():
            return built
        del built  # so that there are never two in memory
        _build.cache_clear()
        return _build(blueprint)


@functools.lru_cache(maxsize=2)
def _build(blueprint: _Blueprint) -> TorchModel:
    settings, shape, classes, seed = blueprint.settings, blueprint.shape, blueprint.classes, blueprint.seed
    build = None
    module: nn.Module
    if not hub.is_pretrained(settings.name):  # the file's top level may draw numbers too
        with exclusive(seeds.derive(seed, "model file")), watched("The model", loading=True):
            build = _reloader(settings.name)()
    with exclusive(seeds.derive(seed, "model")), watched("The model", loading=True):
        if build is None:
            module, package = build_pretrained(settings, blueprint.task, classes, blueprint.class_names), ""
        else:
            module, package = _call_builder(build, settings, shape, classes)
        if blueprint.head_only:
            freeze_all_but_head(module)
        device, task = choose_device(blueprint.device), None if blueprint.own_loss else blueprint.task
        return TorchModel(module, shape, classes, device, package, blueprint.inputs, task)


def _call_builder(
    build: Callable[..., object], settings: Model, shape: tuple[int, ...], classes: int
) -> tuple[nn.Module, str]:
    """The module, and the package of its code if that is a user's."""
    name, arguments = settings.name, settings.args
    cure = "It is called as build(shape, classes, **args), or as build(**args) if it takes no more than model.args."
    with refusing_failure(f"The model {name} could not be built", cure):
        module = call_with(build, arguments, "model.args", *(shape, classes) * _takes_dimensions(build, arguments))
    if not isinstance(module, nn.Module):
        raise Refused(f"The model {name} returned a {type(module).__name__}, not a torch.nn.Module.")
    package = "" if name in MODELS.built_in() else getattr(build, "func", build).__module__.partition(".")[0]
    return adapt(module, settings.lora) if settings.lora else module, package


def _takes_dimensions(build: Callable[..., object], arguments: Arguments) -> bool:
    """Whether it has room for the shape and the classes, before the parameters that `arguments` name."""
    parameters = inspect.signature(build).parameters.values()
    free = list(itertools.takewhile(lambda each: each.name not in arguments, parameters))
    places = sum(2 if each.kind == each.VAR_POSITIONAL else each.kind < each.KEYWORD_ONLY for each in free)
    return places >= 2 or any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in free)


@torch.no_grad()
def _trace(module: nn.Module, plain: Feed) -> tuple[Feed, Any, int, int]:
    """Finds how the model takes its inputs, by trying it on two samples.

    Returns that, its output, its multiply-accumulates, and release 0.1.0's count of them.
    """
    errors: list[tuple[Exception, list[torch.Tensor]]] = []
    for feed in plain.candidates(module):
        lookups = Lookups()
        try:
            with counting_layers(module) as format_1_macs, lookups:
                output, macs = count_forward(module.eval(), feed.blank(2))
        except Exception as error:  # a user's model may fail in any way
            errors.append((error, lookups.indices))
            continue
        may_take_ids = lookups.indices and not (feed.ids or feed.inputs[0].name)
        ids = feed.ids or bool(may_take_ids and looks_up_inputs(disposable_copy(module).eval(), feed))
        return replace(feed, ids=ids), logits_of(output), max(1, forward_macs(module, macs // 2)), format_1_macs()
    (cause, indices), inputs = errors[0], ", ".join(f"{each.name} {each.shape}".strip() for each in plain.inputs)
    message = f"The model fails on samples of shape {inputs}: {str(cause).rstrip('.')}."
    if any(each.is_floating_point() for each in indices):
        message += f" It also fails on whole numbers ({errors[-1][0]}). If it needs both, give the embedding x.long()."
    if feed.first:
        message += f" Given {feed.inputs[0].name} as its first argument: {str(errors[-1][0]).rstrip('.')}."
    if plain.inputs[0].name:
        names = ", ".join(each.name for each in plain.inputs)
        message += f" It gets them by name if it has forward(self, {names}), and otherwise as one dict."
    raise Refused(message) from cause


def _output_shape(scores: object, task: Task | None, classes: int) -> tuple[int, ...]:
    """Of one sample. Raises Refused if it does not suit the task."""
    shape = tuple(scores.shape) if isinstance(scores, torch.Tensor) else ()
    if task == "classification":
        fits, wanted = len(shape) == 2 and shape[1] >= classes, f"one row of {classes} class scores"
    elif task == "regression":
        fits, wanted = shape[1:] == (classes,) or (len(shape), classes) == (1, 1), f"one row of {classes} number(s)"
    elif task == "tokens":
        fits, wanted = len(shape) == 3 and shape[2] >= classes, f"{classes} scores at each position"
    else:
        fits, wanted = True, "outputs"
    found = f"the shape {shape}" if shape else f"a {type(scores).__name__}"
    require(fits and shape[:1] == (2,), f"The model must return {wanted} for each sample, and for two it gave {found}.")
    return shape[1:]
