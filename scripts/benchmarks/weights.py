"""Weights for the workloads that have no published ones."""

from typing import Any

import jax
import numpy as np
from flax import nnx


def layer_options(deviation: float) -> dict[str, Any]:
    """Arguments that fill NNX layers, biases too, from a fixed seed."""
    # NumPy draws the values: JAX would first compile a program for each shape, and start-up is measured.
    random = np.random.default_rng(0)

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.device_put(random.standard_normal(shape, dtype) * deviation)

    return {"kernel_init": draw, "bias_init": draw, "rngs": nnx.Rngs(0)}
