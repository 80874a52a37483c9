"""The BERT text encoder, which MiniLM shares."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrt.errors import InputError
from jaxrt.models.layers import (
    ACTIVATIONS,
    Linear,
    join_heads,
    layer_norm,
    look_up,
    positions,
    split_heads,
    traced_once,
)


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The sizes and options of a `Bert`."""

    vocabulary: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    context: int = 512
    """The rows of the position table, and so the longest sequence."""
    segments: int = 2
    epsilon: float = 1e-12
    activation: str = "gelu"


class Bert(nnx.Module):
    """An encoder with learned positions, and a layer norm after each branch."""

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.positions = nnx.Embed(config.context, config.width, rngs=rngs)
        self.segments = nnx.Embed(config.segments, config.width, rngs=rngs)
        self.norm = layer_norm(config.width, config.epsilon, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.depth)])

    def __call__(self, ids: jax.Array, mask: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """Token ids `[B, T]` to hidden states `[B, T, width]`.

        `mask [B, T]` is zero at padding. `segments [B, T]` has the token types, by default all 0.
        """
        if mask.shape != ids.shape:
            raise InputError(f"the mask has shape {mask.shape}, and must have that of the ids, {ids.shape}.")
        if segments is None:
            segments = jnp.zeros((1, 1), jnp.int32)
        x = look_up(self.embed, ids) + look_up(self.segments, segments)
        x = self.norm(x + positions(self.positions, ids.shape[1]))
        visible = (mask != 0)[:, None, None, :]
        for block in self.blocks:
            x = block(x, visible)
        return x


class Block(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.query = Linear(config.width, config.width, rngs=rngs)
        self.key = Linear(config.width, config.width, rngs=rngs)
        self.value = Linear(config.width, config.width, rngs=rngs)
        self.out = Linear(config.width, config.width, rngs=rngs)
        self.attention_norm = layer_norm(config.width, config.epsilon, rngs)
        self.up = Linear(config.width, config.mlp_width, rngs=rngs)
        self.down = Linear(config.mlp_width, config.width, rngs=rngs)
        self.mlp_norm = layer_norm(config.width, config.epsilon, rngs)

    @traced_once
    def __call__(self, x: jax.Array, visible: jax.Array) -> jax.Array:
        q, k, v = (split_heads(layer(x), self.config.heads) for layer in (self.query, self.key, self.value))
        x = self.attention_norm(x + self.out(join_heads(jax.nn.dot_product_attention(q, k, v, mask=visible))))
        x = self.mlp_norm(x + self.down(ACTIVATIONS[self.config.activation](self.up(x))))
        return x
