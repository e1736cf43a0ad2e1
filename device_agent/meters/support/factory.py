"""Opens a meter from its name and options, as in `adb,serial=ABC`, or finds the best one."""

import contextlib
import dataclasses
import difflib
import inspect
import re
import typing
from collections.abc import Callable
from typing import NamedTuple

from device_agent.meters.base import Charging, Meter, MeterError, Place, ShelfRole, Unreadable
from device_agent.meters.support.lock import MeterLock
from device_agent.meters.support.polling import ContinuousMeter
from device_agent.meters.support.window import reason_of
from lowtide_core.accounting.cost import Scope
from lowtide_core.errors import Refused, require
from lowtide_core.plugins import Registry, is_file_reference, split_reference
from lowtide_core.settings import parse_table

METERS: Registry[Callable[..., Meter]] = Registry("meter", "device_agent.meters", "METER", "lowtide.meters")

_MODEL = "cpu-time"
_BEST_FIRST = ("hwmon", "pmic", "rapl-nvml", "rapl", "nvml", "power-supply")
_BEST_FIRST_ON_ANDROID = ("adb", "termux", "power-supply")  # elsewhere, adb would measure some other device
_COMMON_OPTIONS: dict[str, object] = {
    "shortest_s": float,
    "idle_watts": float,
    "cheap": bool,
    "scope": Scope,
    "shelf": ShelfRole,
}


def open_meter(words: str | None, place: Place | None = None) -> Meter:
    """None or "auto" gives the best meter that can be read here right now, or else the CPU-time model."""
    place = place or Place()
    if words is None or words == "auto":
        return _best(place)
    name, build, own, common = parse_meter(words)
    try:
        meter = build(place, **own)
    except Refused:
        raise
    except Exception as error:  # a user's own meter can raise anything
        raise Refused(f"The meter {name} could not be opened: {type(error).__name__}: {error}") from error
    require(isinstance(meter, Meter), f"{name} is not a meter. Give a subclass of device_agent.meters.Meter.")
    meter.name = meter.name or (split_reference(name)[0].stem if is_file_reference(name) else name)
    for key, value in common.items():
        setattr(meter, key, value)
    if name not in METERS.built_in() and not _names_its_sharing(meter):
        defaults = {key: each.default for key, each in inspect.signature(build).parameters.items()}
        options = {key: own.get(key, defaults[key]) for key in _own_options(build)}
        kind = split_reference(name)[0].resolve() if is_file_reference(name) else type(meter).__module__
        meter.shared_as = f"{kind}:{type(meter).__qualname__} {options}"
    return meter


def open_working_meter(words: str | None, place: Place | None = None) -> Meter:
    """Refuses one whose first reading fails. A battery may be on its charger, since that will pass."""
    meter = open_meter(words, place)
    try:
        if isinstance(meter, ContinuousMeter):
            with meter.readouts() as read:
                read().checked()
        elif meter.cheap:
            _try_window(meter)
    except Charging:
        pass
    except Exception as error:  # a user's own meter can raise anything
        raise Refused(f"The meter {meter.name} cannot be read: {reason_of(error)}") from error
    return meter


class MeterSpec(NamedTuple):
    """A meter's name and options, parsed."""

    name: str
    build: Callable[..., Meter]
    own: dict[str, object]  # the options that its constructor takes
    common: dict[str, object]


def parse_meter(words: str) -> MeterSpec:
    """Checks them without touching any hardware."""
    name, texts = split_words(words)
    build = METERS.load(name)
    require(callable(build), f"{name} is not a meter. Give a subclass of device_agent.meters.Meter.")
    own = _own_options(build)
    schema = dataclasses.make_dataclass("Options", [(key, kind, None) for key, kind in (_COMMON_OPTIONS | own).items()])
    parsed: object = parse_table(texts, schema, f"The meter {name}: ", from_text=True)
    options = {key: getattr(parsed, key) for key in texts}
    for key, value in options.items():
        require(isinstance(value, str) or value >= 0, f"The meter {name}: {key} cannot be negative.")
    common = {key: options.pop(key) for key in options.keys() - own.keys()}
    return MeterSpec(name, build, options, common)


def split_words(words: str) -> tuple[str, dict[str, str]]:
    """A meter's name, and its options as text."""
    name, *pairs = (part.strip() for part in re.split(r",(?=\s*[\w-]+\s*=)", words))
    return name, {key.strip().replace("-", "_"): text.strip() for key, _, text in (p.partition("=") for p in pairs)}


def check_meter(words: str) -> None:
    """Refuses a built-in meter that is misspelt or has wrong options. Any other may exist on the device alone."""
    if difflib.get_close_matches(words.partition(",")[0].strip(), METERS.built_in(), cutoff=0.75):
        parse_meter(words)


def _try_window(meter: Meter) -> None:
    """Not while another agent has the meter, whose reading this could spoil."""
    if (turn := MeterLock(meter.shared_as)).take():
        try:
            began = meter.place.clock()
            meter.start()
            with contextlib.suppress(Unreadable, ArithmeticError):  # so short a window may well give no figure
                meter.stop(began, meter.place.clock())
        finally:
            turn.release()


def _names_its_sharing(meter: Meter) -> bool:
    return any("shared_as" in vars(owner) for owner in (meter, *type(meter).__mro__) if owner is not Meter)


def _best(place: Place) -> Meter:
    for name in _BEST_FIRST_ON_ANDROID if place.android else _BEST_FIRST:
        with contextlib.suppress(MeterError):
            meter = open_meter(name, place)
            meter.watts()
            return meter
    return open_meter(_MODEL, place)


def _own_options(build: Callable[..., Meter]) -> dict[str, type]:
    """Each parameter after the place, with its type. One that has no annotation takes text."""
    parameters = list(inspect.signature(build, eval_str=True).parameters.values())[1:]
    kinds = {p.name: typing.get_args(p.annotation) or (p.annotation,) for p in parameters}
    return {name: next((kind for kind in (bool, int, float) if kind in given), str) for name, given in kinds.items()}
