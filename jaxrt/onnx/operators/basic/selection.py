"""Sorting, and the operators whose shapes depend on data. Those are NumPy's, and need known inputs."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.table import Array, Known, Number, operator
from jaxrt.onnx.values import axis_in


@operator("TopK")
def _top_k(
    x: Array, k: Number, *, axis: int = -1, largest: Literal[0, 1] = 1, sorted: Literal[0, 1] = 1
) -> tuple[Array, Array]:
    """The result is always sorted, and of equal values the first comes first."""

    def mirrored(x: Array) -> Array:
        return x if largest else -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x

    values, indices = lax.top_k(mirrored(jnp.moveaxis(x, axis := axis_in(axis, x.ndim), -1)), k)
    return jnp.moveaxis(mirrored(values), -1, axis), jnp.moveaxis(indices, -1, axis).astype(int)


@operator("NonZero")
def _nonzero(x: Known) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@operator("Compress")
def _compress(x: Array, condition: Known, *, axis: int | None = None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_in(axis, x.ndim))
    return jnp.take(x, np.flatnonzero(condition[: x.shape[axis]]), axis)


@operator("Unique")
def _unique(x: Known, *, axis: int | None = None, sorted: Literal[0, 1] = 1) -> tuple[Array, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_in(axis, x.ndim))
    _, first, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return np.take(x, first[order], axis), *(vector.astype(np.int64) for vector in places)
