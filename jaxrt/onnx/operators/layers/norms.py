"""Normalizations. Statistics are taken in at least 32 bits, and spelled as the optimizer knows them."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import TensorProto

from jaxrt.onnx.operators.layers.windows import along
from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import OperatorError, axis_in, jax_dtype


def widened(x: Array) -> Any:
    """`x` as floats of at least 32 bits."""
    return x if x.dtype == np.float64 else x.astype(jnp.float32)


def standardized(
    x: Array, axes: Sequence[int], epsilon: float, centred: bool = True
) -> tuple[Any, Any | None, Any]:
    """`x` at unit variance over `axes`, its mean, and the inverse of its deviation. All are widened."""
    x = widened(x)
    mean = x.mean(axes, keepdims=True) if centred else None
    rest = x if mean is None else x - mean
    inverse = lax.rsqrt(jnp.square(rest).mean(axes, keepdims=True) + epsilon)
    return rest * inverse, mean, inverse


def _trailing(x: Array, axis: int) -> range:
    return range(axis_in(axis, x.ndim), x.ndim)


def _stashed(x: Array, stash_type: int) -> Any:
    """More precision than is asked for does no harm, so only a wider type changes anything."""
    return x.astype(jax_dtype(stash_type)) if stash_type == TensorProto.DOUBLE else x


def affine(y: Array, scale: Array, bias: Array = None) -> Any:
    """Scales and shifts the last axes."""
    y = y.astype(scale.dtype) * lax.broadcast_to_rank(scale, y.ndim)
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def _per_channel(y: Array, scale: Array, bias: Array) -> Any:
    return y * along(scale, 1, y.ndim) + along(bias, 1, y.ndim)


@operator("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Any, ...]:
    y, *statistics = standardized(_stashed(x, stash_type), _trailing(x, axis), epsilon)
    return affine(y, scale, bias), *(jnp.asarray(s, jax_dtype(stash_type)) for s in statistics)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Any, Any]:
    """ONNX Runtime's older name for it has a second output, and lies in the standard's domain."""
    y, _, inverse = standardized(_stashed(x, stash_type), _trailing(x, axis), epsilon, centred=False)
    return affine(y, scale), inverse.astype(jax_dtype(stash_type))


@operator("InstanceNormalization")
def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Any:
    return _per_channel(standardized(x, range(2, x.ndim), epsilon)[0], scale, bias).astype(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} equal groups")
    width = x.shape[1] // num_groups
    groups = _stashed(x, stash_type).reshape(x.shape[0], num_groups, width, *x.shape[2:])
    if scale.size == num_groups:  # Before opset 21 there is one for each group.
        scale, bias = jnp.repeat(scale, width), jnp.repeat(bias, width)
    y = standardized(groups, range(2, groups.ndim), epsilon)[0]
    return _per_channel(y.reshape(x.shape), scale, bias).astype(x.dtype)


@operator("BatchNormalization", since=7)
def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Any, ...]:
    if outputs > 3:
        raise OperatorError(
            "the saved statistics of opsets before 14 are not implemented. Export for inference."
        )
    wide, running = widened(x), []
    mean, variance = lax.stop_gradient((mean, variance))  # They are measured, so fine-tuning leaves them.
    if training_mode or outputs > 1:
        axes = (0, *range(2, x.ndim)) if spatial else (0,)
        before, (mean, variance) = (mean, variance), (wide.mean(axes), wide.var(axes))
        pairs = zip(before, (mean, variance), strict=True)
        running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]

    def spread(vector: Array) -> Any:
        return along(widened(vector), min(1, x.ndim - 1), x.ndim) if spatial else widened(vector)[None]

    factor = widened(scale) * lax.rsqrt(widened(variance) + epsilon)
    return ((wide - spread(mean)) * spread(factor) + spread(bias)).astype(x.dtype), *running


@operator("LpNormalization")
def _lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    wide = widened(x)
    # Dividing by the largest first keeps the squares in range.
    largest = lax.stop_gradient(abs(wide).max(axis, keepdims=True, initial=0))
    wide = wide / jnp.where((largest > 0) & (largest < np.inf), largest, 1)
    total = (abs(wide) ** p).sum(axis, keepdims=True)
    return (wide / jnp.where(total == 0, 1, total) ** (1 / p)).astype(x.dtype)


@operator("LRN")
def _local_response(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    wide, rest = widened(x), x.ndim - 2
    padding = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * rest]
    sums = lax.reduce_window(wide * wide, 0.0, lax.add, (1, size, *[1] * rest), (1,) * x.ndim, padding)
    return (wide / (bias + alpha / size * sums) ** beta).astype(x.dtype)


@operator("MeanVarianceNormalization")
def _mean_variance(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    wide, over = widened(x), tuple(axes) or None
    y = (wide - wide.mean(over, keepdims=True)) / (wide.std(over, keepdims=True) + epsilon)
    return y.astype(x.dtype)
