"""ONNX Runtime's attentions, and its rotary positions."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.layers.attention import (
    band,
    capped,
    extended,
    hidden,
    join_heads,
    mixed,
    scores_of,
    split_heads,
)
from jaxrt.onnx.operators.layers.decoders import rotated, rows_at
from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.microsoft.fused import DOMAIN, plus
from jaxrt.onnx.table import Array, Setting, operator
from jaxrt.onnx.values import OperatorError, is_known


def _kept_keys(mask: Array, scores: Array) -> Array:
    """A mask is a flag for each key or pair, or each sequence's end, or all ends and then all starts."""
    batch, keys = scores.shape[0], jnp.arange(scores.shape[3]).reshape(1, 1, 1, -1)
    if mask.ndim in (2, 3):
        return jnp.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise OperatorError(
            f"a mask of shape {mask.shape} is not implemented. Export with a mask for each key."
        )
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    return (keys < ends) & (keys >= starts[0]) if starts else keys < ends


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    bias: Array,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Array:
    scores = scores_of(q, k, scale or None)
    padding = None if mask is None else jnp.where(_kept_keys(mask, scores), 0, np.float32(mask_filter_value))
    past = band(scores, k.shape[2] - q.shape[2], -1, 0 if unidirectional else -1)
    return join_heads(mixed(jax.nn.softmax(hidden(scores, bias, padding, past)), v)).astype(q.dtype)


@forwards(_attend)
def attend_to_self(
    projected: Array,
    mask: Array,
    past: Array,
    bias: Array,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    **options: Any,
) -> tuple[Array, ...]:
    """The output, and the keys stacked on the values if they have one size."""
    cuts = np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3
    q, k, v = (split_heads(part, num_heads) for part in jnp.split(projected, cuts, 2))
    k, v = (k, v) if past is None else (extended(past[0], k), extended(past[1], v))
    y = _attend(q, k, v, mask, bias, **options)
    return (y, jnp.stack([k, v])) if k.shape == v.shape else (y,)


@operator("Attention", domain=DOMAIN)
@forwards(attend_to_self)
def _projecting(
    x: Array,
    w: Array,
    b: Array = None,
    mask: Array = None,
    past: Array = None,
    bias: Array = None,
    **options: Any,
) -> tuple[Array, ...]:
    return attend_to_self(plus(x @ w, b), mask, past, bias, **options)


@operator("MultiHeadAttention", domain=DOMAIN)
@forwards(_attend)
def _multi_head(
    q: Array,
    k: Array = None,
    v: Array = None,
    b: Array = None,
    mask: Array = None,
    bias: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Array, ...]:
    if v is None:
        packed = jnp.unstack(q if k is None else k, axis=3)
        q, k, v = (jax.lax.collapse(x, 2) for x in (packed if k is None else (q, *packed)))
    biases = [None] * 3 if b is None else jnp.split(b, [q.shape[2], 2 * q.shape[2]])
    # Keys and values that come in heads are a cache, which has its biases.
    q, k, v = (
        x if x.ndim == 4 else split_heads(plus(x, own), num_heads)
        for x, own in zip((q, k, v), biases, strict=True)
    )
    if options.get("unidirectional") and k.shape[2] != q.shape[2]:
        raise OperatorError("a causal mask between sequences of two lengths is not implemented.")
    k, v = extended(past_k, k), extended(past_v, v)
    return _attend(q, k, v, mask, bias, **options), k, v


@operator("RotaryEmbedding", domain=DOMAIN)
def _rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    if scale != 1:
        raise OperatorError("a `scale` other than 1 is not implemented. Put it into the tables.")
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + jnp.arange(x.shape[-2])[None]
    cos, sin = (rows_at(table[:, : rotary_embedding_dim // 2 or None], positions) for table in (cos, sin))
    return rotated(x, cos, sin, interleaved, num_heads or x.shape[-1] // (2 * cos.shape[2]))


def _softmax(scores: Array, sinks: Array) -> Array:
    """A head's sink is one more score, whose key has no value."""
    if sinks is None:
        return jax.nn.softmax(scores)
    return jnp.exp(
        scores - jnp.logaddexp(jax.nn.logsumexp(scores, 3, keepdims=True), sinks.reshape(1, -1, 1, 1))
    )


def _written(cache: Array, new: Array, starts: Array, room: Any) -> Array:
    cache = jnp.pad(cache, [(0, 0), (0, 0), (0, room), (0, 0)])
    return jax.vmap(lambda old, part, start: jax.lax.dynamic_update_slice_in_dim(old, part, start, 1))(
        cache, new, starts
    )


@operator("GroupQueryAttention", domain=DOMAIN)
def _grouped(
    q: Array,
    k: Array,
    v: Array,
    past_k: Array,
    past_v: Array,
    lasts: Array,
    total: Setting,
    cos: Array = None,
    sin: Array = None,
    positions: Array = None,
    bias: Array = None,
    sinks: Array = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Array, ...]:
    """The cache grows to `total` frames if it is shorter, and is taken as a fixed buffer if that is data."""
    if k is None:
        q, k, v = jnp.split(
            split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1
        )
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    frames, lasts = q.shape[2], lasts.reshape(-1)
    is_whole = past_k is None or past_k.shape[2] == 0
    # A first prompt may be padded at its end, and then its last real frame is not the last given.
    start = 0 if is_whole else jnp.maximum(lasts + 1 - frames, 0)
    if do_rotary:
        places = jnp.reshape(start, (-1, 1)) + jnp.arange(frames)[None] if positions is None else positions
        q, k = (rotated(x, rows_at(cos, places), rows_at(sin, places), rotary_interleaved) for x in (q, k))
    if not is_whole:
        room = jax.core.max_dim(total.item() - past_k.shape[2], 0) if is_known(total) else 0
        k, v = _written(past_k, k, start, room), _written(past_v, v, start, room)
    scores = capped(scores_of(q, k, scale or None), softcap)
    near = band(scores, start, local_window_size - 1 if local_window_size > 0 else -1, 0)
    if sinks is None and smooth_softmax == 1:
        sinks = jnp.zeros(1, scores.dtype)
    y = mixed(_softmax(hidden(scores, bias, near), sinks if sinks is None else widened(sinks)), v)
    if not is_whole:  # A program cannot raise, so a sequence that has outgrown its buffer gives NaN.
        y = jnp.where(lasts.reshape(-1, 1, 1, 1) < k.shape[2], y, np.nan)
    return join_heads(y).astype(q.dtype), k, v
