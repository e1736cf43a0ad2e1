"""A draw in which some devices are likelier than others."""

from collections.abc import Mapping

import numpy as np


def draw_weighted(rng: np.random.Generator, weights: Mapping[int, float], count: int) -> list[int]:
    """Up to `count` devices, without replacement. Those of weight 0 come last.

    Each device arrives after an exponential time at the rate of its weight (Efraimidis and Spirakis).
    """
    devices = list(weights)
    with np.errstate(divide="ignore", over="ignore"):
        arrivals = rng.exponential(size=len(devices)) / np.array([weights[device] for device in devices], float)
    return [devices[place] for place in np.argsort(arrivals, kind="stable")[:count]]
