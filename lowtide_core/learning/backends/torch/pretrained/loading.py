"""Builds the model that `model.name = "hf:NAME"` names."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

from lowtide_core import hub
from lowtide_core.allocator import keep_freed_activations
from lowtide_core.data.tokenizer import pretrained_tokenizer
from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.learning.backends.torch.pretrained.lora import adapt_pretrained
from lowtide_core.learning.backends.torch.pretrained.module import Pretrained, score_vocabulary_in_blocks
from lowtide_core.learning.settings import Model
from lowtide_core.settings import Arguments

# `model.args` reach devices over the network, so text is held to these patterns: other text can name a file, or a
# kernel to download and run.
_TEXT_ARGUMENTS = dict.fromkeys(("dtype", "torch_dtype"), "float32|float16|bfloat16|auto")
_TEXT_ARGUMENTS |= {"attn_implementation": "eager|sdpa", "revision": r"\w[\w.-]*"}
_TASK_TYPES = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS", "CausalLM": "CAUSAL_LM"}


def build_pretrained(model: Model, task: str | None, outputs: int, names: Sequence[str] = ()) -> Pretrained:
    """Callers hold `exclusive`, which seeds a new head and the adapters. `names` are those of the outputs."""
    _check_arguments(model.args)
    keep_freed_activations()
    return hub.load(model.name, "model", functools.partial(_read, model, task, outputs, names))


def _check_arguments(arguments: Arguments) -> None:
    for key, value in arguments.items():
        if pattern := _TEXT_ARGUMENTS.get(key):
            expected = "a branch, tag or commit" if key == "revision" else f"one of {pattern.replace('|', ', ')}"
            require(isinstance(value, str) and re.fullmatch(pattern, value), f"model.args.{key} must be {expected}.")
        else:
            require(
                isinstance(value, int | float) and key not in ("trust_remote_code", "use_safetensors", "weights_only"),
                f"model.args cannot set {key} for a pretrained model, since devices run no code and open no path that "
                "the network names. It takes dtype, revision, attn_implementation, and the numbers in config.json.",
            )


def _read(model: Model, task: str | None, outputs: int, names: Sequence[str], source: str, **where: Any) -> Pretrained:
    import transformers

    where |= {key: value for key, value in model.args.items() if key == "revision"}
    require(
        not transformers.utils.find_adapter_config_file(source, local_files_only=True),
        f"{model.name} is an adapter. Name its base model, and to go on from a run, set model.start_from.",
    )
    config = transformers.AutoConfig.from_pretrained(source, **where)
    if task != "tokens" and hasattr(config, "vocab_size") and getattr(config, "pad_token_id", None) is None:
        # A decoder scores the last token that is not padding. It must agree with the tokenizer on what that is.
        with contextlib.suppress(Refused):  # data that is already token ids needs no tokenizer
            config.pad_token_id = pretrained_tokenizer(model.name).pad_token_id
    changes = {key: value for key, value in model.args.items() if key not in _TEXT_ARGUMENTS}
    for key, value in changes.items():
        known = config.to_dict().keys() | config.attribute_map.keys()
        require(key in known, f"model.args has '{key}', and {model.name} has no such setting. {suggestion(key, known)}")
        setattr(config, key, value)
    if (head := _head(model.name, config, task, outputs, names)) != "CausalLM":
        _label(config, outputs, names)
        config.problem_type = "regression" if task == "regression" else None
    loaded, found = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        source,
        config=config,
        dtype=model.args.get("dtype", model.args.get("torch_dtype", "float32")),
        attn_implementation=model.args.get("attn_implementation"),
        use_safetensors=True,
        ignore_mismatched_sizes=True,  # a head for other classes is replaced
        output_loading_info=True,
        **where,
    )
    new_layers = _new_layers(model.name, loaded, [*found["missing_keys"], *(m[0] for m in found["mismatched_keys"])])
    revision = where.get("revision")
    preprocessor = transformers.AutoImageProcessor.from_pretrained(source, **where) if "Image" in head else None
    if head == "CausalLM":
        score_vocabulary_in_blocks(loaded)
    if model.lora:
        loaded = adapt_pretrained(loaded, model.lora, _TASK_TYPES.get(head), new_layers)
        loaded.active_peft_config.revision = revision
    return Pretrained(loaded, preprocessor, own_config=head != "CausalLM" or bool(changes))


def _head(name: str, config: Any, task: str | None, outputs: int, names: Sequence[str]) -> str:
    """The end of the name of its class among transformers' AutoModelFor..."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return "ImageClassification"
    if task != "tokens":
        return "SequenceClassification"
    # Tags are few or named, and the labels of a language model range over its vocabulary.
    if names or 2 * outputs <= config.get_text_config().vocab_size:
        return "TokenClassification"
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if sees_ahead or config.is_encoder_decoder:
        raise Refused(
            f"The data has no target, so the task is to predict the next token, and {name} is not a causal language "
            "model. Choose one, such as hf:distilbert/distilgpt2, or give the data labels."
        )
    return "CausalLM"


def _label(config: Any, outputs: int, names: Sequence[str]) -> None:
    """A checkpoint's own names stay if the data has as many classes and names none."""
    config.num_labels = outputs
    if names:
        config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}


def _new_layers(name: str, model: Any, initialised: Sequence[str]) -> list[str]:
    """The layers that the checkpoint has no weights for: the head, and in some models a pooler."""
    layers = sorted({key.rpartition(".")[0] for key in initialised})
    body = [layer for layer in layers if layer.startswith(f"{model.base_model_prefix}.") and "pooler" not in layer]
    require(
        not body,
        f"{name} has no weights that fit {len(body)} of its layers, such as {body and body[0]}, so those would be "
        "random. Check that model.args changes no size, and that config.json belongs to the weights.",
    )
    return layers
