"""Operators along a dimension, and matrix products."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from lowtide_core.learning.backends.torch.graph.builder import Value
from lowtide_core.learning.backends.torch.graph.lowering.base import Call, Lowering
from lowtide_core.learning.graph.operators.base import FLOATS

Dims: TypeAlias = int | Sequence[int] | None


def _dims(x: Value, dim: Dims) -> Iterable[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.rank)


def _widened(call: Call, x: Value) -> Value:
    return call.cast(x) if call.dtype in FLOATS else x.to("int64")


def _total(name: str, call: Call, x: Value, dim: Dims = None, *_: object, **__: object) -> Value:
    return _widened(call, x).reduce(name, _dims(x, dim))


def _extreme(name: str, call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return x.reduce(name, _dims(x, dim))


def _mean(call: Call, x: Value, dim: Dims = None, *_: object, **__: object) -> Value:
    total = _total("sum", call, x, dim)
    return total / (x.type.size // total.type.size)


def _var_mean(
    call: Call, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    mean = _mean(call, x, dim)
    freedom = x.type.size // mean.type.size - (1 if correction is None else correction)
    return _total("sum", call, (x - mean) * (x - mean), dim) / max(0, freedom), mean


def _along(name: str, x: Value, dim: int) -> Value:
    x = x.reshape(x.shape or (1,))
    return x.apply(name, dim=dim % x.rank)


def _position(name: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = x.to("uint8") if x.dtype == "bool" else x
    return _along(name, x.reshape([-1]), 0) if dim is None else _along(name, x, dim)


def _with_position(name: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> object:
    extreme = _extreme(f"a{name}", call, x, dim)
    return extreme if dim is None else (extreme, _position(f"arg{name}", call, x, dim))


def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Value, Value]:
    keys = x.to("uint8") if x.dtype == "bool" else x
    if descending:
        keys = keys.apply("neg" if x.dtype in FLOATS else "bitwise_not")
    order = _along("argsort", keys, dim)
    return x.apply("gather", order, dim=dim % x.rank), order


def _topk(call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return [each.slice(dim % x.rank, 0, k) for each in _sort(call, x, dim, largest)]


def _kthvalue(call: Call, x: Value, k: int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [each.slice(dim % x.rank, k - 1, k) for each in _sort(call, x, dim)]


def _median(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> object:
    """The lower of two middle values, as in torch."""
    if dim is None:
        return _kthvalue(call, x.reshape([-1]), (x.type.size + 1) // 2)[0]
    return _kthvalue(call, x, (x.shape[dim] + 1) // 2, dim)


def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = a.apply("mm", b) * alpha
    return product + bias * beta if beta else product


LOWERINGS: dict[str, Lowering] = {
    **{name: functools.partial(_total, name) for name in ("sum", "prod")},
    **{name: functools.partial(_extreme, name) for name in ("amax", "amin")},
    **{name: functools.partial(_position, name) for name in ("argmax", "argmin")},
    **{name: functools.partial(_with_position, name) for name in ("max", "min")},
    "any": lambda call, x, *rest, **named: _extreme("amax", call, x.to("bool"), *rest, **named),
    "mean": _mean,
    "var_mean": _var_mean,
    "var": lambda *given, **named: _var_mean(*given, **named)[0],
    "cumsum": lambda call, x, dim, **_: _along("cumsum", _widened(call, x), dim),
    "cumprod": lambda call, x, dim, **_: _along("cumprod", _widened(call, x), dim),
    "_softmax": lambda call, x, dim, _: _along("_softmax", x, dim),
    "_log_softmax": lambda call, x, dim, _: _along("_log_softmax", x, dim),
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": _median,
    "mm": lambda call, a, b: a.apply("mm", b),
    "bmm": lambda call, a, b: a.apply("bmm", b),
    "addmm": _addmm,
}
