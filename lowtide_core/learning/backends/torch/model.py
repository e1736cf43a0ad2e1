"""A torch module, and the copying of its state to and from named tensors."""

import contextlib
import functools
import hashlib
import inspect
import os
import threading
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
from lowtide_core.learning.backends.torch.fast_steps import quickest_layout
from lowtide_core.learning.backends.torch.format_1 import counting_layers
from lowtide_core.learning.backends.torch.models import MODELS
from lowtide_core.learning.backends.torch.operations import count_forward, count_step, forward_macs
from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.processes.watchdog import watched
from lowtide_core.protocol.arrays import Tensors

_TORCH = threading.RLock()


@contextlib.contextmanager
def exclusive(seed: int) -> Iterator[None]:
    """Has torch to itself, on one thread and with a generator of its own, so that results repeat."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with _TORCH, watched("The model"), torch.random.fork_rng(gpus):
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
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class TorchModule:
    """A module, or some blocks of one, whose trainable parameters and buffers can be read and loaded by name."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}

    def buffers(self) -> dict[str, torch.Tensor]:
        # Looked up anew, because a module may replace a buffer instead of changing it in place.
        saved = self.module.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.module.named_buffers() if name in saved}

    def tensors(self) -> Tensors:
        def copy(tensor: torch.Tensor) -> NDArray[Any]:
            dtype = torch.float32 if tensor.is_floating_point() else torch.int64
            return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()

        return {name: copy(tensor) for name, tensor in (self.parameters | self.buffers()).items()}

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        for name, tensor in (self.parameters | self.buffers()).items():
            tensor.copy_(torch.from_numpy(np.require(tensors[name], requirements=["W", "A"])))


class TorchModel(TorchModule):
    """The run's whole model. One serves every device in a process, so it is used only inside `exclusive`."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...], classes: int, device: torch.device) -> None:
        self.shape, self.classes, self.device = shape, classes, device
        self.macs, self._format_1_macs = _trace(module, shape, classes)
        super().__init__(quickest_layout(module.to(device)))
        require(self.parameters, "The model has no parameters to train.")
        if not all(p.dtype == torch.float32 for p in self.parameters.values()):
            raise Refused("The model must be float32 throughout.")
        self.initial = self.tensors()

    @functools.cached_property
    def step(self) -> TrainingStep:
        """Counted when first asked for. The coordinator does that, and sends the count to the devices."""
        try:
            with exclusive(0):
                return count_step(self.module, self.shape, self.device)
        except Exception:  # it may fail on these zeros alone; if not, its first training reports the error
            updated = sum(parameter.numel() for parameter in self.parameters.values())
            return TrainingStep(3 * self.macs, 0, updated, frozen=bool(self._frozen()), assumed=True)

    def spec(self, samples: int) -> ModelSpec:
        return replace(self.layout(samples), step=self.step)

    def layout(self, samples: int) -> ModelSpec:
        """The spec without the count of a step, which is all that a device checks."""
        digest = hashlib.sha256()
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype} {tensor.requires_grad};".encode())
        for name, layer in self.module.named_modules():
            digest.update(f"{name} {type(layer).__name__};".encode())
        for frozen in self._frozen():
            digest.update(as_array(frozen).tobytes())
        tensors, count, fingerprint = TensorSpec.all_of(self.initial), len(self.parameters), digest.hexdigest()[:32]
        spec = ModelSpec(tensors[:count], tensors[count:], self.macs, fingerprint, self.shape, self.classes, samples)
        frozen_bytes = sum(frozen.nbytes for frozen in self._frozen())
        return replace(spec, frozen_bytes=frozen_bytes, format_1_macs=self._format_1_macs)

    def _frozen(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if not parameter.requires_grad]


@functools.lru_cache(maxsize=2)
def build_model(model: str, shape: tuple[int, ...], classes: int, seed: int, device: str) -> TorchModel:
    build = MODELS.load(model)
    with exclusive(seeds.derive(seed, "model")), watched("The model", loading=True):
        cure = "It is called as build(shape, classes), or as build() if it takes nothing."
        with refusing_failure(f"The model {model} could not be built", cure):
            module = build(shape, classes) if inspect.signature(build).parameters else build()
        if not isinstance(module, nn.Module):
            raise Refused(f"The model {model} returned a {type(module).__name__}, not a torch.nn.Module.")
        return TorchModel(module, shape, classes, choose_device(device))


@torch.no_grad()
def _trace(module: nn.Module, shape: tuple[int, ...], classes: int) -> tuple[int, int]:
    """Checks the model on two samples, and returns its multiply-accumulates, and release 0.1.0's count of them."""
    try:
        with counting_layers(module) as format_1_macs:
            scores, macs = count_forward(module.eval(), torch.zeros(2, *shape))
    except Exception as error:
        raise Refused(f"The model fails on samples of shape {shape}: {error}") from error
    require(
        isinstance(scores, torch.Tensor) and scores.ndim == 2 and len(scores) == 2 and scores.shape[1] >= classes,
        f"The model must return one row of {classes} class scores for each sample.",
    )
    return max(1, forward_macs(module, macs // 2)), format_1_macs()
