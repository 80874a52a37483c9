"""ONNX Runtime's operators on quantized tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.pooling import average_pool, global_average
from jaxrt.onnx.operators.layers.quantized import (
    coded,
    dequantize,
    of_columns,
    of_rows,
    quantize_to_range,
    spread,
    steps_of_product,
)
from jaxrt.onnx.operators.layers.recurrent import RecurrentLayer, Step, lstm_step, summed_biases
from jaxrt.onnx.operators.microsoft.attention import attend_to_self
from jaxrt.onnx.operators.microsoft.fused import DOMAIN, plus
from jaxrt.onnx.table import Array, Setting, operator


def _requantized(y: Array, scale: Array, zero: Array, like: Array) -> Array:
    return coded(y / scale.reshape(()), spread(zero, y, 0), like.dtype)


@operator("MatMulIntegerToFloat", domain=DOMAIN)
def _scaled_product(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array = None,
    b_zero: Array = None,
    bias: Array = None,
) -> Array:
    y = steps_of_product(a, b, a_zero, b_zero)
    return plus(y * (widened(of_rows(a_scale, y)) * widened(of_columns(b_scale, y))), bias).astype(
        a_scale.dtype
    )


@operator("DynamicQuantizeMatMul", domain=DOMAIN)
def _dynamic_product(x: Array, b: Array, b_scale: Array, b_zero: Array = None, bias: Array = None) -> Array:
    a, a_scale, a_zero = quantize_to_range(x)
    return _scaled_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QGemm", domain=DOMAIN)
def _gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array = None,
    c: Array = None,
    scale: Array = None,
    zero: Array = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = steps_of_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = plus(y, None if c is None else widened(c)) * (alpha * a_scale.reshape(()) * of_columns(b_scale, y))
    return y if scale is None else _requantized(y, scale, zero, a)


@operator("QAttention", domain=DOMAIN)
@forwards(attend_to_self)
def _attention(
    x: Array,
    w: Array,
    b: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array = None,
    x_zero: Array = None,
    w_zero: Array = None,
    past: Array = None,
    **options: Any,
) -> tuple[Array, ...]:
    return attend_to_self(
        _scaled_product(x, w, x_scale, w_scale, x_zero, w_zero, b), mask, past, None, **options
    )


@operator("DynamicQuantizeLSTM", domain=DOMAIN)
@forwards(RecurrentLayer)
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    lengths: Setting,
    h: Array,
    c: Array,
    peepholes: Array,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Array, ...]:
    layer = RecurrentLayer(**options)

    def cell(way: int) -> tuple[Array, Step]:
        feed = partial(_dynamic_product, b=r[way], b_scale=r_scale[way], b_zero=r_zero[way])
        products = _dynamic_product(x, w[way], w_scale[way], w_zero[way], summed_biases(b, way))
        return products, lstm_step(layer, way, feed, peepholes, input_forget)

    return layer.run(cell, x, r.mT, lengths, h, c)


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def run(
        a: Array,
        a_scale: Array,
        a_zero: Array,
        b: Array,
        b_scale: Array,
        b_zero: Array,
        scale: Array,
        zero: Array = None,
    ) -> Array:
        return _requantized(
            function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, a
        )

    return run


def _unary(function: Callable[..., Array]) -> Callable[..., Array]:
    @forwards(function)
    def run(
        x: Array, x_scale: Array, x_zero: Array, scale: Array, zero: Array = None, **options: Any
    ) -> Array:
        return _requantized(function(dequantize(x, x_scale, x_zero), **options), scale, zero, x)

    return run


def _any_layout(pool: Callable[..., Array]) -> Callable[..., Array]:
    @forwards(pool)
    def run(x: Array, *, channels_last: int = 0, **options: Any) -> Array:
        axis = -1 if channels_last else 1
        return jnp.moveaxis(pool(jnp.moveaxis(x, axis, 1), **options), 1, axis)

    return run


operator("QLinearAdd", domain=DOMAIN)(_binary(jnp.add))
operator("QLinearMul", domain=DOMAIN)(_binary(jnp.multiply))
operator("QLinearSigmoid", domain=DOMAIN)(_unary(lambda x: jax.nn.sigmoid(x)))
operator("QLinearLeakyRelu", domain=DOMAIN)(_unary(lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha)))
operator("QLinearAveragePool", domain=DOMAIN)(_unary(_any_layout(average_pool)))
operator("QLinearGlobalAveragePool", domain=DOMAIN)(_unary(_any_layout(global_average)))


@operator("QLinearConcat", domain=DOMAIN)
def _concatenate(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _requantized(jnp.concatenate(parts, axis), scale, zero, triples[0])


@operator("QLinearWhere", domain=DOMAIN)
def _where(
    which: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    return _binary(partial(jnp.where, which))(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
