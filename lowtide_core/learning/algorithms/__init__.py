"""Federated algorithms, one a file. Each provides `ALGORITHM`, and uses only what a user's own file could."""

from dataclasses import dataclass, field

from lowtide_core.file_ref import CodeOrName
from lowtide_core.learning.algorithms.base import Algorithm
from lowtide_core.plugins import Registry
from lowtide_core.settings import Arguments

CLOSED_FORM = "closed-form"
ALGORITHMS: Registry[type[Algorithm]] = Registry("algorithm", __name__, "ALGORITHM", "lowtide.algorithms")


@dataclass(frozen=True)
class AlgorithmSettings:
    """The experiment's `[algorithm]` table."""

    name: CodeOrName = "fedavg"
    args: Arguments = field(default_factory=dict, hash=False)
