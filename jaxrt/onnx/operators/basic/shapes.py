"""Operators that read a shape, or give the same numbers another."""

import math
from typing import Any, Literal

from jaxrt.onnx.table import Array, Ints, Raw, Shaped, operator
from jaxrt.onnx.values import axis_in, is_symbolic, same_size, sizes


@operator("Identity")
def _identity(x: Raw) -> Any:
    return x


@operator("Shape")
def _shape(x: Shaped, *, start: int = 0, end: int | None = None) -> Array:
    return sizes(x.shape[start:end])


@operator("Size")
def _size(x: Shaped) -> Array:
    return sizes([math.prod(x.shape)]).reshape(())


@operator("Reshape")
def _reshape(x: Array, shape: Ints, *, xp: Any, allowzero: Literal[0, 1] = 0) -> Array:
    shape = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    if any(not is_symbolic(size) and size < -1 for size in shape):
        raise ValueError(f"{shape} is no shape")
    return x.reshape(shape)


@operator("Flatten")
def _flatten(x: Array, *, xp: Any, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else axis_in(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Array, axes: Ints | None = None, *, xp: Any) -> Array:
    ones = axes or [axis for axis, size in enumerate(x.shape) if same_size(size, 1)]
    return xp.squeeze(x, tuple({axis_in(axis, x.ndim) for axis in ones}))


@operator("Unsqueeze")
def _unsqueeze(x: Array, axes: Ints, *, xp: Any) -> Array:
    return xp.expand_dims(x, tuple(axes))


@operator("Transpose")
def _transpose(x: Array, *, xp: Any, perm: tuple[int, ...] | None = None) -> Array:
    return xp.transpose(x, perm)


@operator("Concat")
def _concatenate(*parts: Array, xp: Any, axis: int) -> Array:
    # Exporters join an empty cache of any shape to its first entry.
    filled = [part for part in parts if 0 not in part.shape]
    return xp.concatenate(filled or parts, axis)
