"""Operators that make a tensor of a shape that they are given."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.table import Array, Ints, Known, Number, Setting, Shaped, operator
from jaxrt.onnx.values import as_array, axis_in, check_size, dtype_of, is_symbolic


@operator("ConstantOfShape", grows=True)
def _constant_of_shape(shape: Ints, *, xp: Any, value: np.ndarray | None = None) -> Array:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    xp = _able(xp, shape)
    return xp.full(check_size(shape, xp), value if xp is np else as_array(value))


@operator("Expand", grows=True)
def _expand(x: Array, shape: Ints, *, xp: Any) -> Array:
    xp = _able(xp, shape)
    full = check_size(jnp.broadcast_shapes(x.shape, tuple(shape)), xp)
    return xp.broadcast_to(x if xp is np else as_array(x), full)


@operator("Tile", grows=True)
def _tile(x: Array, repeats: Ints, *, xp: Any) -> Array:
    xp = _able(xp, repeats)
    check_size([size * count for size, count in zip(x.shape, repeats, strict=True)], xp)
    if xp is np:
        return np.tile(x, repeats)
    x = as_array(x)
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1 and size == 1:
            x = jnp.broadcast_to(x, (*before, count, *after))
        elif count != 1:
            copies = jnp.broadcast_to(jnp.expand_dims(x, axis), (*before, count, size, *after))
            x = copies.reshape(*before, count * size, *after)
    return x


@operator("Range", grows=True)
def _range(start: Known, limit: Known, delta: Known, *, xp: Any, stash_type: Literal[1] = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    dtype = np.dtype(np.int64) if is_symbolic(start) else start.dtype
    is_whole = dtype.kind in "iu"
    count = jax.core.max_dim(-((first - last) // step) if is_whole else math.ceil((last - first) / step), 0)
    xp = _able(xp, [count, first, step])
    check_size([count], xp)
    wide = dtype if dtype.itemsize >= 4 or is_whole else np.dtype(np.float32)
    if xp is np:
        return (np.arange(count, dtype=wide) * wide.type(step) + wide.type(first)).astype(dtype)
    if is_whole and not any(map(is_symbolic, (count, first, step))) and count:
        as_array(np.array([first, first + (count - 1) * step], dtype))  # Refuses ends that would wrap.
    steps = jax.lax.iota(jax.dtypes.canonicalize_dtype(wide), count)
    steps = steps if step == 1 else steps * step
    return (steps if first == 0 else steps + first).astype(jax.dtypes.canonicalize_dtype(dtype))


@operator("EyeLike")
def _eye(x: Shaped, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return jnp.eye(
        rows, columns, k, jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype_of(dtype))
    )


@operator("OneHot")
def _one_hot(indices: Array, depth: Number, values: Setting, *, axis: int = -1) -> Array:
    depth = depth if is_symbolic(depth) else int(depth)
    check_size([*indices.shape, depth], jnp)
    indices, (off, on) = indices.astype(int), as_array(values)
    places = jnp.where(indices < 0, indices + depth, indices)
    return jnp.where(jax.nn.one_hot(places, depth, dtype=bool, axis=axis_in(axis, indices.ndim + 1)), on, off)


def _able(xp: Any, sizes: Sequence[Any]) -> Any:
    """NumPy has no arrays of symbolic size."""
    return jnp if any(map(is_symbolic, sizes)) else xp
