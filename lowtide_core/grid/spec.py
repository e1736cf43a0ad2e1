import glob
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeAlias, get_args

from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.grid.signal import Basis

PeriodSide: TypeAlias = Literal["start", "end"]
LEGACY = "#legacy"  # follows each trace that a run or a join file of release 0.1.0 names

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
    LEGACY[1:]: ("legacy", True),
}
_KEYS = ("column", "forecast", "scale", "times", "tz", "unit", "year")


@dataclass(frozen=True)
class SignalSpec:
    """A parsed `NAME#OPTION#OPTION...`, as in `zones.csv#AU-NSW#day-first`. An option that is not given is None."""

    OF_ANY_TABLE: ClassVar = ("column", "more_names", "tz", "day_first", "decimal_mark", "legacy")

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
    more_names: tuple[str, ...] | None = None  # after `column`, as in `generation.csv#DE#Solar`
    times: PeriodSide | None = None  # whether a row's one time starts or ends its period
    year: int | None = None  # for a file that has only months and days
    legacy: bool | None = None  # what the file leaves open is assumed, as release 0.1.0 did

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.split("#")
        # A path may itself hold a '#', so the longest beginning that names a file is the name.
        length = next((n for n in range(len(parts), 1, -1) if _matches("#".join(parts[:n]))), 1)
        options: dict[str, Any] = {}
        for word in filter(None, map(str.strip, parts[length:])):
            field, value = _option(word)
            if options.setdefault(field, value) != value:
                require(field == "column", f"In '{text}', '#{word}' contradicts an earlier option.")
                options["more_names"] = (*options.get("more_names", ()), value)
        return cls("#".join(parts[:length]), **options)

    @property
    def names(self) -> tuple[str, ...]:
        """The words that are no option. Each names a column, or chooses rows."""
        return (self.column, *(self.more_names or ())) if self.column else ()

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
    if key == "year":
        require(re.fullmatch(r"(19[7-9]|2\d\d)\d", value), f"'#year=' takes a year such as 2024, not '{value}'.")
        return key, int(value)
    require(key != "times" or value in get_args(PeriodSide), f"'#times=' takes start or end, not '{value}'.")
    return key, value.replace("\\", "/") if key == "tz" else value  # Windows turns slashes round in a path


def _matches(name: str) -> list[str]:
    if os.path.isfile(name):  # noqa: PTH113 - unlike Path.is_file, it does not raise on a name that is too long
        return [name]
    if "*" not in name or "\0" in name:
        return []
    pattern = "*".join(map(glob.escape, name.split("*")))
    return sorted(filter(os.path.isfile, glob.glob(pattern)))  # noqa: PTH207 - the pattern may be absolute
