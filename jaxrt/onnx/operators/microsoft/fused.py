"""Plain operators that ONNX Runtime's optimizer has joined."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.onnx.operators.layers.convolution import convolve
from jaxrt.onnx.operators.layers.decoders import rows_at
from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.operators.layers.norms import affine, group_norm, standardized
from jaxrt.onnx.operators.layers.recurrent import activation as named_activation
from jaxrt.onnx.table import Array, operator

DOMAIN = "com.microsoft"


def plus(x: Array, *others: Array) -> Array:
    """Adds those that are there."""
    return sum((lax.broadcast_to_rank(other, x.ndim) for other in others if other is not None), x)


@operator("Gelu", "BiasGelu", domain=DOMAIN)
def _gelu(x: Array, bias: Array = None) -> Array:
    return jax.nn.gelu(plus(x, bias), approximate=False)


@operator("FastGelu", domain=DOMAIN)
def _fast_gelu(x: Array, bias: Array = None) -> Array:
    return jax.nn.gelu(plus(x, bias), approximate=True)


@operator("QuickGelu", domain=DOMAIN)
def _quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x * jax.nn.sigmoid(x if alpha == 1 else alpha * x)


@operator("BiasSplitGelu", domain=DOMAIN)
def _gated_gelu(x: Array, bias: Array) -> Array:
    value, gate = jnp.split(plus(x, bias), 2, -1)
    return value * _gelu(gate)


@operator("BiasAdd", domain=DOMAIN)
def _bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return plus(x, bias, skip)


@operator("FusedMatMul", domain=DOMAIN)
def _product(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, batch: int, transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if batch else x
        return x.mT if transposed and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _activated(x: Array, name: str, *parameters: float | None) -> Array:
    if name == "Clip":
        return jnp.clip(x, *parameters)
    alphas, betas = (iter([p for p in parameters[i : i + 1] if p is not None]) for i in (0, 1))
    return named_activation(name, alphas, betas)(x) if name else x


@operator("FusedGemm", domain=DOMAIN)
def _gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = plus(
        _product(a, b, alpha=alpha, transA=transA, transB=transB), c if c is None or beta == 1 else beta * c
    )
    return _activated(y, activation, activation_alpha, activation_beta)


@operator("FusedConv", domain=DOMAIN)
@forwards(convolve)
def _convolution(
    x: Array,
    w: Array,
    bias: Array = None,
    skip: Array = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Array:
    return _activated(plus(convolve(x, w, bias, **options), skip), activation, *activation_params)


def _normed(total: Array, scale: Array, bias: Array, epsilon: float, centred: bool) -> tuple[Array, ...]:
    y, mean, inverse = standardized(total, [total.ndim - 1], epsilon, centred)
    return affine(y, scale, bias), jnp.zeros_like(inverse) if mean is None else mean, inverse, total


@operator("SkipLayerNormalization", domain=DOMAIN)
def _skip_norm(
    x: Array, skip: Array, gamma: Array, beta: Array = None, bias: Array = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    return _normed(plus(x, bias, skip), gamma, beta, epsilon, centred=True)


@operator("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def _skip_rms_norm(
    x: Array, skip: Array, gamma: Array, bias: Array = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    return _normed(plus(x, bias, skip), gamma, None, epsilon, centred=False)


@operator("EmbedLayerNormalization", domain=DOMAIN)
def _embed(
    ids: Array,
    segment_ids: Array,
    words: Array,
    positions: Array,
    segments: Array,
    gamma: Array,
    beta: Array,
    mask: Array = None,
    position_ids: Array = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Array, ...]:
    """`mask_index_type` only tells shape inference whether the second output is there."""
    places = jnp.arange(ids.shape[1])[None] if position_ids is None else position_ids
    kinds = None if segment_ids is None else rows_at(segments, segment_ids)
    total = plus(rows_at(words, ids), rows_at(positions, places), kinds)
    lengths = jnp.zeros(ids.shape[0], jnp.int32) if mask is None else (mask == 1).sum(1, dtype=jnp.int32)
    return _normed(total, gamma, beta, epsilon, centred=True)[0], lengths, total


@operator("GroupNorm", domain=DOMAIN)
def _group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    axis = -1 if channels_last else 1
    y = jnp.moveaxis(
        group_norm(jnp.moveaxis(x, axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon), 1, axis
    )
    return jax.nn.silu(y) if activation else y
