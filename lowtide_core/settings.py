"""Reads settings that people write into checked dataclasses, and says exactly what is wrong with them."""

import contextlib
import dataclasses
import json
import re
import tomllib
import typing
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from datetime import date, datetime
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

import cattrs
from cattrs.errors import ClassValidationError, ForbiddenExtraKeysError, IterableValidationError

from lowtide_core.errors import Refused, require, suggestion
from lowtide_core.files import decode_text, read_bytes
from lowtide_core.limits import MAX_SETTINGS_BYTES
from lowtide_core.protocol import records

T = TypeVar("T")
TomlTable: TypeAlias = dict[str, Any]
Arguments: TypeAlias = dict[str, Any]  # a table that goes to users' code as keyword arguments

_TYPE_NAMES: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_TYPE_NAMES |= {date: "a date", datetime: "a time"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DEEPEST_KEY, _MAX_ENTRIES = 32, 100_000
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_DEEPEST_KEY}}}""")


def parse_toml(text: str) -> TomlTable:
    """Raises ValueError. tomllib's memory grows with the square of a key's depth, and by 1 kB for each table."""
    if _DEEP_KEY.search(text):
        raise ValueError(f"a key is nested more than {_DEEPEST_KEY} levels deep")
    if sum(map(text.count, ".,=[{")) > _MAX_ENTRIES:
        raise ValueError(f"it has more than {_MAX_ENTRIES} keys and values")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_toml(path: Path, limit_bytes: int = MAX_SETTINGS_BYTES) -> TomlTable:
    text = decode_text(read_bytes(path, limit_bytes), path)
    try:
        return parse_toml(text)
    except ValueError as error:
        found = re.search(r"\(at line (\d+),", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else ""
        # Escaped, so that a no-break space shows. A line that may hold a secret stays out of the logs.
        quoted = f" The line reads: {line.rstrip(chr(13))[:200]!r}" if line and "token" not in line else ""
        if "\\" in line:
            quoted = " Write a Windows path in single quotes, or with / for each backslash."
        raise Refused(f"{path} is not valid TOML: {error}.{quoted}") from None


def parse_file(table: TomlTable, kind: type[T], format: int, path: Path) -> T:
    """For a file with a `format` key. That is checked first, since a newer format may have unknown keys."""
    found = table.get("format")
    require(type(found) is not int or found == format, f"{path} has format {found}, and this Lowtide reads {format}.")
    return parse_table(table, kind, f"{path}: ")


def parse_table(table: TomlTable, kind: type[T], prefix: str = "", *, from_text: bool = False) -> T:
    """Raises Refused, whose message starts with `prefix`. `from_text` is for values that are all strings."""
    try:
        return (_text_converter if from_text else _converter).structure(table, kind)
    except (ClassValidationError, TypeError) as error:
        raise Refused(prefix + _explain(error, kind, "", table, kind)) from None


def as_table(settings: Any) -> TomlTable:
    """A dataclass or a table as JSON would hold it: dates and paths are text, and tuples are lists."""
    plain = settings if isinstance(settings, dict) else asdict(settings)
    try:
        return dict(json.loads(json.dumps(plain, default=lambda value: getattr(value, "item", value.__str__)())))
    except RecursionError:
        raise Refused("The settings are nested too deeply.") from None
    except ValueError as error:  # such as a number of thousands of digits
        raise Refused(f"A setting cannot be used: {str(error).partition(';')[0]}.") from None


def merged(table: TomlTable, changes: TomlTable) -> TomlTable:
    """`table` with `changes` laid over it, key by key."""
    both = [key for key, value in changes.items() if isinstance(value, dict) and isinstance(table.get(key), dict)]
    return table | changes | {key: merged(table[key], changes[key]) for key in both}


def keys_of(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a dataclass and of those inside it, with its type."""
    for each in fields(kind):
        yield prefix + each.name, each.type
        if dataclasses.is_dataclass(each.type):
            yield from keys_of(each.type, f"{prefix}{each.name}.")


def _explain(error: Exception, root: type, key: str, value: Any, kind: Any) -> str:
    """The first fault under `key`, which holds `value` and should hold a `kind`."""
    prefix = key and f"{key}."
    if isinstance(error, ClassValidationError) and isinstance(value, dict):
        in_fields, in_table = error.group_exceptions()
        if in_table:  # an unknown key comes first, since it may be the misspelling of a missing one
            return _explain(in_table[0], root, key, value, kind)
        inner, note = in_fields[0]
        if note.name not in value:
            return f"The key '{prefix}{note.name}' is missing."
        return _explain(inner, root, prefix + note.name, value[note.name], note.type)
    if isinstance(error, IterableValidationError) and isinstance(value, list):
        inner, item = error.group_exceptions()[0][0]
        assert isinstance(item.index, int)
        return _explain(inner, root, f"{key}[{item.index + 1}]", value[item.index], item.type)
    if isinstance(error, IterableValidationError) and isinstance(value, dict):
        inner, item = error.group_exceptions()[0][0]
        return _explain(inner, root, f"{prefix}{item.index}", value[item.index], item.type)
    if isinstance(error, ForbiddenExtraKeysError):
        unknown, known = min(error.extra_fields), dict(keys_of(root)) | dict(keys_of(kind, prefix))
        elsewhere = [name for name in known if name.rpartition(".")[2] == unknown]
        hint = suggestion(elsewhere[0] if elsewhere else prefix + unknown, known)
        if hint.startswith("Choose"):
            hint = f"Choose from: {', '.join(each.name for each in fields(kind))}."
        return f"Unknown key '{prefix}{unknown}'. {hint}"
    if isinstance(error, Refused):
        clause = re.sub("^(There|The|An?) ", lambda word: word[0].lower(), str(error))
        return f"In [{key}], {clause}" if key else str(error)
    shown = "not valid" if "token" in key else json.dumps(value, default=str)[:80]
    return f"{key} is {shown}, but should be {_describe(kind, key)}."


def _describe(kind: Any, key: str) -> str:
    origin, arguments = typing.get_origin(kind), get_args(kind)
    if origin is Literal:
        return ", ".join(map(repr, arguments))
    if origin is Annotated:
        return arguments[1] if isinstance(arguments[1], str) else _describe(arguments[0], key)
    if _is_union(kind):
        return " or ".join(_describe(member, key) for member in arguments if member is not NoneType)
    if origin is tuple:
        tables = dataclasses.is_dataclass(arguments[0])
        return f"a list: head each entry [[{key}]]" if tables else f"{_describe(arguments[0], key)}, or a list of those"
    if dataclasses.is_dataclass(kind):
        return f"a table of keys, such as {key}.{fields(kind)[0].name}"
    return _TYPE_NAMES.get(kind, "a table")


def _make_converter() -> cattrs.Converter:
    converter = records.strict_converter(detailed_validation=True)

    def structure_union(value: Any, union: Any) -> Any:
        for member in get_args(union):
            with contextlib.suppress(ValueError, TypeError, cattrs.BaseValidationError):
                if (member is NoneType) == (value is None):
                    return None if value is None else converter.structure(value, member)
        raise ValueError(value)

    def structure_tuple(kind: Any) -> Callable[[Any, Any], Any]:
        """A single value stands for a list of one."""
        items = converter.get_structure_hook(list[get_args(kind)[0]])  # type: ignore[misc]
        return lambda value, _: tuple(items(value if isinstance(value, list) else _alone(value), list[Any]))

    converter.register_structure_hook_func(_is_union, structure_union)
    converter.register_structure_hook_factory(lambda t: get_args(t)[1:] == (...,), structure_tuple)
    converter.register_structure_hook(date, lambda text, _: date.fromisoformat(text))
    converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    return converter


def _is_union(kind: Any) -> bool:
    return isinstance(kind, UnionType) or typing.get_origin(kind) is typing.Union


def _alone(value: object) -> list[object]:
    if isinstance(value, dict):
        raise TypeError(value)
    return [value]


_converter, _text_converter = _make_converter(), _make_converter()
_text_converter.register_structure_hook(bool, lambda text, _: _BOOLEANS[text.lower()])
_text_converter.register_structure_hook(int, lambda text, _: int(text))
_text_converter.register_structure_hook(float, lambda text, _: records.structure(float(text.replace(",", ".")), float))
