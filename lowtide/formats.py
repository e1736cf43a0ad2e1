"""How numbers read in reports and on the terminal."""

import math


def number(value: float) -> str:
    """Three significant figures, with an exponent only where the zeros could not be counted at a glance."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:.2e}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def count(value: float) -> str:
    """A mean of counts keeps a decimal."""
    return f"{value:,.0f}" if value == round(value) else f"{value:,.1f}"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def mass_unit(grams: float) -> tuple[str, float]:
    """The unit in which this much carbon reads best, and how many of that unit make a gram."""
    units = (("t", 1e-6), ("kg", 1e-3), ("g", 1.0), ("mg", 1e3), ("µg", 1e6))
    return next((unit for unit in units if abs(grams) * unit[1] >= 1), units[-1] if grams else units[2])


def mass(grams: float, beside: float | None = None) -> str:
    """In the unit of `beside`, so that figures which stand together can be compared."""
    unit, per_gram = mass_unit(grams if beside is None else beside)
    return f"{number(grams * per_gram)}\N{NO-BREAK SPACE}{unit}"
