"""Poolings over windows and over whole images, and the inverse of max pooling."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.windows import Padding, PerAxis, Sliding, per_axis
from jaxrt.onnx.table import Array, Ints, operator
from jaxrt.onnx.values import OperatorError


def _window(
    x: Array, kernel: PerAxis, strides: PerAxis, dilations: PerAxis, pads: PerAxis, auto_pad: Padding
) -> Sliding:
    taps = per_axis("kernel_shape", kernel, x.ndim - 2, 1)
    return Sliding.of(taps, strides, dilations, pads).over(x.shape, auto_pad)


def _rounded_up(window: Sliding, ceil_mode: int, auto_pad: Padding) -> Sliding:
    """Pads for a last window that hangs over the end, unless it would start there.

    The amount does not depend on the input's size, so that it can be symbolic, or a stream's.
    """
    if not ceil_mode or auto_pad.startswith("SAME"):
        return window
    axes = zip(window.pads, window.strides, window.spans, strict=True)
    pads = tuple((low, max(high, min(high + stride, span) - 1)) for (low, high), stride, span in axes)
    return replace(window, pads=pads)


def _pool(x: Array, start: Any, combine: Any, window: Sliding) -> Any:
    return lax.reduce_window(
        x,
        start,
        combine,
        (1, 1, *window.kernel),
        (1, 1, *window.strides),
        ((0, 0), (0, 0), *window.pads),
        window_dilation=(1, 1, *window.dilations),
    )


def _sums(x: Array, window: Sliding) -> Any:
    return _pool(x, np.zeros((), x.dtype), lax.add, window)


def _lowest(dtype: Any) -> Any:
    return np.array(-np.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min, dtype)


@operator("MaxPool")
def _max_pool(
    x: Array,
    *,
    outputs: int,
    kernel_shape: PerAxis,
    auto_pad: Padding = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    storage_order: int = 0,
    strides: PerAxis = None,
) -> Any:
    window = _rounded_up(_window(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    y = _pool(x, _lowest(x.dtype), lax.max, window)
    return y if outputs == 1 else (y, _first_maxima(lax.stop_gradient(x), window, storage_order))


def _first_maxima(x: Array, window: Sliding, column_major: int) -> Any:
    """The flat index in `x` of each window's first maximum."""

    def better(a: Any, b: Array) -> Any:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return tuple(lax.select(wins, *pair) for pair in zip(a, b, strict=True))

    rows = stored = jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)
    if column_major:
        stored = rows.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    last = np.int32(np.iinfo(np.int32).max)
    return _pool((x, rows, stored), (_lowest(x.dtype), last, last), better, window)[2].astype(int)


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: PerAxis,
    auto_pad: Padding = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    stated = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded_up(stated, ceil_mode, auto_pad)
    sums = _sums(widened(x), window)
    counted = stated.pads if count_include_pad else ((0, 0),) * len(window.pads)
    if counted == window.pads:
        return (sums / math.prod(window.kernel)).astype(x.dtype)
    # Where `ceil_mode` reaches past the padding, the standard's reference counts that too. PyTorch, whose
    # models have this, does not, nor does ONNX Runtime. PyTorch has no dilations to settle those.
    if count_include_pad and max(window.dilations) > 1:
        raise OperatorError(
            "runtimes disagree on whether `count_include_pad` counts what `ceil_mode` adds to a dilated "
            "window. Put that in `pads` to count it, or set count_include_pad=0."
        )
    sizes = (size + sum(ends) for size, ends in zip(x.shape[2:], counted, strict=True))
    rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
    return (sums / _sums(jnp.ones((1, 1, *sizes), sums.dtype), replace(window, pads=rest))).astype(x.dtype)


@operator("LpPool")
def _lp_pool(
    x: Array,
    *,
    kernel_shape: PerAxis,
    auto_pad: Padding = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    p: int = 2,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    window = _rounded_up(_window(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    return (_sums(abs(widened(x)) ** p, window) ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average(x: Array) -> Any:
    return jnp.mean(x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def _global_max(x: Array) -> Any:
    return jnp.max(x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def _global_lp(x: Array, *, p: int = 2) -> Any:
    return (jnp.sum(abs(widened(x)) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)).astype(x.dtype)


@operator("MaxUnpool")
def _unpool(
    x: Array,
    indices: Array,
    shape: Ints | None = None,
    *,
    kernel_shape: PerAxis,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    window = _window(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    least = (*x.shape[:2], *((size - 1) * stride + taps - sum(ends) for size, stride, taps, ends in axes))
    sizes = shape or least
    return jnp.zeros(math.prod(sizes), x.dtype).at[indices.ravel()].set(x.ravel()).reshape(sizes)
