"""Gathers and scatters.

An index out of range is an error if it is known, as it is in an eager call. A compiled program cannot raise:
as in JAX, it gathers NaN or the dtype's extreme there, and scatters nothing.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.table import Array, Either, operator
from jaxrt.onnx.values import as_array, axis_in, is_known, is_symbolic, is_traced

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@operator("Gather")
def _gather(x: Array, indices: Either, *, xp: Any, axis: int = 0) -> Array:
    size = x.shape[axis := axis_in(axis, x.ndim)]
    _check(indices, size)
    if xp is np and not is_symbolic(indices):
        return np.asarray(x[(slice(None),) * axis + (indices, ...)], x.dtype)
    x = as_array(x)
    if is_known(indices) and indices.size == 1:
        index = indices.item()
        picked = lax.index_in_dim(x, index + size if index < 0 else index, axis, keepdims=indices.ndim > 0)
        return picked.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return jnp.take(x, as_array(indices), axis)


@operator("GatherElements")
def _gather_elements(x: Array, indices: Either, *, axis: int = 0) -> Array:
    _check(indices, x.shape[axis := axis_in(axis, x.ndim)])
    used = [x.shape[other] if other == axis else size for other, size in enumerate(indices.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, used), as_array(indices), axis)


@operator("GatherND")
def _gather_nd(x: Array, indices: Either, *, batch_dims: int = 0) -> Array:
    def gather(x: Array, indices: Array) -> Array:
        return x.at[_coordinates(indices)].get(mode="fill")

    _check(indices, x.shape[batch_dims : batch_dims + indices.shape[-1]])
    for _ in range(batch_dims):
        gather = jax.vmap(gather)
    return gather(x, as_array(indices))


@operator("ScatterElements", "Scatter")
def _scatter_elements(
    x: Array, indices: Either, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    _check(indices, x.shape[axis := axis_in(axis, x.ndim)])
    places = [lax.broadcasted_iota(jnp.int32, indices.shape, other) for other in range(x.ndim)]
    places[axis] = as_array(indices)
    return _scattered(x, tuple(places), updates, reduction)


@operator("ScatterND")
def _scatter_nd(x: Array, indices: Either, updates: Array, *, reduction: Reduction = "none") -> Array:
    _check(indices, x.shape[: indices.shape[-1]])
    return _scattered(x, _coordinates(as_array(indices)), updates, reduction)


@operator("TensorScatter")
def _write_cache(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    if not (axis := axis_in(axis, cache.ndim)):
        raise ValueError("axis 0 is the batch")
    starts = jnp.zeros(cache.shape[0], int) if starts is None else starts
    places = starts[:, None] + jnp.arange(update.shape[axis])
    places = places % cache.shape[axis] if mode == "circular" else places
    _check(places, cache.shape[axis])
    return jax.vmap(lambda row, at, new: row.at[(slice(None),) * (axis - 1) + (at,)].set(new))(
        cache, places, update
    )


def _coordinates(indices: Array) -> tuple[Array, ...]:
    return tuple(indices[..., column] for column in range(indices.shape[-1]))


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    if reduction == "mean":
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        wide = jnp.promote_types(x.dtype, jnp.float32 if is_float else jnp.int32)
        sums = _scattered(x.astype(wide), places, updates.astype(wide), "add")
        counts = _scattered(jnp.ones_like(sums), places, jnp.ones_like(updates, wide), "add")
        return (sums / counts if is_float else sums // counts).astype(x.dtype)
    if x.dtype == bool and reduction != "none":
        reduction = "max" if reduction in ("add", "max") else "min"
    return getattr(x.at[places], _UPDATES[reduction])(updates, mode="drop")


def _check(indices: Any, sizes: Any | Sequence[Any]) -> None:
    """`sizes` is one size, or one for each column of the indices."""
    if is_traced(indices) or is_symbolic(indices) or any(map(is_symbolic, jax.tree.leaves(sizes))):
        return
    indices, limits = np.broadcast_arrays(np.asarray(indices), np.asarray(sizes, np.int64))
    if (outside := (indices < -limits) | (indices >= limits)).any():
        raise IndexError(f"the index {indices[outside][0]} is outside an axis of size {limits[outside][0]}")
