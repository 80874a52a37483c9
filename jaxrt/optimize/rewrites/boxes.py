"""Turns a scatter whose constant indices fill a box into one update of a slice.

PyTorch exports `cache[:, 2:5] = new` so, with an index for every element.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrt.graph import Operation, evaluate
from jaxrt.optimize.rewriter import Rewriter

_MOST_INDICES = 1 << 22


def update_boxes(editor: Rewriter) -> None:
    scatters = [op for op in editor.find("scatter") if _sets_rows(op) and editor.is_constant(op.inputs[1])]
    if not scatters:
        return
    history = editor.history([operation.inputs[1] for operation in scatters])
    with jax.core.eval_context():  # One program for all, since each operation alone would be compiled.
        found = jax.jit(lambda: evaluate(history, {}, {}, ())[1])()
    for operation, places in zip(scatters, found, strict=True):
        x, _, new = operation.inputs
        if box := _box(np.asarray(places), x.shape):
            editor.replace(operation.outputs, partial(_updated, *box), x, new)


def _sets_rows(scatter: Operation) -> bool:
    """Whether each index names a place along the first axes, and takes all that lies there."""
    (x, indices, new), numbers = scatter.inputs, scatter.params["dimension_numbers"]
    named = tuple(range(indices.shape[-1]))
    return (
        0 < indices.size <= _MOST_INDICES
        and numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == named
        and numbers.update_window_dims == tuple(range(indices.ndim - 1, new.ndim))
        and new.shape[indices.ndim - 1 :] == x.shape[len(named) :]
    )


def _box(places: np.ndarray, shape: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
    """The corner and the sizes of the box inside `shape` that `places` list in order."""
    places = places.reshape(-1, rank := places.shape[-1]).astype(np.int64)
    corner, sizes = places[0], places[-1] - places[0] + 1
    is_inside = (corner >= 0).all() and (sizes > 0).all() and (corner + sizes <= shape[:rank]).all()
    if not is_inside or sizes.prod() != len(places):
        return None
    if not np.array_equal(places - corner, np.indices(sizes).reshape(rank, -1).T):
        return None
    return corner.tolist() + [0] * (len(shape) - rank), [*sizes.tolist(), *shape[rank:]]


def _updated(corner: list[int], sizes: list[int], x: Any, new: Any) -> Any:
    return lax.dynamic_update_slice(x, new.reshape(sizes), corner, allow_negative_indices=False)
