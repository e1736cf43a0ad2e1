from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lowtide_core import hub
from lowtide_core.accounting.cost import WorkSize
from lowtide_core.data.examples import Examples
from lowtide_core.errors import require
from lowtide_core.learning import ridge
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.split.cut import Cut
from lowtide_core.learning.tensors import ModelSpec, is_finite
from lowtide_core.learning.traced.requests import GraphRequest, ModelUse
from lowtide_core.learning.trainer.batching import Dimensions, batch_sizes
from lowtide_core.learning.trainer.network import Network
from lowtide_core.learning.workloads.interface import Context, Update
from lowtide_core.learning.workloads.supervised import Supervised
from lowtide_core.protocol.arrays import Tensors
from lowtide_core.runtime.policy import RunPolicy

_BATCH = 32  # in a forward pass
_SUMMED_ROWS = 32 * _BATCH  # at a time, since each addition to the Gram matrix passes over all of it
_MAX_FEATURES = 4096  # at which a device sends 34 MB, and holds ten times that


def head_size(spec: ModelSpec) -> tuple[int, int]:
    """The features and the outputs of the layer that is solved for."""
    outputs, features = next(tensor.shape for tensor in spec.parameters if len(tensor.shape) == 2)
    return features, outputs


@dataclass(frozen=True)
class FixedFeatures(Supervised):
    """Supervised learning under the algorithm closed-form. All but the last layer is frozen.

    A device changes nothing. It passes its examples forward once, and sends the sums for a ridge regression.
    """

    @classmethod
    def build(cls, config: TaskConfig, policy: RunPolicy) -> Self:
        built = super().build(replace(config, training=replace(config.training, batch_size=_BATCH)), policy)
        require(
            built.config.data.task != "tokens",
            "The algorithm closed-form predicts a class or numbers for each sample, and this data has a label for each "
            "token. Choose another algorithm or recipe.",
        )
        built._check_head()
        return built

    def why_no_losses(self, *, probes: bool) -> str:
        return 'under closed-form no device computes one. Choose "one-turn".'

    def blank_extras(self) -> Tensors:
        shapes = ridge.moment_shapes(*head_size(self.spec), classifies=self._classifies)
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def work_size(self, samples: int) -> WorkSize:
        size = super().work_size(samples).forward_only(samples)
        return replace(size, macs=self.spec.macs + ridge.moment_macs(*head_size(self.spec)))

    def train(self, model: Tensors, context: Context) -> Update:
        examples = self.examples(context)
        with self._network(model, context.round, context.device) as network, np.errstate(all="ignore"):
            means = ridge.moments(self._rows(network, examples, context), classifies=self._classifies)
        require(is_finite(means), "its features or targets are too large to sum, or not numbers; scale its data")
        return Update(model, len(examples), extras=means)

    def export(self, model: Tensors) -> Tensors:
        """A pretrained base goes in too, so that the file can start the fine-tuning of every layer."""
        from lowtide_core.learning.backends.torch.model import as_array

        if not hub.is_pretrained(self.config.model.name):
            return super().export(model)
        with self._loaded(model) as loaded:
            return {name: as_array(each.detach()).copy() for name, each in loaded.module.named_parameters()} | model

    def first_graph(self, cuts: Sequence[Cut]) -> GraphRequest:
        return GraphRequest("features", min(_BATCH, self.spec.samples or _BATCH))

    @property
    def _classifies(self) -> bool:
        return self.config.data.task != "regression"

    def _programs(self, dimensions: Dimensions, use: ModelUse, device_index: int) -> Iterator[GraphRequest]:
        samples = len(self.examples(self.context(0, device_index)))
        return (GraphRequest("features", size) for size in batch_sizes(samples, _BATCH))

    def _rows(
        self, network: Network, examples: Examples, context: Context
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        outputs = np.arange(head_size(self.spec)[1])
        for first in range(0, len(examples), _SUMMED_ROWS):
            some, features, labels = examples[first : first + _SUMMED_ROWS], [], []
            for start in range(0, len(some), _BATCH):
                batch = some[start : start + _BATCH].read()
                features.append(network.features(batch.inputs))
                labels.append(batch.labels[:, None] == outputs if self._classifies else batch.labels)
                context.report_progress()
            yield np.concatenate(features), np.concatenate(labels)

    def _check_head(self) -> None:
        import torch

        from lowtide_core.learning.backends.torch.head import NO_HEAD, capturing_features, head_of

        initial = self.initial(self.context())
        probe = {each.name: initial[each.name] - 100 for each in self.spec.parameters if len(each.shape) == 1}
        with self._loaded(initial | probe) as model, torch.no_grad():  # with that bias, a softmax or a ReLU shows
            head = head_of(model.module.eval())
            fed = model.feed.blank(2)
            for each in filter(torch.is_floating_point, fed.values() if isinstance(fed, dict) else [fed]):
                each.uniform_()  # on zeros, a connection that skips the head would not show
            with capturing_features(model.module) as captured:
                scores = model.scores(fed)
            require(len(captured) == 1 and captured[0].shape == (2, head.in_features), NO_HEAD)
            direct = torch.nn.functional.linear(captured[0].to(head.weight.dtype), head.weight, head.bias).flatten()
            require(scores.numel() == len(direct) and scores.flatten().double().allclose(direct.double()), NO_HEAD)
        require(self._classifies or head.out_features == self.spec.classes, NO_HEAD)
        require(
            head.in_features <= _MAX_FEATURES,
            f"The algorithm closed-form takes at most {_MAX_FEATURES} features, since a device sends half their "
            f"square, and the model's last layer has {head.in_features}. Lower model.args.features, or choose a "
            "narrower model.",
        )


WORKLOAD = FixedFeatures
