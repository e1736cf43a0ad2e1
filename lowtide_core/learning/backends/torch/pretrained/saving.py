"""Writes a run's `pretrained/` folder, which `from_pretrained` reads."""

import contextlib
import copy
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from lowtide_core import hub
from lowtide_core.data.settings import Data
from lowtide_core.data.tokenizer import pretrained_tokenizer
from lowtide_core.errors import Refused
from lowtide_core.files import partial_of
from lowtide_core.learning.backends.torch.pretrained.module import Pretrained


def save_pretrained(module: nn.Module, data: Data, folder: Path) -> None:
    """Replaces the folder once the new one is whole. With LoRA, it holds only the adapters and the head."""
    assert isinstance(module, Pretrained)
    partial, model = partial_of(folder), module.model
    shutil.rmtree(partial, ignore_errors=True)
    with hub.quiet():
        if hasattr(model, "peft_config"):
            model.save_pretrained(partial, save_embedding_layers=False)  # or peft would ask the Hub about them
            (partial / "README.md").unlink(missing_ok=True)  # an empty form
            if module.own_config:
                model.config.save_pretrained(partial)
        else:
            model.save_pretrained(partial)
        if (preprocessor := module.image_processor or _tokenizer(data)) is not None:
            preprocessor.save_pretrained(partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _tokenizer(data: Data) -> Any:
    """None if the model came without one, as it may where the data is already token ids."""
    if data.tokenizer and hub.is_pretrained(data.tokenizer):
        with contextlib.suppress(Refused):
            tokenizer = copy.copy(pretrained_tokenizer(data.tokenizer))
            if data.task != "tokens":  # so that `truncation=True` cuts a text where the run did
                tokenizer.model_max_length = data.shape[0]
            return tokenizer
    return None
