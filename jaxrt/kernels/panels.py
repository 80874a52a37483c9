"""The layout in which the product kernel reads a matrix. csrc/product/panel.h describes it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 16
WIDTH = 32
"""The columns in a panel, on every instruction set."""


def packed_shape(depth: int, columns: int, dtype: Any) -> tuple[int, int, int, int]:
    """`[panels, depth / pair, WIDTH, pair]`, with room for padding."""
    pair = 2 if dtype == jnp.bfloat16 else 1
    return -(-columns // WIDTH), -(-depth // CHUNK) * CHUNK // pair, WIDTH, pair


def pack(matrix: jax.Array) -> jax.Array:
    """`[depth, columns]` in its `packed_shape`, padded with zeros."""
    depth, columns = matrix.shape
    panels, pairs, _, pair = packed_shape(depth, columns, matrix.dtype)

    def arrange(bits: jax.Array) -> jax.Array:
        padded = jnp.pad(bits, ((0, pairs * pair - depth), (0, panels * WIDTH - columns)))
        return padded.reshape(pairs, pair, panels, WIDTH).transpose(2, 0, 3, 1)

    return on_bits(arrange, matrix)


def unpack(packed: jax.Array, depth: int, columns: int) -> jax.Array:
    """The inverse of `pack`."""
    return on_bits(lambda x: x.transpose(1, 3, 0, 2).reshape(-1, len(x) * WIDTH)[:depth, :columns], packed)


def take_columns(packed: jax.Array, columns: jax.Array, depth: int) -> jax.Array:
    """`unpack(packed).T[columns]`, for columns that exist, without unpacking the rest."""
    panel, place = lax.div(columns, jnp.int32(WIDTH)), lax.rem(columns, jnp.int32(WIDTH))
    taken = packed.at[panel, :, place].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return taken.reshape(*columns.shape, -1)[..., :depth]


def on_bits(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`move(x)` on integers, which XLA moves as they are where it would widen 16-bit floats first."""
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(move(bits), x.dtype)
