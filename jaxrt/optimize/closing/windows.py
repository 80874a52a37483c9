"""Reads and writes parts of a large array where it lies: it is neither widened nor copied."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, Value, bind
from jaxrt.graph.axes import other_axes
from jaxrt.graph.kinds import ELEMENTWISE, SCATTERS, is_reshape
from jaxrt.kernels import moves
from jaxrt.optimize.machine.fusion import MOST_WIDENED
from jaxrt.optimize.machine.indexing import MOST_LOOKUPS, is_plain_scatter
from jaxrt.optimize.rewriter import Rewriter

LOOKUPS = ("gather", "dynamic_slice", "slice")
_MOST_REWRITTEN = 1 << 14
"""Bytes. State of up to this size shares a buffer, which a turn writes anew in any case."""
_COMBINERS: dict[str, Callable[..., Any]] = {
    k: getattr(jnp, name)
    for k, name in zip(SCATTERS[1:], ("add", "subtract", "multiply", "minimum", "maximum"), strict=True)
}


def look_up_first(editor: Rewriter) -> None:
    """Moves a lookup before the work on each element of its table, such as a cast or a scale."""
    for lookup in editor.find(*LOOKUPS):
        table, *indices = lookup.inputs
        if table.size > max(MOST_WIDENED, 2 * lookup.outputs[0].size) and _maker(editor, table):
            sources = _sources(editor, table)
            editor.replace(
                lookup.outputs, partial(_from_sources, editor, lookup, sources), *sources, *indices
            )


def _maker(editor: Rewriter, x: Value) -> Operation | None:
    maker = editor.producer(x, *ELEMENTWISE)
    is_table = editor.is_static(x) or editor.producer(x, "convert_element_type")
    return maker if is_table and x.size > MOST_WIDENED else None


def _sources(editor: Rewriter, table: Value) -> list[Value]:
    values, seen = [table], {table}
    for x in values:
        if maker := _maker(editor, x):
            values += (y for y in dict.fromkeys(maker.inputs) if y not in seen)
            seen.update(maker.inputs)
    return [x for x in values if not _maker(editor, x)]


def _from_sources(editor: Rewriter, lookup: Operation, sources: Sequence[Value], *arrays: Any) -> list[Any]:
    given, indices, table = dict(zip(sources, arrays, strict=False)), arrays[len(sources) :], lookup.inputs[0]

    @cache
    def part(x: Value) -> Any:
        if maker := _maker(editor, x):
            return bind(maker, *map(part, maker.inputs))[0]
        return bind(lookup, jnp.broadcast_to(given[x], table.shape), *indices)[0] if x.ndim else given[x]

    return [part(table)]


def native_windows(editor: Rewriter) -> None:
    """The machine would copy a whole array to update it, and widen a narrow one to read from it."""
    for operation in editor.find(*LOOKUPS, "dynamic_update_slice", *SCATTERS):
        is_taken = _is_read if operation.kind in LOOKUPS else is_written
        if is_taken(editor, operation):
            editor.replace(operation.outputs, partial(_RULES[operation.kind], operation), *operation.inputs)


def _is_read(editor: Rewriter, lookup: Operation) -> bool:
    whole, (part,) = lookup.inputs[0], lookup.outputs
    # The machine reads a view in place, and the kernel would need all of it made first.
    if editor.producer(editor.before(whole, is_reshape), "broadcast_in_dim", "transpose", "iota"):
        return False
    if lookup.kind == "gather" and lookup.inputs[1].size > MOST_LOOKUPS:
        return whole.ndim > 0
    is_narrow = whole.dtype.itemsize < 4 and whole.size > MOST_WIDENED and part.size < whole.size
    return is_narrow and set(lookup.params.get("strides") or ()) <= {1}


def is_written(editor: Rewriter, update: Operation) -> bool:
    """Whether an update or a scatter is done in place."""
    if update.inputs[0].nbytes <= _MOST_REWRITTEN:
        return False
    if update.kind == "dynamic_update_slice":
        return True
    is_once = update.params["unique_indices"] and update.params["mode"] != lax.GatherScatterMode.CLIP
    return is_plain_scatter(update) and (
        update.kind == "scatter" or is_once or update.inputs[1].shape[0] == 1
    )


def _moving(whole: Any, sizes: Sequence[int], starts: Sequence[Any]) -> tuple[Any, list[int]]:
    """One row of starts, for the axes along which a window can move."""
    axes = [axis for axis, size in enumerate(sizes) if size != whole.shape[axis]] or [0]
    row = [jnp.reshape(jnp.int32(starts[axis]), (1, 1)) for axis in axes]
    return jnp.concatenate(row, 1), axes


def _slice(operation: Operation, whole: Any, *starts: Any) -> list[Any]:
    sizes = operation.outputs[0].shape
    place = _moving(whole, sizes, starts or operation.params["start_indices"])
    return [moves.take(whole, *place, sizes).reshape(sizes)]


def _gather(operation: Operation, whole: Any, indices: Any) -> list[Any]:
    (out,), (offsets, _, axes, *_) = operation.outputs, operation.params["dimension_numbers"]
    starts = indices.reshape(math.prod(indices.shape[:-1]), len(axes))
    order = (*other_axes(out, offsets), *offsets)
    taken = moves.take(whole, starts, axes, operation.params["slice_sizes"])
    return [taken.reshape([out.shape[axis] for axis in order]).transpose(np.argsort(order))]


def _update(operation: Operation, whole: Any, part: Any, *starts: Any) -> list[Any]:
    return [moves.put(whole, *_moving(whole, part.shape, starts), part.reshape(1, *part.shape), clamp=True)]


def _scatter(operation: Operation, whole: Any, starts: Any, parts: Any) -> list[Any]:
    axes = operation.params["dimension_numbers"].scatter_dims_to_operand_dims
    if combine := _COMBINERS.get(operation.kind):
        parts = combine(moves.take(whole, starts, axes, parts.shape[1:]), parts)
    return [
        moves.put(whole, starts, axes, parts, clamp=operation.params["mode"] == lax.GatherScatterMode.CLIP)
    ]


_RULES: dict[str, Callable[..., list[Any]]] = {
    "slice": _slice,
    "dynamic_slice": _slice,
    "gather": _gather,
    "dynamic_update_slice": _update,
    **dict.fromkeys(SCATTERS, _scatter),
}
