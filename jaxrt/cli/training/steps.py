"""Training and scoring, for any model that gives logits for integer labels."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx


def score(model: Any, x: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    """The mean cross-entropy, and the share of labels that the model gets right."""
    logits = model(x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}


def train_step(model: Any, optimizer: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    """Updates the model and the optimizer, and returns the loss before the update."""
    loss, gradients = nnx.value_and_grad(lambda model: score(model, x, labels)["loss"])(model)
    optimizer.update(model, gradients)
    return jnp.asarray(loss)
