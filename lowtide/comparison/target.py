"""The accuracy at which variants are compared."""

import contextlib
from collections.abc import Iterable

from lowtide_core.errors import Refused

_COMPETITIVE = 0.9  # of the best variant's accuracy


def parse_target(given: str | float | None) -> float | None:
    """From a share such as 0.8, or from "80%"."""
    if given is None:
        return None
    text = str(given).strip()
    with contextlib.suppress(ValueError):
        if 0 < (share := round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 10)) <= 1:
            return share
    raise Refused(f"The target accuracy is a share above 0 and up to 1, such as 0.8 or 80%, not {text!r}.")


def default_target(variants: Iterable[Iterable[float | None]]) -> float | None:
    """From each variant's best accuracies by seed: the highest whole percent that all competitive ones reached.

    A variant that falls far short of the best has no say, or it would set a target that nobody wants.
    """
    scored = [known for seeds in variants if (known := [best for best in seeds if best is not None])]
    floors = [min(seeds) for seeds in scored]
    return (
        whole_percent(min(floor for floor in floors if floor >= _COMPETITIVE * max(floors))) / 100 if floors else None
    )


def whole_percent(share: float) -> int:
    return max(percent for percent in range(101) if percent / 100 <= share)  # 100 * 0.29 is under 29
