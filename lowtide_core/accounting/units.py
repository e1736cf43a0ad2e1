"""Conversions. Prefixes are decimal."""

JOULES_PER_KWH = 3.6e6
HOUR_S = 3600
DAY_S = 86_400


def joules_from_charge(mah: float, volts: float) -> float:
    return mah * volts * 3.6


def grams(joules: float, grams_per_kwh: float) -> float:
    return joules / JOULES_PER_KWH * grams_per_kwh
