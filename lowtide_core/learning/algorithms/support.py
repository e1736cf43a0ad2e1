"""An algorithm as the engine calls it: loaded by name, with its results checked."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lowtide_core.data.datasets import CUSTOM
from lowtide_core.errors import Refused, refusing_failure, require
from lowtide_core.learning import user_code
from lowtide_core.learning.algorithms import ALGORITHMS, AlgorithmSettings
from lowtide_core.learning.algorithms.base import Algorithm, AlgorithmContext, Train
from lowtide_core.learning.algorithms.fedavg import FedAvg
from lowtide_core.learning.tensors import ModelSpec, is_finite
from lowtide_core.learning.workloads.base import ResolvedWorkload
from lowtide_core.learning.workloads.interface import Context, Update
from lowtide_core.plugins import call_with
from lowtide_core.protocol.arrays import Tensors, pack_arrays
from lowtide_core.settings import parse_table

_MAX_HELD_BYTES = 512 << 20  # of a round's updates, for a user's algorithm
_load = functools.cache(ALGORITHMS.load)  # so that a file that is edited during a run has no effect


@dataclass(frozen=True)
class StoredUpdates(Sequence[Update]):
    """Updates that are read from the blob store whenever they are asked for, so that one is in memory at a time."""

    readers: Sequence[Callable[[], Update]]

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, index: Any) -> Any:
        return StoredUpdates(self.readers[index]) if isinstance(index, slice) else self.readers[index]()


@dataclass(frozen=True)
class ResolvedAlgorithm:
    """The run's algorithm, and what the coordinator found out about it. It is small and picklable, and travels."""

    settings: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    personal: tuple[str, ...] = ()
    acts_on_devices: bool = False  # whether it has a `local` or a `broadcast` of its own, or its workload extras
    extras_bytes: tuple[int, ...] = ()  # down and up, in a trial; empty unless it acts on devices
    summed: bool = False  # under secure aggregation

    @classmethod
    def build(
        cls, settings: AlgorithmSettings, workload: ResolvedWorkload, per_round: int, *, summed: bool = False
    ) -> Self:
        """On the coordinator. Raises Refused if it cannot work with this workload."""
        _load.cache_clear()
        built, context = cls(settings, summed=summed), workload.context()
        if settings == AlgorithmSettings():
            return built
        model = workload.initial(context)
        with built._calling("personal", context, workload.spec) as (algorithm, its_context):
            require(
                not summed or _is_sum_only(type(algorithm)),
                f"The algorithm {built.label} reads single updates, which privacy.secure_aggregation hides. "
                + (
                    "Choose fedavg."
                    if built.is_built_in
                    else "If their weighted mean will do, give its class `sum_only = True`."
                ),
            )
            algorithm.check(per_round)
            personal = set(algorithm.personal(dict(model), its_context))
        for name in sorted(personal - model.keys()):
            raise Refused(f"The algorithm keeps '{name}' on the devices, and the model has no such tensor.")
        require(len(personal) < len(model), "The algorithm keeps every tensor on the devices, so nothing is shared.")
        if algorithm.needs_steps and (reason := workload.why_no_steps()):
            raise Refused(f"The algorithm {built.label} works on the steps of SGD, but {reason}")
        user_code.refuse_misspelt_methods(kind := type(algorithm), Algorithm)
        acts = kind.local is not Algorithm.local or kind.broadcast is not Algorithm.broadcast
        acts |= bool(workload.blank_extras())
        built = replace(built, personal=tuple(name for name in model if name in personal), acts_on_devices=acts)
        return replace(built, extras_bytes=built._try_extras(built.shared(model), workload)) if acts else built

    @property
    def label(self) -> str:
        return self.settings.name if self.is_built_in else self.settings.name.replace("\\", "/").rpartition("/")[2]

    @property
    def needs_steps(self) -> bool:
        return bool(getattr(_load(self.settings.name), "needs_steps", False))

    @property
    def takes_the_mean(self) -> bool:
        """Whether it merges updates as FedAvg does."""
        return getattr(_load(self.settings.name), "aggregate", None) is FedAvg.aggregate

    @property
    def is_built_in(self) -> bool:
        return self.settings.name in ALGORITHMS.built_in()

    def for_devices(self) -> Self:
        """As it is sent to devices: with no name that could load code, and no more than they need."""
        if not self.acts_on_devices:
            return replace(self, settings=AlgorithmSettings())
        return self if self.is_built_in else replace(self, settings=replace(self.settings, name=CUSTOM))

    def with_local_file(self, own: str | None) -> Self:
        if self.is_built_in:
            return self
        require(own, "The run has an algorithm of its own. Start the agent with --algorithm FILE.py:NAME.")
        _load.cache_clear()
        opened = replace(self, settings=replace(self.settings, name=str(own)))
        opened._instance()
        return opened

    def shared(self, model: Tensors) -> Tensors:
        return {name: tensor for name, tensor in model.items() if name not in self.personal}

    def shared_spec(self, spec: ModelSpec) -> ModelSpec:
        if not self.personal:
            return spec
        parameters, buffers = (
            tuple(t for t in part if t.name not in self.personal) for part in (spec.parameters, spec.buffers)
        )
        return replace(spec, parameters=parameters, buffers=buffers)

    def broadcast(self, model: Tensors, context: Context, spec: ModelSpec) -> Tensors:
        with self._calling("broadcast", context, spec) as (algorithm, its_context):
            return user_code.as_tensors(
                algorithm.broadcast(self._writable(model), its_context), "The extras from broadcast"
            )

    def local(self, model: Tensors, extras: Tensors, train: Train, context: Context, spec: ModelSpec) -> Update:
        if not self.acts_on_devices:
            return train(model)

        def checked(start: Tensors) -> Update:
            update = train(user_code.as_model(start, model, "The model given to train"))
            steps = context.steps
            require(
                (steps.count or not algorithm.needs_steps) and (steps.corrected or not steps.correction),
                "The algorithm works on the steps of SGD, but the workload did not pass its gradients, under the names "
                "of the model's tensors, through context.step.",
            )
            return update

        with self._calling("local", context, spec) as (algorithm, its_context):
            update = user_code.as_update(
                algorithm.local(self._writable(model), self._writable(extras), checked, its_context), model, "local"
            )
        require(is_finite(update.tensors) and is_finite(update.extras), f"{self._what('local')} gave NaN or infinity.")
        return update

    def aggregate(self, model: Tensors, updates: Sequence[Update], context: Context, spec: ModelSpec) -> Tensors:
        with self._calling("aggregate", context, spec) as (algorithm, its_context):
            given = updates if self.is_built_in else _editable(updates, model)
            merged = algorithm.aggregate(self._writable(model), given, its_context)
        if self.settings == AlgorithmSettings():  # the mean has the right form already, and a copy could be large
            return merged
        merged = user_code.as_model(merged, model, "The model from aggregate")
        require(is_finite(merged), f"{self._what('aggregate')} gave NaN or infinity, from finite updates.")
        return merged

    def _writable(self, tensors: Tensors) -> Tensors:
        """Users' code may change its arguments in place."""
        return tensors if self.is_built_in else {name: tensor.copy() for name, tensor in tensors.items()}

    def _what(self, method: str) -> str:
        return f"The algorithm's {method}"

    def _instance(self) -> Algorithm:
        kind = _load(self.settings.name)
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise Refused(f"The algorithm {self.label} is not a subclass of lowtide.Algorithm.")
        if self.is_built_in and hasattr(kind, "__dataclass_fields__"):
            return parse_table(self.settings.args, kind, "algorithm.args: ")
        with refusing_failure(f"The algorithm {self.label} could not be made"):
            return call_with(kind, self.settings.args, "algorithm.args")

    @contextlib.contextmanager
    def _calling(self, method: str, context: Context, spec: ModelSpec) -> Iterator[tuple[Algorithm, AlgorithmContext]]:
        names = tuple(tensor.name for tensor in self.shared_spec(spec).parameters)
        where = context.seed, context.devices, context.round, context.device
        its_context = AlgorithmContext(
            *where, context.state, context.data, context.steps, parameters=names, summed=self.summed
        )
        if self.is_built_in:
            yield self._instance(), its_context
        else:
            with user_code.running(self._what(method), context):
                before = _attributes(algorithm := self._instance())
                yield algorithm, its_context
            for name, _ in sorted(_attributes(algorithm) - before):
                raise Refused(
                    f"{self._what(method)} changes self.{name}, which would not outlast the call. Keep it in "
                    "context.state, which survives a crash."
                )
        user_code.settle_state(context)

    def _try_extras(self, model: Tensors, workload: ResolvedWorkload) -> tuple[int, int]:
        """Their sizes in round 0, with a training that changes nothing. If `local` fails, it counts as a model."""
        on_device = workload.context(0, 0)

        def train(start: Tensors) -> Update:
            on_device.step(start, 1.0)
            return Update(start, 1, extras=workload.blank_extras())

        down = self.broadcast(model, workload.context(), workload.spec)
        try:
            up = self.local(model, down, train, on_device, workload.spec).extras
        except Refused as error:
            if not isinstance(error, user_code.UserCodeError):  # which may be due to the stand-in training
                raise
            up = model
        return len(pack_arrays(down)), len(pack_arrays(up))


def _is_sum_only(kind: type[Algorithm]) -> bool:
    """What a class has declared does not hold for a subclass's own `aggregate`."""
    nearest = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"sum_only", "aggregate"})
    return bool(nearest.get("sum_only"))


def _editable(updates: Sequence[Update], model: Tensors) -> Sequence[Update]:
    """Users' code may change updates, as by clipping. If they are too large to hold, any change raises an error."""
    if len(updates) * sum(tensor.nbytes for tensor in model.values()) <= _MAX_HELD_BYTES:
        return [copy.deepcopy(update) for update in updates]

    def read_only(index: int) -> Update:
        update = updates[index]
        for tensor in update.tensors.values():
            tensor.flags.writeable = False
        views: Any = [types.MappingProxyType(part) for part in (update.tensors, update.extras)]
        return replace(update, tensors=views[0], extras=views[1])

    return StoredUpdates([functools.partial(read_only, index) for index in range(len(updates))])


def _attributes(algorithm: Algorithm) -> set[tuple[str, str]]:
    return {(name, repr(value)) for name, value in vars(algorithm).items()}
