import glob
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.grid.signal import Basis

# The options that are one word, as the field and the value that each sets.
_FLAGS: dict[str, tuple[str, object]] = {
    "direct": ("basis", "direct"),
    "lifecycle": ("basis", "lifecycle"),
    "life-cycle": ("basis", "lifecycle"),
    "average": ("marginal", False),
    "marginal": ("marginal", True),
    "day-first": ("day_first", True),
    "month-first": ("day_first", False),
    "decimal-comma": ("decimal_mark", ","),
    "decimal-point": ("decimal_mark", "."),
}
_KEYS = ("column", "forecast", "scale", "tz", "unit")


@dataclass(frozen=True)
class SignalSpec:
    """A parsed `NAME#OPTION#OPTION...`, as in `zones.csv#AU-NSW#day-first`. An option that is not given is None."""

    name: str  # a path, a pattern of paths, a zone, a service or a number
    column: str | None = None  # or the zone, in a file that has a row for each time and zone
    forecast: str | None = None  # "yesterday", "actual", or a column
    basis: Basis | None = None
    marginal: bool | None = None
    unit: str | None = None
    scale: float | None = None
    tz: str | None = None
    day_first: bool | None = None
    decimal_mark: Literal[",", "."] | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.split("#")
        # A path may itself hold a '#', so the longest beginning that names a file is the name.
        length = next((n for n in range(len(parts), 1, -1) if _matches("#".join(parts[:n]))), 1)
        options: dict[str, Any] = {}
        for word in filter(None, map(str.strip, parts[length:])):
            field, value = _option(word)
            require(
                options.setdefault(field, value) == value,
                f"In '{text}', '#{word}' contradicts an earlier option. A word that is no option names a column; "
                f"the options are {', '.join([*_FLAGS, *(f'{key}=' for key in _KEYS)])}.",
            )
        return cls("#".join(parts[:length]), **options)

    def files(self) -> list[Path]:
        """The file of that name, or else those that match it as a pattern."""
        return [Path(name) for name in _matches(self.name)]

    def allow_only(self, *fields: str, kind: str) -> None:
        for field, value in vars(self).items():
            if value is not None and field not in ("name", *fields):
                raise Refused(f"'{self.name}' is {kind}, which takes no option for {field.replace('_', ' ')}.")

    def on_basis(self, basis: Basis | None) -> Self:
        require(
            basis is None or self.basis in (None, basis),
            f"'{self.name}' is marked #{self.basis}, but the other grids or fleet.basis ask for {basis} values.",
        )
        return replace(self, basis=self.basis or basis)


def _option(word: str) -> tuple[str, object]:
    if word.lower() in _FLAGS:
        return _FLAGS[word.lower()]
    key, equals, value = (part.strip() for part in word.partition("="))
    if not equals:
        return "column", word
    require(key in _KEYS, f"A source has no option '{key}='. {suggestion(key, _KEYS)}")
    require(value, f"The option '#{key}=' needs a value.")
    if key == "scale":
        try:
            scale = float(value)
        except ValueError:
            scale = math.nan
        require(0 < scale < math.inf, f"'#scale=' takes a number above 0, not '{value}'.")
        return key, scale
    return key, value.replace("\\", "/") if key == "tz" else value  # Windows turns slashes round in a path


def _matches(name: str) -> list[str]:
    if os.path.isfile(name):  # noqa: PTH113 - unlike Path.is_file, it does not raise on a name that is too long
        return [name]
    if "*" not in name or "\0" in name:
        return []
    pattern = "*".join(map(glob.escape, name.split("*")))
    return sorted(filter(os.path.isfile, glob.glob(pattern)))  # noqa: PTH207 - the pattern may be absolute
