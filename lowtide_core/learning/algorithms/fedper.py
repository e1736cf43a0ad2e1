from dataclasses import dataclass

from lowtide_core.errors import require
from lowtide_core.learning.algorithms.base import AlgorithmContext
from lowtide_core.learning.algorithms.fedavg import FedAvg
from lowtide_core.protocol.arrays import Tensors


@dataclass(frozen=True)
class FedPer(FedAvg):
    """FedPer (Arivazhagan et al., arXiv 1912.00818): the base layers are averaged, and each device keeps the last."""

    layers: int = 1  # the paper's K_P, counting layers that have trainable tensors

    def personal(self, model: Tensors, context: AlgorithmContext) -> list[str]:
        layers = list(dict.fromkeys(map(_layer_of, context.parameters)))
        require(
            0 < self.layers < len(layers),
            f"fedper would keep {self.layers} of the model's {len(layers)} layer(s) on the devices. It must keep at "
            "least one, and share at least one. Set algorithm.args.layers, or take a deeper model.",
        )
        return [name for name in model if _layer_of(name) in layers[-self.layers :]]


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


ALGORITHM = FedPer
