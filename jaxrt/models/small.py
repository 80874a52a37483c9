"""Small models that need no download: for the demo, the shipped configs and first experiments."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrt.models.llama import Llama, LlamaConfig


class Classifier(nnx.Module):
    """Rows `[B, features]` to logits `[B, classes]`, through one hidden layer."""

    def __init__(
        self, features: int, classes: int, hidden: int = 64, dropout: float = 0.1, *, rngs: nnx.Rngs
    ) -> None:
        self.hidden = nnx.Linear(features, hidden, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(hidden, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


class Tracker(nnx.Module):
    """A recurrent cell that remembers every turn: one frame `[1, features]` to its state `[1, hidden]`."""

    def __init__(self, features: int = 4, hidden: int = 8, *, rngs: nnx.Rngs) -> None:
        self.read = nnx.Linear(features, hidden, rngs=rngs)
        self.recall = nnx.Linear(hidden, hidden, rngs=rngs)
        self.memory = nnx.Variable(jnp.zeros((1, hidden)))

    def __call__(self, x: jax.Array) -> jax.Array:
        self.memory[...] = jnp.tanh(self.read(x) + self.recall(self.memory[...]))
        return self.memory[...]


class Filter(nnx.Module):
    """Dilated convolutions over whole sequences `[B, T, features]`, which look one frame ahead."""

    def __init__(self, features: int = 4, depth: int = 3, *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            nnx.Conv(
                features, features, 3, padding="CAUSAL" if n else "SAME", kernel_dilation=2**n, rngs=rngs
            )
            for n in range(depth)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = x + jnp.tanh(layer(x))
        return x


def byte_model(width: int = 64, depth: int = 2, heads: int = 4, *, rngs: nnx.Rngs) -> Llama:
    """A causal language model over bytes: `[B, T]` to logits `[B, T, 256]`."""
    config = LlamaConfig(
        vocabulary=256,
        width=width,
        depth=depth,
        heads=heads,
        key_heads=heads,
        head_width=width // heads,
        mlp_width=3 * width,
    )
    return Llama(config, rngs=rngs)
