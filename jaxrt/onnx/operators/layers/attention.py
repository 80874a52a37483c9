"""Softmax attention. It is spelled so that a stream can prove its band, and the native kernel can find it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import jax_dtype


def split_heads(x: Array, heads: int) -> Array:
    """`[B, T, H * D]` as `[B, H, T, D]`."""
    if heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{x.shape[2]} channels do not make {heads} equal heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def extended(past: Array, new: Array) -> Array:
    return new if past is None else jnp.concatenate([past, new], -2)


def _per_group(equation: str, many: Array, few: Array) -> Array:
    """A product in which each head of `few` serves a run of those of `many`, without being copied."""
    batch, heads, *rest = many.shape
    if heads == few.shape[1]:
        return jnp.einsum(equation.replace("g", ""), many, few)
    if heads % few.shape[1]:
        raise ValueError(f"{heads} heads of queries cannot share {few.shape[1]} of keys and values")
    y = jnp.einsum(equation, many.reshape(batch, few.shape[1], heads // few.shape[1], *rest), few)
    return y.reshape(batch, heads, *y.shape[3:])


def scores_of(q: Array, k: Array, scale: float | None) -> Array:
    """`[B, H, queries, keys]`, in at least 32 bits."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return _per_group("bhgqd,bhkd->bhgqk", widened(q), widened(k)) * scale


def mixed(weights: Array, v: Array) -> Array:
    return _per_group("bhgqk,bhkd->bhgqd", widened(weights), widened(v))


def capped(scores: Array, softcap: float) -> Array:
    return jnp.tanh(scores / softcap) * softcap if softcap > 0 else scores


def band(scores: Array, offset: Any, behind: int, ahead: int) -> Array:
    """Which keys lie near each query, the first of which is at `offset`. A negative reach has no bound.

    `offset` is a size, or an array with one for each sequence. The result is `None` if all keys do.
    """
    queries, keys = (jax.lax.broadcasted_iota(np.int32, (1, 1, *scores.shape[2:]), axis) for axis in (2, 3))
    queries += offset.reshape(-1, 1, 1, 1) if isinstance(offset, jax.Array) else offset
    sides = [keys >= queries - behind] if behind >= 0 else []
    sides += [keys <= queries + ahead] if ahead >= 0 else []
    return functools.reduce(jnp.logical_and, sides) if sides else None


def hidden(scores: Array, *masks: Array) -> Array:
    """Applies masks that are boolean, additive or `None`."""
    for mask in masks:
        if mask is not None:
            mask = jax.lax.broadcast_to_rank(mask, 4)
            scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + widened(mask)
    return scores


def _guarded(masks: Sequence[Array], near: Array) -> tuple[list[Array], Array]:
    """The rows in which no key is visible, and the masks without those, as they would make gradients NaN."""
    masks = [jax.lax.broadcast_to_rank(mask, 4) for mask in masks]
    shown = [mask if mask.dtype == bool else mask != -np.inf for mask in (*masks, near) if mask is not None]
    empty = ~functools.reduce(jnp.logical_and, shown).any(3, keepdims=True)
    return [mask | empty if mask.dtype == bool else jnp.where(empty, 0, mask) for mask in masks], empty


@operator("Attention", since=23)
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    filled: Array = None,
    *,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Array, ...]:
    if (past_k is None) != (past_v is None) or not (past_k is None or filled is None):
        raise ValueError("past keys and values go together, and not with `nonpad_kv_seqlen`")
    if is_flat := q.ndim == 3:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = extended(past_k, k), extended(past_v, v)
    raw, keys = scores_of(q, k, scale), k.shape[2]
    offset = 0 if past_k is None else past_k.shape[2]
    offset = offset if filled is None else filled - q.shape[2]
    near, masks = band(raw, offset, left_window_size, 0 if is_causal else right_window_size), []
    if mask is not None:
        rest = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        nothing = False if mask.dtype == bool else -np.inf
        masks.append(mask if mask.shape[-1] == keys else jnp.pad(mask, rest, constant_values=nothing))
    if filled is not None:
        masks.append(jnp.arange(keys).reshape(1, 1, 1, keys) < filled.reshape(-1, 1, 1, 1))
    # The band is kept apart, for a stream to prove, unless it can leave a row empty by itself.
    if near is not None and (filled is not None or (left_window_size >= 0 and keys != offset + q.shape[2])):
        near, masks = None, [*masks, near]
    scores = capped(raw, softcap)
    safe, empty = _guarded(masks, near) if masks else ([], None)
    precision = jnp.promote_types(scores.dtype, jax_dtype(softmax_precision))
    weights = jax.nn.softmax(hidden(scores, *safe, near).astype(precision))

    def finished(y: Array) -> Array:
        return (y if empty is None else jnp.where(empty, 0, y)).astype(q.dtype)

    y = finished(mixed(weights, v))
    stages = (raw, scores, hidden(scores, *masks, near), finished(weights)) if outputs > 3 else ()
    return join_heads(y) if is_flat else y, k, v, *(x.astype(q.dtype) for x in stages[qk_matmul_output_mode:])


@operator("FlexAttention", domain="ai.onnx.preview")
def _flexible(
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Callable[[Array], list[Array]] | None = None,
    scale: float | None = None,
    score_mod: Callable[[Array], list[Array]] | None = None,
    softmax_precision: int = 0,
) -> Array:
    scores = scores_of(q, k, scale)
    scores = scores.astype(jax_dtype(softmax_precision)) if softmax_precision else scores
    weights = jax.nn.softmax(score_mod(scores)[0] if score_mod else scores)
    return mixed(prob_mod(weights)[0] if prob_mod else weights, v).astype(q.dtype)
