"""Turns text into token ids, with a pretrained tokenizer or byte by byte."""

import contextlib
import functools
import itertools
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core import hub
from lowtide_core.data.datasets import CUSTOM, DataUnavailable
from lowtide_core.data.examples import IGNORED, Examples, Inputs
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused, require

BYTES = "bytes"
_CHUNK = 1000  # texts at a time, since a tokenizer's result takes about a hundred bytes a token


class Tokenizer(ABC):
    """Makes examples of `length` tokens each."""

    length: int
    vocabulary: int

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Inputs:
        """A row for each text, cut or padded at its end."""

    @abstractmethod
    def stream(self, documents: Sequence[str]) -> NDArray[Any]:
        """All their tokens in one row, with a mark after each document."""

    def tag(self, sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[int]]) -> Examples:
        """From words with a tag each, which goes to the word's first token."""
        raise Refused("Tagging words needs a pretrained tokenizer. Set model.name or data.tokenizer to hf:NAME.")

    def pack(self, documents: Sequence[str]) -> Examples:
        """For language modelling: each label is the next token. Only the last block is padded."""
        tokens = self.stream(documents)
        padding = (0, -(len(tokens) - 1) % self.length)
        inputs, labels = (
            np.pad(tokens[:-1], padding),
            np.pad(tokens[1:].astype(np.int64), padding, constant_values=IGNORED),
        )
        return Examples(inputs.reshape(-1, self.length), labels.reshape(-1, self.length))


class _Bytes(Tokenizer):
    """UTF-8, with 0 for padding and for the end of a document."""

    vocabulary = 256

    def __init__(self, length: int) -> None:
        self.length = length

    def encode(self, texts: Sequence[str]) -> Inputs:
        rows = np.array([_tidy(text).encode(errors="replace") for text in texts], f"S{self.length}")
        return rows.view(np.uint8).reshape(-1, self.length)

    def stream(self, documents: Sequence[str]) -> NDArray[Any]:
        return np.frombuffer(b"".join(_tidy(text).encode(errors="replace") + b"\0" for text in documents), np.uint8)


class _Pretrained(Tokenizer):
    """One of transformers' tokenizers."""

    def __init__(self, name: str, length: int) -> None:
        self._tokenizer = pretrained_tokenizer(name)
        limit = self._tokenizer.model_max_length
        require(
            length <= limit or length == Data.max_length,
            f"data.max_length is {length}, and {name} takes at most {limit} tokens. Lower it.",
        )
        self.length, self.vocabulary = min(length, limit), len(self._tokenizer)

    def encode(self, texts: Sequence[str]) -> Inputs:
        return _joined([self._padded(list(map(_tidy, chunk))) for chunk in _chunks(texts)])

    def stream(self, documents: Sequence[str]) -> NDArray[Any]:
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        parts = []
        for chunk in _chunks(documents):
            rows = self._tokenizer(list(map(_tidy, chunk)), add_special_tokens=False, verbose=False)["input_ids"]
            parts.append(np.fromiter(itertools.chain.from_iterable(row + end for row in rows), np.int32))
        return np.concatenate(parts)

    def tag(self, sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[int]]) -> Examples:
        encoded = [self._padded([list(map(_tidy, words)) for words in chunk], True) for chunk in _chunks(sentences)]
        labels = np.full((len(sentences), self.length), IGNORED)
        words = (chunk.word_ids(row) for chunk in encoded for row in range(len(chunk["input_ids"])))
        for row, own_words, own_tags in zip(labels, words, tags, strict=True):
            for at, (before, word) in enumerate(itertools.pairwise([None, *own_words])):
                if word not in (None, before):
                    row[at] = own_tags[word]
        return Examples(_joined(encoded), labels)

    def _padded(self, texts: Sequence[object], in_words: bool = False) -> Any:
        return self._tokenizer(
            texts,
            padding="max_length",
            truncation=True,
            max_length=self.length,
            is_split_into_words=in_words,
            return_attention_mask=True,
        )


def open_tokenizer(data: Data) -> Tokenizer:
    if data.tokenizer == CUSTOM:
        raise DataUnavailable("The run has a tokenizer of its own. Start the agent with --tokenizer hf:NAME.")
    if data.tokenizer in (None, BYTES):
        return _Bytes(data.max_length)
    return _Pretrained(str(data.tokenizer), data.max_length)


@functools.lru_cache(maxsize=2)
def pretrained_tokenizer(name: str) -> Any:
    """It pads at the end, and knows how many positions its model has."""
    return hub.load(name, "tokenizer", _read)


def _read(source: str, **where: Any) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="right", **where)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes an empty one from config.json alone
        raise OSError("it has no vocabulary")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a tokenizer may come without a model
        positions = transformers.AutoConfig.from_pretrained(source, **where).max_position_embeddings
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    return tokenizer


def _tidy(text: str) -> str:
    """The same text gives the same tokens, whichever system saved it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _chunks(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]


def _joined(encoded: Sequence[Any]) -> Inputs:
    return {
        name: np.concatenate([np.array(chunk[name], np.int32) for chunk in encoded])
        for name in ("input_ids", "attention_mask")
    }
