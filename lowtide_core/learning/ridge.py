"""Ridge regression from sums over examples, which add up however the examples are divided.

The sums travel as means, so that an update's weight, its number of examples, turns them back into sums.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide_core.protocol.arrays import Tensors

SQUARES = "squares"  # of the targets. Those of classes are 0 or 1, and so are their own squares
_PENALTIES = np.logspace(-6, 3, 73)  # that are tried, over the mean square of a feature. Rounding sets the least
_CAUTION = 1.1  # on the degrees of freedom. Without it, fewer examples than features could be fitted exactly
_SOLVING_MACS = 5  # for each cube of the number of features: a symmetric eigendecomposition, with its vectors


@dataclass(frozen=True)
class Solution:
    """The predictions are `features @ weight.T + bias`."""

    weight: NDArray[np.float64]
    bias: NDArray[np.float64]
    penalty: float  # on the squared weights, beside the mean squared error
    unexplained: float  # the share of the targets' variance that is expected to remain on new examples


def moment_shapes(features: int, outputs: int, *, classifies: bool = False) -> dict[str, tuple[int, ...]]:
    """Each is a tensor of its own, since a secure sum gives each tensor its own step."""
    of_features = {"features": (features,), "gram": (features * (features + 1) // 2,)}
    return (
        of_features
        | {"targets": (outputs,), "cross": (features, outputs)}
        | ({} if classifies else {SQUARES: (outputs,)})
    )


def moment_macs(features: int, outputs: int) -> int:
    """For each example. They are in double precision, and so count twice."""
    return 2 * sum(int(np.prod(shape)) for shape in moment_shapes(features, outputs).values())


def solving_macs(features: int, outputs: int) -> int:
    """In double precision too."""
    return 2 * features**2 * (_SOLVING_MACS * features + 2 * outputs)


def moments(batches: Iterable[tuple[NDArray[Any], NDArray[Any]]], *, classifies: bool = False) -> Tensors:
    """Of batches of features and targets. They are summed in double precision, and rounded once."""
    sums, count = Tensors(), 0
    for features, targets in batches:
        z, y = features.astype(np.float64), targets.astype(np.float64)
        parts = {"features": z.sum(0), "gram": z.T @ z, "targets": y.sum(0), "cross": z.T @ y}
        for name, part in (parts if classifies else parts | {SQUARES: np.square(y).sum(0)}).items():
            sums[name] = np.add(sums[name], part, out=part) if count else part
        count += len(z)
    sums["gram"] = sums["gram"][np.tri(len(sums["gram"]), dtype=bool)]
    return {name: (total / count).astype(np.float32) for name, total in sums.items()}


def solve(means: Tensors, count: float, penalty: float | None = None) -> Solution:
    """The bias is not penalised. The default penalty is that of generalised cross-validation (Golub et al., 1979)."""
    centre, target_centre = means["features"].astype(np.float64), means["targets"].astype(np.float64)
    gram = np.zeros((len(centre), len(centre)))
    gram[np.tri(len(centre), dtype=bool)] = means["gram"]
    values, vectors = np.linalg.eigh(gram - np.outer(centre, centre), "L")
    values = values.clip(0)[:, None]  # rounding can leave one just below 0
    cross = vectors.T @ (means["cross"] - np.outer(centre, target_centre))
    variance = max(float((means.get(SQUARES, target_centre) - target_centre**2).sum()), 1e-30)

    penalties = _PENALTIES * (gram.diagonal().mean() or 1.0) if penalty is None else np.array([penalty])
    explained = np.square(cross).sum(1) @ ((values + 2 * penalties) / (values + penalties) ** 2)
    freedom = 1 + _CAUTION * (values / (values + penalties)).sum(0)
    with np.errstate(divide="ignore"):
        errors = (variance - explained).clip(1e-7 * variance) / (1 - freedom / count).clip(0) ** 2
    best = len(errors) - 1 - int(errors[::-1].argmin())  # the largest, if none leaves any freedom
    weight = (vectors @ (cross / (values + penalties[best]))).T
    return Solution(weight, target_centre - weight @ centre, float(penalties[best]), min(1.0, errors[best] / variance))
