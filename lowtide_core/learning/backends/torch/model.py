"""A torch module, and the copying of its state to and from named tensors."""

import contextlib
import functools
import hashlib
import inspect
import operator
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lowtide_core import seeds
from lowtide_core.accounting.cost import TrainingStep
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning.backends.torch.format_1 import counting_layers
from lowtide_core.learning.backends.torch.hidden_state import checksum
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.backends.torch.operations import count_forward, count_step, forward_macs
from lowtide_core.learning.backends.torch.training.fast_steps import quickest_layout
from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.processes.watchdog import watched
from lowtide_core.protocol.arrays import Tensors

HALF = (torch.float16, torch.bfloat16)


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


def as_inputs(inputs: NDArray[Any], device: torch.device) -> torch.Tensor:
    floats = torch.from_numpy(inputs.astype(np.float32)).to(device)
    return floats.div_(255) if inputs.dtype == np.uint8 else floats


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """numpy has no bfloat16, in which a frozen base often comes. float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).to_dense().cpu().numpy()


def _can_travel(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and bool(tensor.float().isfinite().all())


class TorchModule:
    """A module, or some blocks of one, whose trainable parameters and buffers can be read and loaded by name.

    A half-precision parameter has a float32 master copy, which is what is optimised and what travels.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        own = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters: dict[str, torch.Tensor] = {
            name: p.detach().float().requires_grad_() if p.dtype in HALF else p for name, p in own.items()
        }
        self.masters = [(p, self.parameters[name]) for name, p in own.items() if p.dtype in HALF]
        # These cannot be averaged, so they are taken for constants. A causal mask of -inf is one.
        saved = module.state_dict(keep_vars=True)
        self._constants = {n: checksum(b) for n, b in module.named_buffers() if n in saved and not _can_travel(b)}

    def buffers(self) -> dict[str, torch.Tensor]:
        # Looked up anew, because a module may replace a buffer instead of changing it in place.
        saved = self.module.state_dict(keep_vars=True).keys() - self._constants.keys()
        return {name: buffer for name, buffer in self.module.named_buffers() if name in saved}

    def tensors(self) -> Tensors:
        """Raises Refused if a saved buffer that cannot travel has changed, since that change would be lost."""
        for name, as_built in self._constants.items():
            require(
                checksum(operator.attrgetter(name)(self.module)) == as_built,
                f"The model's buffer {name} changes in training, but cannot be averaged: it must start as finite, real "
                "numbers. In place of infinity, use a large number.",
            )

        def copy(tensor: torch.Tensor) -> NDArray[Any]:
            dtype = torch.float32 if tensor.is_floating_point() else torch.int64
            return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()

        return {name: copy(tensor) for name, tensor in (self.parameters | self.buffers()).items()}

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        for name, tensor in (self.parameters | self.buffers()).items():
            tensor.copy_(torch.from_numpy(np.require(tensors[name], requirements=["W", "A"])))
        self.round_masters()

    def round_masters(self) -> None:
        """Copies the master weights into the module."""
        for own, master in self.masters:
            own.detach().copy_(master.detach())


class TorchModel(TorchModule):
    """The run's whole model. One serves every device in a process, so it is used only inside `exclusive`.

    `package` holds the code of a user's model. A built-in one has none, and keeps nothing but its tensors.
    """

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], classes: int, device: torch.device, package: str = ""
    ) -> None:
        self.shape, self.classes, self.device, self.package = shape, classes, device, package
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                raise Refused(f"The model's trainable parameters must be float32, and {name} is {parameter.dtype}.")
        self.macs, self._format_1_macs = _trace(module, shape, classes)
        super().__init__(quickest_layout(module.to(device)))
        require(self.parameters, "The model has no parameters to train.")
        for name, parameter in self.parameters.items():
            require(_can_travel(parameter), f"The model's trainable parameter {name} must start as finite numbers.")
        self.initial = self.tensors()
        self._pristine = self._checksum()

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
                return count_step(self.module, self.shape, self.device)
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
        digest = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype} {tensor.requires_grad};".encode())
        for name, layer in self.module.named_modules():
            digest.update(f"{name} {type(layer).__name__};".encode())
        for frozen in self.frozen() if frozen_values else ():
            digest.update(as_array(frozen).tobytes())
        return digest.hexdigest()[:32]

    def frozen(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if not parameter.requires_grad]

    def _checksum(self) -> int | None:
        return checksum(self.module, (self.parameters | self.buffers()).values(), self.package) if self.package else 0


_reloader = functools.lru_cache(maxsize=2)(MODELS.reloader)  # so a file that is edited during a run has no effect


def forget() -> None:
    _reloader.cache_clear()
    build_model.cache_clear()


def clean_model(model: str, shape: tuple[int, ...], classes: int, seed: int, device: str) -> TorchModel:
    """The process's model, built again if its last use left anything in it. Hold `seeds.LOCK` until it is used."""
    with seeds.LOCK:
        builds = build_model.cache_info().misses
        built = build_model(model, shape, classes, seed, device)
        if build_model.cache_info().misses > builds or built.is_as_built():
            return built
        del built  # so that there are never two in memory
        build_model.cache_clear()
        return build_model(model, shape, classes, seed, device)


@functools.lru_cache(maxsize=2)
def build_model(model: str, shape: tuple[int, ...], classes: int, seed: int, device: str) -> TorchModel:
    # The file's top level may draw numbers too.
    with exclusive(seeds.derive(seed, "model file")), watched("The model", loading=True):
        build = _reloader(model)()
    with exclusive(seeds.derive(seed, "model")), watched("The model", loading=True):
        cure = "It is called as build(shape, classes), or as build() if it takes nothing."
        with refusing_failure(f"The model {model} could not be built", cure):
            module = build(shape, classes) if inspect.signature(build).parameters else build()
        if not isinstance(module, nn.Module):
            raise Refused(f"The model {model} returned a {type(module).__name__}, not a torch.nn.Module.")
        package = "" if model in MODELS.built_in() else getattr(build, "func", build).__module__.partition(".")[0]
        return TorchModel(module, shape, classes, choose_device(device), package)


@torch.no_grad()
def _trace(module: nn.Module, shape: tuple[int, ...], classes: int) -> tuple[int, int]:
    """Checks the model on two samples, and returns its multiply-accumulates, and release 0.1.0's count of them."""
    try:
        with counting_layers(module) as format_1_macs:
            scores, macs = count_forward(module.eval(), torch.zeros(2, *shape))
    except Exception as error:
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())
        cure = " Inputs arrive as float32, so give an embedding x.long(), from data that is not uint8." * embeds
        raise Refused(
            f"The model fails on float32 samples of shape {shape}: {str(error).rstrip('.')}.{cure}"
        ) from error
    require(
        isinstance(scores, torch.Tensor) and scores.ndim == 2 and len(scores) == 2 and scores.shape[1] >= classes,
        f"The model must return one row of {classes} class scores for each sample.",
    )
    return max(1, forward_macs(module, macs // 2)), format_1_macs()
