"""Low-rank adaptation (Hu et al., 2021) through peft, from the table `model.lora`."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from lowtide_core import hub
from lowtide_core.errors import refusing_failure, require, suggestion
from lowtide_core.settings import Arguments

# The table reaches devices over the network, and others of LoraConfig's keys import modules or name files.
_KEYS = {"r", "lora_alpha", "lora_dropout", "bias", "lora_bias", "use_rslora", "use_dora", "init_lora_weights"}
_KEYS |= {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"}
_KEYS |= {"rank_pattern", "alpha_pattern", "fan_in_fan_out", "task_type"}


def adapt_pretrained(model: Any, lora: Arguments, task_type: str | None, new_layers: Collection[str]) -> Any:
    """A PeftModel, in which the layers that the checkpoint lacks are trained whole."""
    with _peft(lora) as peft:
        require(
            lora.get("task_type", task_type) == task_type,
            f"model.lora.task_type does not fit the data, which calls for {task_type}. Leave it out.",
        )
        known = model.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        whole = [*lora.get("modules_to_save", ()), *new_layers]
        settings = {"target_modules": None if known else "all-linear"} | lora
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(**settings | {"task_type": task_type, "modules_to_save": whole or None})
        )
    # peft keeps a frozen, unused copy of each new layer. Its random values would differ between processors.
    for name, parameter in adapted.named_parameters():
        if ".original_module." in name and any(
            f".{layer}." in name.replace(".original_module", "") for layer in new_layers
        ):
            parameter.detach().zero_()
    return adapted


def adapt(module: nn.Module, lora: Arguments) -> nn.Module:
    """Any other module, in place. By default, each linear layer gets an adapter."""
    linear = [name for name, layer in module.named_modules() if name and type(layer) is nn.Linear]
    with _peft(lora) as peft:
        peft.inject_adapter_in_model(peft.LoraConfig(**{"target_modules": linear or "all-linear"} | lora), module)
        for layer in module.modules():
            # Unless it has a hook, this layer is evaluated by a fused kernel that passes its adapters by.
            if isinstance(layer, nn.TransformerEncoderLayer):
                layer.register_forward_hook(_no_change)
    return module


def _no_change(*_: object) -> None: ...


@contextlib.contextmanager
def _peft(lora: Arguments) -> Iterator[Any]:
    for key in lora:
        require(key in _KEYS, f"model.lora does not take '{key}'. {suggestion(key, _KEYS)}")
    require(
        lora.get("init_lora_weights", True) in (True, False, "gaussian", "orthogonal"),
        'model.lora.init_lora_weights must be true, false, "gaussian" or "orthogonal". The others change the frozen '
        "base, which is not saved, or need data.",
    )
    hub.require_extra("peft", "model.lora")
    cure = "It takes the arguments of peft's LoraConfig; target_modules names the layers to adapt."
    with hub.quiet(), refusing_failure("model.lora does not fit the model", cure):
        import peft

        yield peft
