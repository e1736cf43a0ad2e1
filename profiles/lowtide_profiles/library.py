"""Finds a device profile by name or path, and writes one."""

from pathlib import Path
from typing import Annotated, TypeAlias

from lowtide_core.errors import Refused, suggestion
from lowtide_core.file_ref import FileRef
from lowtide_core.files import write_atomically
from lowtide_core.protocol import records
from lowtide_core.settings import parse_file, read_toml
from lowtide_profiles.profile import FORMAT, Profile

_SHIPPED = Path(__file__).parent / "devices"

ProfileOrName: TypeAlias = Annotated[
    str, FileRef(lambda text: False if text in built_in_profiles() else None, attached=True)
]


def built_in_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_profile(name: str) -> Profile:
    path = _SHIPPED / f"{name}.toml" if name in built_in_profiles() else Path(name)
    if not path.is_file():
        raise Refused(f"There is no profile or file '{name}'. {suggestion(path.name, built_in_profiles())}")
    return parse_file(read_toml(path), Profile, FORMAT, path)


def save_profile(profile: Profile, path: Path) -> None:
    """Writes every field that is not at its default."""
    import tomli_w

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, tomli_w.dumps(records.unstructure(profile)).encode(), durable=True)
    except OSError as error:
        raise Refused(f"The profile cannot be written to {path}: {error.strerror}.") from error
