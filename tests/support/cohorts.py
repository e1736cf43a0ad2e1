"""Compares a replay by cohort with one that simulates every agent."""

import math
from collections import Counter

from lowtide.results import read

_ROUNDING = 1e-12  # a cohort's row is a product, where the others' total is a sum


def differences(by_cohort, by_agent):
    """What differs between the runs in these two folders, down to each device's rows in each round."""
    ours, theirs = _outcome(by_cohort), _outcome(by_agent)
    return [
        (key, ours.get(key), theirs.get(key))
        for key in ours.keys() | theirs.keys()
        if not _same(ours.get(key), theirs.get(key))
    ]


def _same(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=_ROUNDING)
    return ours == theirs


def _outcome(folder):
    result = read(folder)
    summary, amounts = result.summary, Counter()
    for row in result.ledger(by_device=True):
        for unit in ("grams", "joules", "bytes", "seconds"):
            amounts[row.round, row.device, row.activity, row.detail, row.boundary, unit] += getattr(row, unit) or 0
    exact = ("status", "ended", "model_sha256", "bytes", "selections", "flagged_rounds", "embodied_grams", "spread")
    outcome = {key: getattr(summary, key) for key in (*exact, "training_saved")} | summary.grams | amounts
    outcome["wasted"] = summary.wasted.grams
    if wall := summary.wall:
        outcome |= wall.joules_by_device | {"wall": wall.grams, "wall embodied": wall.embodied_grams}
    return outcome | {("round", each.round): each for each in result.rounds}
