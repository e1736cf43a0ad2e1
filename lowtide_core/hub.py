"""Names of pretrained models and tokenizers, and loading them with Hugging Face's libraries (the `hf` extra)."""

import contextlib
import importlib.util
import logging
import os.path
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

from lowtide_core.errors import Refused, require
from lowtide_core.file_ref import FileRef
from lowtide_core.plugins import is_file_reference
from lowtide_core.processes.watchdog import watched

T = TypeVar("T")

PREFIX = "hf:"
_LOGGERS = ("transformers", "peft", "datasets", "huggingface_hub")


def is_pretrained(name: str) -> bool:
    """`hf:NAME`, `OWNER/NAME` or a folder. No built-in or installed model has a slash in its name."""
    return not is_file_reference(name) and (name.startswith(PREFIX) or "/" in name or os.sep in name)


class _ModelRef(FileRef):
    """Also anchors `hf:FOLDER`. That leaves a plain path, which is copied and moved like any other."""

    def anchor(self, text: str, folder: Path) -> str:
        if not is_pretrained(text) or "\0" in text:
            return super().anchor(text, folder)
        name = text.removeprefix(PREFIX)
        path = os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111
        return path if name.startswith((".", "~", "/")) or (name and os.path.isdir(path)) else PREFIX + name  # noqa: PTH112


ModelOrName: TypeAlias = Annotated[str, _ModelRef(lambda text: bool(re.search(r"\.py($|[:,])", text)), hashed=True)]


def require_extra(package: str, purpose: str) -> None:
    require(importlib.util.find_spec(package), f"{purpose} needs {package}. Run `pip install 'lowtide[hf]'`.")


def load(name: str, what: str, read: Callable[..., T]) -> T:
    """Calls `read` as `from_pretrained` is called. A cached copy wins, so a run outlasts the network and an update."""
    require_extra("transformers", f"The {what} {name}")
    source = name.removeprefix(PREFIX)
    is_folder = Path(source).is_absolute()
    require(not is_folder or Path(source).is_dir(), f"There is no folder {source}, for the {what}.")
    with watched(f"The {what} {name}", loading=True), quiet():
        try:
            try:
                return read(source, local_files_only=True, trust_remote_code=False)
            except OSError:
                if is_folder:
                    raise
            return read(source, local_files_only=False, trust_remote_code=False)
        except Refused:
            raise
        except Exception as error:  # the libraries raise every kind
            cure = (
                "The folder must be as save_pretrained writes it, with safetensors weights and no code of its own."
                if is_folder
                else "Check its name and the network, or name a folder that save_pretrained wrote. It must have "
                "safetensors weights and no code of its own."
            )
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise Refused(f"The {what} {name} cannot be loaded ({cause}). {cure}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """No progress bars, and no warnings of what is expected, such as a new head. The user's settings return after."""
    from transformers.utils import logging as library

    with contextlib.ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, _LOGGERS):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if library.is_progress_bar_enabled():
            restore.callback(library.enable_progress_bar)
            library.disable_progress_bar()
        yield
