"""Traces and profiles that travel inside a join file, as lines of base64 over zlib."""

import base64
import binascii
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path

from lowtide_core.errors import Refused, require

MAX_ATTACHMENT_BYTES = 256 << 20
_LINE = 1_000  # within the limit on any one string of a record


def pack(content: bytes) -> tuple[str, ...]:
    text = base64.b64encode(zlib.compress(content)).decode()
    return tuple(text[start : start + _LINE] for start in range(0, len(text), _LINE))


def unpack_into(folder: Path, attached: Mapping[str, tuple[str, ...]]) -> None:
    """Leaves just these files in the folder. Each is named `KEY/FILE`."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, lines in attached.items():
        path, inflater = folder / name, zlib.decompressobj()
        require(path.resolve().parent.parent == folder.resolve(), f"An attachment cannot be named '{name}'.")
        try:
            content = inflater.decompress(base64.b64decode("".join(lines)), MAX_ATTACHMENT_BYTES)
        except (binascii.Error, zlib.error, ValueError):
            content = b""
        if not inflater.eof:
            raise Refused(f"The attachment '{name}' is damaged, or over 256 MiB. Copy the join file again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
