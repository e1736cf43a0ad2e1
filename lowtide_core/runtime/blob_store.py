"""Where models and updates wait, out of memory and safe from a restart.

State machines use a blob store only inside `compute`, never directly.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lowtide_core.files import write_atomically
from lowtide_core.protocol.records import Blob


class BlobStore(Protocol):
    """Holds byte strings, such as models and updates, by key."""

    def put(self, key: str, blob: Blob, *, durable: bool = False) -> None: ...

    def get(self, key: str) -> Blob:
        """Raises KeyError if there is no such blob."""

    def keys(self) -> list[str]: ...

    def keep_only(self, keys: Container[str]) -> None:
        """Deletes every other blob."""


@dataclass(frozen=True)
class FolderBlobStore:
    """A BlobStore with one file for each blob."""

    folder: Path

    def put(self, key: str, blob: Blob, *, durable: bool = False) -> None:
        assert isinstance(blob, bytes)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / key, blob, durable=durable)

    def get(self, key: str) -> Blob:
        try:
            return (self.folder / key).read_bytes()
        except FileNotFoundError:
            raise KeyError(key) from None

    def keys(self) -> list[str]:
        return [path.name for path in self.folder.glob("*")]

    def keep_only(self, keys: Container[str]) -> None:
        for key in self.keys():
            if key not in keys:
                (self.folder / key).unlink()


@dataclass(frozen=True)
class BlobNamespace:
    """A BlobStore within another, whose keys it shares with no other namespace."""

    store: BlobStore
    number: int

    def put(self, key: str, blob: Blob, *, durable: bool = False) -> None:
        self.store.put(self._stored(key), blob, durable=durable)

    def get(self, key: str) -> Blob:
        return self.store.get(self._stored(key))

    def keys(self) -> list[str]:
        return [key for stored in self.store.keys() if self._stored(key := stored.partition("@")[0]) == stored]  # noqa: SIM118

    def keep_only(self, keys: Container[str]) -> None:
        unwanted = {self._stored(key) for key in self.keys() if key not in keys}
        self.store.keep_only(set(self.store.keys()) - unwanted)

    def _stored(self, key: str) -> str:
        return f"{key}@{self.number}" if self.number else key


@dataclass
class MemoryBlobStore:
    """A BlobStore in memory."""

    blobs: dict[str, Blob] = field(default_factory=dict)

    def put(self, key: str, blob: Blob, *, durable: bool = False) -> None:
        self.blobs[key] = blob

    def get(self, key: str) -> Blob:
        return self.blobs[key]

    def keys(self) -> list[str]:
        return list(self.blobs)

    def keep_only(self, keys: Container[str]) -> None:
        self.blobs = {key: blob for key, blob in self.blobs.items() if key in keys}
