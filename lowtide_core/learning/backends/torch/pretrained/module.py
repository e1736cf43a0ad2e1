"""A transformers model as the trainer calls it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

_BLOCK_TOKENS = 2048
_is_traced = ContextVar("is_traced", default=False)


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    """For a graph, whose shapes cannot follow the length of the texts, and whose back end has products of its own."""
    token = _is_traced.set(True)
    try:
        yield
    finally:
        _is_traced.reset(token)


def score_vocabulary_in_blocks(model: Any) -> None:
    """On a CPU, torch's product with a whole vocabulary can take 40% longer than with its blocks in turn."""
    if type(head := model.get_output_embeddings()) is nn.Linear and head.bias is None:
        head.forward = functools.partial(_scores_in_blocks, head)


def _scores_in_blocks(head: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    if _is_traced.get() or not hidden.is_cpu:
        return functional.linear(hidden, head.weight)
    return torch.cat([functional.linear(hidden, block) for block in torch.split(head.weight, _BLOCK_TOKENS)], -1)


class Pretrained(nn.Module):
    """Maps a batch to scores. The batch is token ids, images from 0 to 1, or a dict of the model's own arguments."""

    work_follows_shapes = True  # so counting its operations can skip the arithmetic

    def __init__(self, model: Any, image_processor: Any = None, *, own_config: bool) -> None:
        """`own_config` says that the model's settings, such as its labels, differ from those of its checkpoint."""
        super().__init__()
        self.model, self.image_processor, self.own_config = model, image_processor, own_config
        self._options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}

    def forward(self, inputs: torch.Tensor | Mapping[str, torch.Tensor]) -> torch.Tensor:
        if isinstance(inputs, torch.Tensor):
            inputs = {"input_ids": inputs} if self.image_processor is None else self._pixels(inputs)
        padding = 0 if _is_traced.get() else _shared_padding(inputs.get("attention_mask"))
        if padding:
            inputs = {name: part[:, :-padding] if part.ndim > 1 else part for name, part in inputs.items()}
        scores: torch.Tensor = self.model(**inputs, **self._options).logits.float()
        return functional.pad(scores, (0, 0, 0, padding)) if padding and scores.ndim == 3 else scores

    def _pixels(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """In colour, at the size that a vision transformer needs, and normalised as in pretraining."""
        config, processor = self.model.config, self.image_processor
        images = images.expand(-1, getattr(config, "num_channels", 3), -1, -1)
        if size := getattr(config, "image_size", None):
            if getattr(processor, "do_center_crop", False):  # as DINOv2 is used, below the size that it was built for
                size = processor.crop_size["height"], processor.crop_size["width"]
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        if getattr(processor, "do_normalize", False):
            mean, std = (images.new_tensor(each).view(-1, 1, 1) for each in (processor.image_mean, processor.image_std))
            images = (images - mean) / std
        return {"pixel_values": images.to(self.model.dtype)}


def _shared_padding(mask: torch.Tensor | None) -> int:
    """How many of the last positions are padding in every sample of the batch. Those need not be computed."""
    if mask is None or mask.ndim != 2 or not len(used := mask.any(dim=0).nonzero()):
        return 0
    return mask.shape[1] - 1 - int(used[-1])


def computed_share(masks: NDArray[Any], batch_size: int) -> float:
    """The share of positions that is left, on average, in a random batch of rows with these attention masks."""
    ended = np.cumsum(masks[:, ::-1] != 0, axis=1) == 0
    return float(np.mean(1 - ended.mean(axis=0) ** batch_size)) or 1.0
