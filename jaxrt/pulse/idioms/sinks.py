"""Takes apart a softmax over the scores and a few more columns, which are then dropped: attention sinks.

Columns after the last key lie at the end of time, which a stream never reaches. Summed by themselves,
they need no place on that axis.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxrt.graph import Operation, Value, splice
from jaxrt.pulse.idioms.graphs import Rewrite

_IDLE = ("broadcast_in_dim", "stop_gradient")


def without_sinks(operation: Operation, producers: Mapping[Value, Operation]) -> Rewrite:
    """Rewrites the slice in `softmax(concatenate([scores, sinks], -1))[..., :keys]`."""
    (probabilities,), (result,) = operation.inputs, operation.outputs
    logits = _softmax_of(probabilities, producers)
    joined = producers.get(logits) if logits is not None else None
    if joined is None or joined.kind not in ("concatenate", "pad") or len(joined.inputs) != 2:
        return None
    scores, sinks = joined.inputs
    count = probabilities.shape[-1] - result.shape[-1]
    moved = joined.kind == "pad" and any(low or gap for low, _, gap in joined.params["padding_config"])
    cut = any(operation.params["start_indices"]) or set(operation.params["strides"] or [1]) != {1}
    if (
        moved
        or cut
        or not count
        or not result.shape == scores.shape == (*probabilities.shape[:-1], result.shape[-1])
    ):
        return None

    def softmax(x: Any, extra: Any) -> Any:
        extra = jnp.broadcast_to(extra, (*x.shape[:-1], count))
        top = jnp.maximum(x.max(-1, keepdims=True), extra.max(-1, keepdims=True))
        weights = jnp.exp(x - top)
        return weights / (weights.sum(-1, keepdims=True) + jnp.exp(extra - top).sum(-1, keepdims=True))

    return splice(softmax, scores, sinks, origin=operation.origin)


def _softmax_of(value: Value, producers: Mapping[Value, Operation]) -> Value | None:
    """The logits, if `value` is their softmax along the last axis."""

    def inputs(x: Value, kind: str) -> tuple[Value, ...]:
        producer = producers.get(x)
        return producer.inputs if producer is not None and producer.kind == kind else ()

    def is_total(x: Value, kind: str, of: Value) -> bool:
        """Whether `x` is a reduction of each row of `of`, with that axis kept."""
        if x.shape != (*of.shape[:-1], 1):
            return False
        while (producer := producers.get(x)) is not None:
            if producer.kind == kind:
                return producer.inputs == (of,) and tuple(producer.params["axes"]) == (of.ndim - 1,)
            from_lowest = (
                producer.kind == "max"
                and producer.inputs[0].ndim == 0
                and producer.inputs[0].constant == -jnp.inf
            )
            if not from_lowest and (producer.kind not in _IDLE or producer.inputs[0].size != x.size):
                break
            x = producer.inputs[-1]
        return False

    quotient = inputs(value, "div")
    if not quotient or not inputs(quotient[0], "exp") or not is_total(quotient[1], "reduce_sum", quotient[0]):
        return None
    (logits,) = inputs(quotient[0], "exp")
    while (difference := inputs(logits, "sub")) and is_total(difference[1], "reduce_max", difference[0]):
        logits = difference[0]
    return logits
