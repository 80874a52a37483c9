"""What graphs hold for training: losses, and the steps of optimizers."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.table import Array, operator

_TRAINING = "ai.onnx.preview.training"


@operator("NegativeLogLikelihoodLoss")
def _likelihood(
    x: Array,
    labels: Array,
    weights: Array = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> Array:
    counted = jnp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = jnp.where(counted, labels, 0)
    shares = jnp.where(counted, 1.0 if weights is None else widened(jnp.take(weights, labels)), 0)
    losses = jnp.where(counted, -jnp.take_along_axis(widened(x), labels[:, None], 1)[:, 0] * shares, 0)
    if reduction != "none":
        losses = losses.sum() / (shares.sum() if reduction == "mean" else 1)
    return losses.astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
@forwards(_likelihood)
def _cross_entropy(x: Array, labels: Array, weights: Array = None, **options: Any) -> tuple[Array, Array]:
    logs = jax.nn.log_softmax(widened(x), 1)
    return _likelihood(logs, labels, weights, **options).astype(x.dtype), logs.astype(x.dtype)


def _stepped(
    step: Callable[..., tuple[Array, ...]], kinds: int, tensors: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Inputs and outputs list all the weights first, then all of the next kind, and so on."""
    count, rest = divmod(len(tensors), kinds)
    if rest:
        raise ValueError(f"it needs {kinds} tensors for each weight")
    results = [[y.astype(tensors[i].dtype) for y in step(*tensors[i::count])] for i in range(count)]
    return tuple(y for kind in zip(*results, strict=True) for y in kind)


@operator("Momentum", domain=_TRAINING)
def _momentum(
    rate: Array,
    turn: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Array, ...]:
    def step(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + jnp.where(turn > 0, beta, 1) * gradient
        return x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _stepped(step, 3, tensors)


@operator("Adagrad", domain=_TRAINING)
def _adagrad(
    rate: Array,
    turn: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    def step(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        squares += gradient**2
        return x - rate / (1 + turn * decay_factor) * gradient / (jnp.sqrt(squares) + epsilon), squares

    return _stepped(step, 3, tensors)


@operator("Adam", domain=_TRAINING)
def _adam(
    rate: Array,
    turn: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    rate *= jnp.where(turn > 0, jnp.sqrt(1 - beta**turn) / (1 - alpha ** jnp.maximum(turn, 1)), 1)

    def step(x: Array, gradient: Array, mean: Array, square: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        mean, square = alpha * mean + (1 - alpha) * gradient, beta * square + (1 - beta) * gradient**2
        return (1 - norm_coefficient_post) * (x - rate * mean / (jnp.sqrt(square) + epsilon)), mean, square

    return _stepped(step, 4, tensors)
