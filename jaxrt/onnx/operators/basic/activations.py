"""Activations, spelled with `jax.nn` as a Flax model would."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrt.onnx.table import Array, Number, Raw, operator
from jaxrt.onnx.values import OperatorError, axis_in, known


def _plain(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)


operator("Relu")(_plain(jax.nn.relu))
operator("Sigmoid")(_plain(jax.nn.sigmoid))
operator("Softplus")(_plain(jax.nn.softplus))
operator("Softsign")(_plain(jax.nn.soft_sign))
operator("HardSwish")(_plain(jax.nn.hard_swish))
operator("Mish")(_plain(jax.nn.mish))


@operator("LeakyRelu")
def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jax.nn.leaky_relu(x, alpha)


@operator("PRelu")
def _parametric_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x >= 0, x, slope * x)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@operator("Elu")
def _elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@operator("Celu")
def _celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.celu(x, alpha)


@operator("Selu")
def _selu(x: Array, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@operator("HardSigmoid")
def _hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("Gelu")
def _gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return jax.nn.gelu(x, approximate == "tanh")


@operator("Swish")
def _swish(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.silu(x) if alpha == 1 else x * jax.nn.sigmoid(alpha * x)


@operator("Shrink")
def _shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("Dropout")
def _dropout(
    x: Array, ratio: Raw = 0.5, training_mode: Number = False, *, outputs: int, seed: int = 0
) -> tuple[Any, ...]:
    if training_mode and known(ratio) != 0:
        raise OperatorError("dropout in training mode is not implemented. Export the model for inference.")
    return (x,) if outputs == 1 else (x, jnp.ones(x.shape, bool))


def _hardmax(x: Array, axis: int) -> Array:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


def _along_an_axis(name: str, function: Callable[[Array, int], Array]) -> None:
    @operator(name, since=13)
    def along(x: Array, *, axis: int = -1) -> Array:
        return function(x, axis_in(axis, x.ndim)) if 0 not in x.shape else x

    @operator(name)
    def along_all_from(x: Array, *, axis: int = 1) -> Array:
        axis = axis_in(axis, x.ndim)
        return along(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


_along_an_axis("Softmax", jax.nn.softmax)
_along_an_axis("LogSoftmax", jax.nn.log_softmax)
_along_an_axis("Hardmax", _hardmax)
