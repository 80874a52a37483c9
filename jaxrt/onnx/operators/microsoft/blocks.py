"""Weights of a few bits each, with a scale for each block."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.packed import unpacked
from jaxrt.onnx.operators.layers.quantized import dequantize
from jaxrt.onnx.operators.layers.recurrent import linear
from jaxrt.onnx.operators.microsoft.fused import DOMAIN
from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import axis_in


@operator("MatMulNBits", domain=DOMAIN)
def _product(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array = None,
    owners: Array = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """`accuracy_level` is the least that `x` may be rounded to, and it is not rounded at all."""
    count = -(-K // block_size)
    if zeros is None:
        zeros = jnp.full((N, count), 2 ** (bits - 1), np.uint8)
    zeros = unpacked(zeros.reshape(N, -1), bits)[:, :count] if zeros.dtype == np.uint8 else zeros
    codes, scales, zeros = (
        unpacked(codes.reshape(N, -1), bits),
        scales.reshape(N, count),
        zeros.reshape(N, count),
    )
    if owners is None:
        w = (widened(codes).reshape(N, count, block_size) - widened(zeros)[..., None]) * widened(scales)[
            ..., None
        ]
    else:
        w = (widened(codes[:, :K]) - widened(zeros)[:, owners[:K]]) * widened(scales)[:, owners[:K]]
    return linear(widened(x), w.reshape(N, -1)[:, :K], bias).astype(x.dtype)


@operator("GatherBlockQuantized", domain=DOMAIN)
def _gather(
    codes: Array,
    indices: Array,
    scales: Array,
    zeros: Array = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """The rows are taken first, unless the blocks lie across them."""
    rows, blocks = axis_in(gather_axis, codes.ndim), axis_in(quantize_axis, codes.ndim)

    def taken(x: Array) -> Array:
        return None if x is None else jnp.take(x, indices, rows, fill_value=0)

    def decoded(codes: Array, scales: Array, zeros: Array, axis: int) -> Array:
        if codes.dtype == np.uint8:
            codes = unpacked(codes, bits)
            middle = jnp.full(scales.shape, 2 ** (bits - 1), np.uint8)
            zeros = middle if zeros is None else unpacked(zeros, bits)[..., : scales.shape[-1]]
        return dequantize(codes, scales, zeros, axis=axis, block_size=block_size or codes.shape[axis])

    if rows == blocks or scales.shape[rows] != codes.shape[rows]:
        return taken(decoded(codes, scales, zeros, blocks))
    return decoded(taken(codes), taken(scales), taken(zeros), blocks + (blocks > rows) * (indices.ndim - 1))
