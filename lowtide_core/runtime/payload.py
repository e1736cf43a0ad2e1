"""A payload too large for one packet."""

import hashlib
from dataclasses import dataclass

from lowtide_core.limits import CHUNK_BYTES
from lowtide_core.protocol.messages import PayloadRef
from lowtide_core.protocol.records import Blob, SizeOnlyPayload

SIZE_ONLY_DIGEST = bytes(32)


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


@dataclass(frozen=True, slots=True)
class Payload:
    """Bytes to transfer, with the digest that names them."""

    blob: Blob
    ref: PayloadRef

    @classmethod
    def of(cls, blob: Blob) -> "Payload":
        """Hashes the blob, so do it inside `compute`."""
        digest = SIZE_ONLY_DIGEST if isinstance(blob, SizeOnlyPayload) else hashlib.sha256(blob).digest()
        return cls(blob, PayloadRef(digest, len(blob)))

    def chunk(self, index: int) -> Blob:
        return self.blob[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
