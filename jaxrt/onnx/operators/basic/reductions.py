"""Reductions, and running ones."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.table import Array, Ints, Number, operator
from jaxrt.onnx.values import axis_in, is_symbolic

Flag = Literal[0, 1]


def _extreme(name: str, dtype: Any) -> Any:
    """What the maximum or the minimum of nothing is."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -math.inf if name == "max" else math.inf
    low, high = (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low if name == "max" else high


def _bound(name: str) -> Callable[..., Array]:
    def reduce(xp: Any, x: Array, **where: Any) -> Array:
        if is_symbolic(x):
            return np.frompyfunc(getattr(jax.core, f"{name}_dim"), 2, 1).reduce(x, **where)
        return getattr(xp, name)(x, **where, **({"initial": _extreme(name, x.dtype)} if 0 in x.shape else {}))

    return reduce


def _log_sum_exp(xp: Any, x: Array, **where: Any) -> Array:
    return jax.nn.logsumexp(_wide(x), **where) if 0 not in x.shape else xp.log(xp.sum(x, **where))


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceSum": lambda xp, x, **where: xp.sum(x, **where),
    "ReduceProd": lambda xp, x, **where: xp.prod(x, **where),
    "ReduceMean": lambda xp, x, **where: jnp.mean(x, **where) if xp is jnp or not x.size else x.mean(**where),
    "ReduceMax": _bound("max"),
    "ReduceMin": _bound("min"),
    "ReduceL1": lambda xp, x, **where: xp.sum(abs(x), **where),
    "ReduceL2": lambda xp, x, **where: xp.sqrt(xp.sum(xp.square(_wide(x)), **where)),
    "ReduceSumSquare": lambda xp, x, **where: xp.sum(xp.square(x), **where),
    "ReduceLogSum": lambda xp, x, **where: xp.log(xp.sum(_wide(x), **where)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        x: Array, axes: Ints | None = None, *, xp: Any, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Array:
        chosen = {axis_in(axis, x.ndim) for axis in axes or range(0 if noop_with_empty_axes else x.ndim)}
        result = function(xp, x, axis=tuple(sorted(chosen)), keepdims=bool(keepdims))
        return result if is_symbolic(x) else result.astype(x.dtype)

    return reduce


def _position(name: str) -> Callable[..., Array]:
    def find(x: Array, *, xp: Any, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Array:
        search = getattr(xp, name)
        if not select_last_index:
            return search(x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - search(xp.flip(x, axis), axis, keepdims=bool(keepdims))

    return find


def _running(function: Callable[..., Array], neutral: int) -> Callable[..., Array]:
    def accumulate(x: Array, axis: Number, *, exclusive: Flag = 0, reverse: Flag = 0) -> Array:
        axis = axis_in(axis, x.ndim)
        if exclusive and x.shape[axis] != 0:
            shift = (-1, 1, 0) if reverse else (1, -1, 0)
            x = lax.pad(
                x, np.array(neutral, x.dtype), [shift if a == axis else (0, 0, 0) for a in range(x.ndim)]
            )
        return function(x, axis, reverse=bool(reverse))

    return accumulate


for _name, _function in _REDUCTIONS.items():
    operator(_name)(_reduction(_function))
operator("ArgMax")(_position("argmax"))
operator("ArgMin")(_position("argmin"))
operator("CumSum")(_running(lax.cumsum, 0))
operator("CumProd")(_running(lax.cumprod, 1))


@operator("LogCumSumExp")
def _running_log_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return lax.cumlogsumexp(_wide(x), axis_in(axis, x.ndim)).astype(x.dtype)


def _wide(x: Array) -> Array:
    """Sums of 16-bit floats overflow long before their root or logarithm would."""
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x
