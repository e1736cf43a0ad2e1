"""The bundles that a device has been sent, by their hashes."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from lowtide_core.bundles.archive import MAX_ARCHIVE_BYTES, Bundle
from lowtide_core.errors import Refused
from lowtide_core.files import read_bytes, write_atomically
from lowtide_core.protocol.records import Blob

MAX_BUNDLES, MAX_BYTES = 16, 256 << 20


@dataclass(frozen=True)
class BundleCache:
    """Holds archives, and never unpacked files, so code that has run cannot change what a later run gets."""

    folder: Path

    def get(self, digest: bytes) -> Bundle | None:
        """Checked against its hash again. None if it is missing or damaged."""
        with contextlib.suppress(Refused):
            bundle = Bundle.unpack(read_bytes(path := self.folder / digest.hex(), MAX_ARCHIVE_BYTES), digest)
            path.touch()
            return bundle
        return None

    def put(self, digest: bytes, archive: Blob) -> None:
        """Raises Refused if it is not that bundle. Those that were used longest ago make way."""
        Bundle.unpack(archive, digest)
        assert isinstance(archive, bytes)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(new := self.folder / digest.hex(), archive)
        others = sorted(set(self.folder.iterdir()) - {new}, key=lambda path: -path.stat().st_mtime_ns)
        total = len(archive)
        for count, path in enumerate(others, 2):
            if (total := total + path.stat().st_size) > MAX_BYTES or count > MAX_BUNDLES:
                path.unlink()
