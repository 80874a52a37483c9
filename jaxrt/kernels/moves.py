"""Kernels that move elements of any size, and never look at their values."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.kernels import loader

FAMILY = "moves"


def resize(x: Any, dtype: Any) -> jax.Array:
    """The bits of each element, cut or filled with zeros at the high end. A boolean is 0 or 1."""
    return _call("resize", x.shape, dtype, x)


def reinterpret(x: Any, shape: Sequence[int], dtype: Any) -> jax.Array:
    """The same bytes, as an array of another shape and dtype."""
    return _call("reinterpret", shape, dtype, x)


def take(whole: Any, starts: Any, axes: Sequence[int], sizes: Sequence[int]) -> jax.Array:
    """`[count, *sizes]`: the windows of `whole` at int32 `starts [count, len(axes)]`, which are clamped."""
    return _call("take", (len(starts), *sizes), whole.dtype, whole, starts, **_window(axes, sizes))


def put(whole: Any, starts: Any, axes: Sequence[int], parts: Any, *, clamp: bool) -> jax.Array:
    """The reverse of `take`, in place and in order. Without `clamp`, a window that sticks out is dropped."""
    window = _window(axes, parts.shape[1:])
    return _call("put", whole.shape, whole.dtype, whole, starts, parts, aliases={0: 0}, clamp=clamp, **window)


def _window(axes: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
    # An attribute cannot be empty.
    return {"axes": np.array([*axes, 0], np.int64), "sizes": np.array(sizes, np.int64)}


def _call(kernel: str, shape: Sequence[int], dtype: Any, *operands: Any, **options: Any) -> jax.Array:
    result: jax.Array = loader.call(FAMILY, kernel, jax.ShapeDtypeStruct(shape, dtype), *operands, **options)
    return result
