from lowtide_core.errors import require
from lowtide_core.learning.algorithms.base import AlgorithmContext
from lowtide_core.learning.algorithms.fedavg import FedAvg
from lowtide_core.protocol.arrays import Tensors


class FedBN(FedAvg):
    """FedBN (Li et al., arXiv 2102.07623): each device keeps its BatchNorm layers, statistics and weights alike."""

    def personal(self, model: Tensors, context: AlgorithmContext) -> list[str]:
        layers = {layer for layer, _, kind in (name.rpartition(".") for name in model) if kind == "running_mean"}
        require(layers, "fedbn keeps BatchNorm layers on the devices, and this model has none. Choose fedavg.")
        return [name for name in model if name.rpartition(".")[0] in layers]


ALGORITHM = FedBN
