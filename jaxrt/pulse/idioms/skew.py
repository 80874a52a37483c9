"""Rewrites overlap-add by skewing, as `jax.scipy.signal.istft` does it, into a sum of shifted rows.

The trick pads each row, flattens, and cuts the rows one step shorter, which moves row `s` by `s` steps.
Flattening puts whole sequences end to end, which cannot stream, though the result can.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxrt.graph import Operation, Value, splice
from jaxrt.pulse.idioms.graphs import Rewrite


def unskewed(operation: Operation, producers: Mapping[Value, Operation]) -> Rewrite:
    """Rewrites the slice that ends the trick, on `[batch, rows, frames, step]`."""
    chain = [operation]
    for kind in ("reduce_sum", "reshape", "slice", "reshape", "pad"):
        producer = producers.get(chain[-1].inputs[0])
        if producer is None or producer.kind != kind or producer.params.get("dimensions") is not None:
            return None
        chain.append(producer)
    _, total, _, shorten, _, pad = chain
    x, fill = pad.inputs
    if x.ndim != 4 or fill.constant is None or fill.constant != 0 or tuple(total.params["axes"]) != (1,):
        return None
    batch, rows, frames, step = x.shape
    room = pad.outputs[0].shape[2]
    shapes = [
        (batch, (frames + rows - 1) * step),
        (batch, (room - 1) * step),
        (batch, rows, (room - 1) * step),
        (batch, rows * (room - 1) * step),
        (batch, rows * room * step),
        (batch, rows, room, step),
    ]
    crops = all(
        not any(o.params["start_indices"]) and set(o.params["strides"] or [1]) == {1}
        for o in (operation, shorten)
    )
    appends = not any(low or gap for low, _, gap in pad.params["padding_config"])
    if [o.outputs[0].shape for o in chain] != shapes or room < frames + rows or not (crops and appends):
        return None

    def overlap_add(y: Any) -> Any:
        moved = [jnp.pad(y[:, row], ((0, 0), (row, rows - 1 - row), (0, 0))) for row in range(rows)]
        return sum(moved[1:], moved[0]).reshape(batch, -1)

    return splice(overlap_add, x, origin=operation.origin)
