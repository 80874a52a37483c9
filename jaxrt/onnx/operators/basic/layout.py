"""Operators that cut, pad and rearrange, at places that do not depend on data."""

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from jaxrt.onnx.table import Array, Either, Ints, Setting, operator
from jaxrt.onnx.values import as_array, axis_in, check_size, is_known, is_symbolic

_ENDLESS = 2**31 - 2
"""Exporters write the largest int32 or int64 for an end that is open."""


@operator("Slice")
def _slice(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None, *, xp: Any
) -> Array:
    axes = [axis_in(axis, x.ndim) for axis in axes or range(len(starts))]
    if len(set(axes)) < len(axes) or 0 in (steps := steps or [1] * len(axes)):
        raise ValueError("an axis is named twice, or a step is 0")
    first, last, strides, flipped = [0] * x.ndim, list(x.shape), [1] * x.ndim, []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            start, end = _place(start, size, 0, size), _place(end, size, 0, size)
        else:
            start, end = (
                size - 1 - _place(start, size, 0, size - 1),
                size - 1 - _place(end, size, -1, size - 1),
            )
            flipped.append(axis)
        first[axis], last[axis], strides[axis] = start, max_dim(start, end), min_dim(abs(step), _ENDLESS)
    if xp is np and not any(map(is_symbolic, (*first, *last))):
        return np.flip(x, tuple(flipped))[tuple(map(slice, first, last, strides))]
    x = lax.rev(as_array(x), flipped) if flipped else as_array(x)
    return lax.slice(x, first, last, None if set(strides) <= {1} else strides)


def _place(index: Any, size: Any, least: Any, most: Any) -> Any:
    if not is_symbolic(index) and abs(index) >= _ENDLESS and (is_symbolic(size) or size < _ENDLESS):
        return most if index > 0 else min_dim(least, most)
    return min_dim(max_dim(index + size if index < 0 else index, least), most)


@operator("Split")
def _split(
    x: Array,
    split: Ints | None = None,
    *,
    xp: Any,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Array, ...]:
    size = x.shape[axis := axis_in(axis, x.ndim)]
    if not split:
        count = num_outputs or outputs
        if not num_outputs and not is_symbolic(size) and size % count:
            raise ValueError(f"{size} does not split into {count} equal parts")
        each = -(-size // count)
        split = [each] * (count - 1) + [size - each * (count - 1)]
    return tuple(pieces(x, split, axis))


def pieces(x: Array, lengths: list[Any], axis: int) -> list[Array]:
    if sum(lengths) != x.shape[axis] or any(not is_symbolic(length) and length < 0 for length in lengths):
        raise ValueError(f"parts of {lengths} do not make up {x.shape[axis]}")
    ends = list(itertools.accumulate(lengths, initial=0))
    if is_known(x):
        return np.split(x, ends[1:-1], axis)
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in itertools.pairwise(ends)]


@operator("Pad")
def _pad(
    x: Array,
    pads: Ints,
    value: Setting | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    axes = [axis_in(axis, x.ndim) for axis in axes or range(x.ndim)]
    sides: list[Any] = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        sides[axis] = before, after
    check_size([size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)], jnp)
    if all(pair == (0, 0) for pair in sides):
        return x
    if mode == "constant":
        fill = np.zeros((), x.dtype) if value is None or not value.size else value.reshape(())
        return lax.pad(x, as_array(fill).astype(x.dtype), [(low, high, 0) for low, high in sides])
    first = [max_dim(-before, 0) for before, _ in sides]
    last = [size + min_dim(after, 0) for size, (_, after) in zip(x.shape, sides, strict=True)]
    x = x if tuple(last) == x.shape and not any(first) else lax.slice(x, first, last)
    return jnp.pad(x, [(max_dim(before, 0), max_dim(after, 0)) for before, after in sides], mode)


@operator("CenterCropPad")
def _center(x: Array, shape: Ints, *, axes: tuple[int, ...] | None = None) -> Array:
    sides = [(0, 0, 0)] * x.ndim
    for axis, size in zip(axes or range(x.ndim), shape, strict=True):
        more = size - x.shape[axis_in(axis, x.ndim)]
        before = more // 2 if more >= 0 else -(-more // 2)
        sides[axis] = before, more - before, 0
    return lax.pad(x, np.zeros((), x.dtype), sides)


@operator("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height // blocksize, width // blocksize)


@operator("Trilu")
def _triangle(x: Array, k: Either | None = None, *, upper: Literal[0, 1] = 1) -> Array:
    if k is not None and is_known(k) and not is_symbolic(k):
        k = np.asarray(np.clip(k, -(2**30), 2**30))
    rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape[-2:], axis) for axis in (0, 1))
    rows = rows if k is None else rows + as_array(k).reshape(())
    return jnp.where(columns >= rows if upper else columns <= rows, x, np.zeros((), x.dtype))


@operator("ReverseSequence")
def _reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    def reversed_row(row: Array, length: Array) -> Array:
        steps = jnp.arange(row.shape[0])
        return row[jnp.where(steps < length, length - 1 - steps, steps)]

    if batch_axis == time_axis:
        raise ValueError("the batch and time are on one axis")
    return jax.vmap(reversed_row, (batch_axis, 0), batch_axis)(x, lengths)
