"""Keeps a round's results off the disk. A replay resumes only between rounds, so it would never read them there."""

from collections.abc import Container
from dataclasses import dataclass, field

from device_agent.runtime.context import RESULT
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.blob_store import BlobStore

_MAX_BYTES = 128 << 20  # the rest go to disk, so that memory does not grow with the participants


@dataclass
class HeldResults:
    """Holds all parties' results until `clear`, unless they must be durable."""

    blobs: dict[tuple["_Store", str], Blob] = field(default_factory=dict)
    size: int = 0

    def before(self, store: BlobStore) -> BlobStore:
        return _Store(self, store)

    def clear(self) -> None:
        self.blobs, self.size = {}, 0


@dataclass(frozen=True, eq=False)
class _Store:
    held: HeldResults
    behind: BlobStore

    def put(self, key: str, blob: Blob, *, durable: bool = False) -> None:
        held = self.held
        held.size -= len(held.blobs.pop((self, key), b""))
        if key.startswith(RESULT) and not durable and held.size + len(blob) <= _MAX_BYTES:
            held.blobs[self, key] = blob
            held.size += len(blob)
        else:
            self.behind.put(key, blob, durable=durable)

    def get(self, key: str) -> Blob:
        return self.held.blobs[self, key] if (self, key) in self.held.blobs else self.behind.get(key)

    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.behind.keys(), *(key for store, key in self.held.blobs if store is self)]))

    def keep_only(self, keys: Container[str]) -> None:
        self.behind.keep_only(keys)
