"""Quantization, and products of quantized tensors.

Those are taken in float32, which has fast kernels everywhere and holds their sums exactly up to 2²⁴.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.basic.casts import cast
from jaxrt.onnx.operators.layers.convolution import biased, convolve
from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.windows import along
from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import axis_in, is_symbolic, jax_dtype

_EXACT_TERMS = 256
"""So many products of two bytes, each less its zero point, add up to less than 2²⁴."""


def spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point for the tensor, for each index along `axis` or for each block, as fits `x`."""
    if parameter is None or parameter.size == 1:
        return None if parameter is None else parameter.reshape(())
    axis = axis_in(axis, x.ndim)
    if not block_size:
        if parameter.shape != (x.shape[axis],):
            raise ValueError(f"axis {axis} needs one scale and zero point, or {x.shape[axis]}")
        return along(parameter, axis, x.ndim)
    if parameter.ndim != x.ndim or parameter.shape[axis] != -(-x.shape[axis] // block_size):
        raise ValueError(f"each block of {block_size} along axis {axis} needs one scale and zero point")
    return jnp.repeat(parameter, block_size, axis)[(slice(None),) * axis + (slice(x.shape[axis]),)]


def centred(x: Array, zero: Array) -> Array:
    """Codes less their zero point, as floats."""
    return widened(x) if zero is None else widened(x) - widened(zero)


def coded(steps: Array, zero: Array, dtype: Any = np.uint8, saturate: int = 1) -> Array:
    """The nearest code to a number of steps from the zero point, whose type it has if there is one."""
    dtype = np.dtype(dtype if zero is None else zero.dtype)
    if not jnp.issubdtype(dtype, jnp.integer):
        return cast(steps if zero is None else widened(steps) + widened(zero), dtype, bool(saturate))
    codes, limits = jnp.rint(widened(steps)), jnp.iinfo(dtype)
    return (
        (codes if zero is None else codes + widened(zero))
        .clip(float(limits.min), float(limits.max))
        .astype(dtype)
    )


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = jax_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    if output_dtype and zero is not None and zero.dtype != dtype:
        raise ValueError(f"`output_dtype` is {dtype}, and the zero point is {zero.dtype}")
    is_usual = scale.dtype.itemsize > 1 and jnp.issubdtype(scale.dtype, jnp.floating)
    working = jax_dtype(precision) if precision else scale.dtype if is_usual else np.float32
    steps = x.astype(working) / spread(scale.astype(working), x, axis, block_size)
    return coded(steps, spread(zero, x, axis, block_size), dtype, saturate)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    y = centred(x, spread(zero, x, axis, block_size)) * spread(widened(scale), x, axis, block_size)
    return y.astype(jax_dtype(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_to_range(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero = coded(-low / scale, None)
    return coded(x / scale, zero), scale, zero


def of_rows(parameter: Array, a: Array) -> Array:
    """A scale or a zero point of a product's left side, which may have one for each row."""
    return spread(parameter, a, -2) if parameter is None or parameter.ndim < 2 else parameter


def of_columns(parameter: Array, b: Array) -> Array:
    return spread(parameter, b, -1) if parameter is None or parameter.ndim < 2 else parameter


def steps_of_product(a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
    """The product in floats, which is as close as they can be if it is scaled next."""
    return centred(a, of_rows(a_zero, a)) @ centred(b, of_columns(b_zero, b))


@operator("MatMulInteger")
def _integer_product(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    a, b = centred(a, of_rows(a_zero, a)), centred(b, of_columns(b_zero, b))
    if is_symbolic(a.shape[-1]):
        return a.astype(np.int32) @ b.astype(np.int32)
    cuts = list(range(_EXACT_TERMS, a.shape[-1], _EXACT_TERMS))
    pairs = zip(jnp.split(a, cuts, -1), jnp.split(b, cuts, max(b.ndim - 2, 0)), strict=True)
    first, *rest = ((left @ right).astype(np.int32) for left, right in pairs)
    return sum(rest, first)


@operator("ConvInteger")
@forwards(convolve)
def _integer_convolution(
    x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **options: Any
) -> Array:
    x, w = centred(x, spread(x_zero, x, 1)), centred(w, spread(w_zero, w, 0))
    width = _EXACT_TERMS // math.prod(w.shape[2:])
    if width < w.shape[1] and (not width or options.get("group", 1) > 1):
        return convolve(x.astype(np.int32), w.astype(np.int32), **options)
    cuts = list(range(width, w.shape[1], width))
    pairs = zip(jnp.split(x, cuts, 1), jnp.split(w, cuts, 1), strict=True)
    # An accelerator's convolution may transform its operands, and then is only nearly exact.
    first, *rest = (jnp.rint(convolve(*pair, **options)).astype(np.int32) for pair in pairs)
    return sum(rest, first)


@operator("QLinearMatMul")
def _quantized_product(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    y = steps_of_product(a, b, a_zero, b_zero)
    factor = widened(of_rows(a_scale, y)) * widened(of_columns(b_scale, y)) / widened(of_rows(scale, y))
    return coded(y * factor, of_rows(zero, y), a.dtype)


@operator("QLinearConv")
@forwards(convolve)
def _quantized_convolution(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array = None,
    **options: Any,
) -> Array:
    y = convolve(centred(x, spread(x_zero, x, 1)), centred(w, spread(w_zero, w, 0)), **options)
    factor = x_scale.reshape(()) * spread(w_scale, y, 1) / scale.reshape(())
    return coded(biased(y, None if bias is None else widened(bias)) * factor, spread(zero, y, 1), x.dtype)
