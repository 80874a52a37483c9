"""Small models that the runtime's tests share."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

XS = np.random.default_rng(0).standard_normal((6, 2, 3), dtype=np.float32)
LARGE = 8192
"""Enough float32 elements for a leaf to keep its own, donated buffer."""


class Memory(nnx.Module):
    """Has weights, a random stream, small state and large state."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.mix = nnx.Linear(3, 3, bias_init=nnx.initializers.normal(1), rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)
        self.last = nnx.Variable(jnp.zeros((2, 3)))
        self.log = nnx.Variable(jnp.zeros(LARGE))

    def __call__(self, x):
        self.last[...] = jnp.tanh(self.mix(self.drop(x)) + self.last[...])
        self.log[...] = jnp.roll(self.log[...], 1).at[0].set(self.last[0, 0])
        return self.last[...] + self.log[2]


def smooth(x):
    """A sequence model with history, look-ahead and a running sum."""
    padded = jnp.pad(x, ((0, 0), (2, 1), (0, 0)))
    return jnp.cumsum(jnp.tanh(padded[:, :-3] + 0.5 * padded[:, 3:] + 0.1), 1)


def attend(x):
    """A sequence model whose only state is a cache."""
    position = jnp.arange(x.shape[1])
    scores = jnp.where(position[:, None] >= position, x @ x.swapaxes(1, 2), -jnp.inf)
    return nnx.softmax(scores) @ jnp.sin(x)


def sequence(length, seed=0, batch=1):
    return np.random.default_rng(seed).standard_normal((batch, length, 3), dtype=np.float32)


def turns(call, xs=XS):
    return np.stack([np.asarray(call(x)) for x in xs])


def decode(x, memory):
    """`[B, T, 3]` attends to a memory `[B, S, 3]`, and keeps a running sum."""
    keys, values = jnp.tanh(memory * 0.7 + 0.1), jnp.sin(memory) + 1
    return jnp.cumsum(nnx.softmax(x @ keys.swapaxes(1, 2)) @ values, 1)
