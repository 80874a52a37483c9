"""What language models have besides softmax attention: rotations, linear attention and experts."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.table import Array, operator


def rows_at(table: Array, indices: Array) -> Array:
    """An index outside the table gives NaN, so that it cannot pass for another."""
    return table.at[indices].get(mode="fill", wrap_negative_indices=False)


def rotated(x: Array, cos: Array, sin: Array, interleaved: int, heads: int = 0) -> Array:
    """Turns pairs of each head's first channels, in `[B, H, T, D]` or `[B, T, H * D]`, by `[B, T, pairs]`."""
    if x.ndim == 3 and (heads < 1 or x.shape[2] % heads):
        raise ValueError(f"{x.shape[2]} channels do not make {heads} equal heads")
    y = x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    cos, sin = (jnp.expand_dims(table, 1 if x.ndim == 4 else 2) for table in (cos, sin))
    turned, rest = y[..., : 2 * cos.shape[3]], y[..., 2 * cos.shape[3] :]
    a, b = (turned[..., 0:None:2], turned[..., 1:None:2]) if interleaved else jnp.split(turned, 2, 3)
    pair = [a * cos - b * sin, b * cos + a * sin]
    y = jnp.stack(pair, 4).reshape(turned.shape) if interleaved else jnp.concatenate(pair, 3)
    return (jnp.concatenate([y, rest], 3) if rest.shape[3] else y).reshape(x.shape)


@operator("RotaryEmbedding", since=23)
def _rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    pairs = (rotary_embedding_dim or x.shape[-1] // (max(num_heads, 1) if x.ndim == 3 else 1)) // 2
    if cos.shape[-1] != pairs:
        raise ValueError(f"it turns {pairs} pairs of channels, and its tables have {cos.shape[-1]}")
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    return rotated(x, cos, sin, interleaved, num_heads)


@operator("LinearAttention")
def _linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array = None,
    decay: Array = None,
    beta: Array = None,
    *,
    outputs: int,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Array, ...]:
    """A scan over the frames. `chunk_size` is only a hint, by the standard."""
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ValueError(f"its decay and beta are not those that the rule {update_rule!r} takes")
    heads, (batch, frames), depth = v_num_heads or kv_num_heads, q.shape[:2], q.shape[2] // q_num_heads

    def by_head(x: Array, count: int, least: int = 1) -> Array:
        """`[T, B, heads, channels]`, with its heads repeated up to `least`."""
        x = x.astype(np.float32).reshape(batch, frames, count, x.shape[2] // count).swapaxes(0, 1)
        return jnp.repeat(x, least // count, 2) if least > count else x

    def step(state: Array, row: Any) -> tuple[Array, Any]:
        q, k, v, decay, beta = row
        state = state if decay is None else state * decay[..., None]
        v = v if beta is None else beta * (v - jnp.einsum("bhkv,bhk->bhv", state, k))
        state += k[..., None] * v[:, :, None]
        y = jnp.einsum("bhgk,bhkv->bhgv", q.reshape(batch, heads, q.shape[1] // heads, depth), state)
        return state, (lax.collapse(y, 1), state if outputs > 2 else None)

    rows = (
        by_head(q, q_num_heads, heads) * (scale or depth**-0.5),
        by_head(k, kv_num_heads, heads),
        by_head(v, heads),
        None if decay is None else jnp.exp(by_head(decay, heads)),
        None if beta is None else by_head(beta, beta.shape[2]),
    )
    first = jnp.zeros((batch, heads, depth, v.shape[2] // heads), q.dtype) if past is None else past
    last, (ys, states) = lax.scan(step, first.astype(np.float32), rows)
    kept = [last] if states is None else [last, states.swapaxes(0, 1)]
    return ys.swapaxes(0, 1).astype(q.dtype), *(state.astype(first.dtype) for state in kept)


@operator("GroupedMatMul")
def _experts(x: Array, w: Array, chosen: Array, bias: Array = None, *, transB: int = 0) -> Array:
    """Few rows fetch their matrices. Many are multiplied by all, which takes less memory than a copy each."""
    x, w, dtype = widened(x), w.swapaxes(1, 2) if transB else w, x.dtype
    if isinstance(chosen.size, int) and chosen.size <= w.shape[0]:
        y = jnp.einsum("mk,mskn->msn", x, widened(rows_at(w, chosen)))
    else:
        y = jax.vmap(rows_at)(jnp.einsum("mk,gkn->mgn", x, widened(w)), chosen)
    return (y if bias is None else y + widened(rows_at(bias, chosen))).astype(dtype)
