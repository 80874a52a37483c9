"""Rewrites a trace so that it has fewer kinds of operation, and the same ones at more lengths."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxrt.graph import Editor, Graph, Operation, Value
from jaxrt.graph.axes import changed
from jaxrt.graph.edit import expanded, leading_to
from jaxrt.pulse.idioms.associative import sequential_scans
from jaxrt.pulse.idioms.counters import by_frames
from jaxrt.pulse.idioms.sinks import without_sinks
from jaxrt.pulse.idioms.skew import unskewed


def normalize(graph: Graph, *, whole: bool = False) -> Graph:
    """The same function, without the operations that no output needs. Effects are dropped too.

    A `whole` model has its weights apart from its inputs, which the body of a loop does not.
    """
    editor, live = Editor(sequential_scans(expanded(graph))), set(graph.inputs)
    for operation in editor.walk():
        if whole and operation.kind == "scan":
            by_frames(editor, operation, live)
        for rewrite in _REWRITES.get(operation.kind, ()):
            rewrite(editor, operation)
        if whole and not live.isdisjoint(operation.inputs):
            live.update(map(editor.latest, operation.outputs))
    graph = editor.edited()
    return replace(graph, operations=leading_to(graph.operations, graph.outputs), updates={})


def _convert(editor: Editor, operation: Operation) -> None:
    (x,), (result,) = operation.inputs, operation.outputs
    if x.constant is None or x.ndim or not all(isinstance(v.dtype, np.dtype) for v in (x, result)):
        return
    if np.can_cast(x.dtype, result.dtype, "same_kind") and x.dtype.itemsize <= result.dtype.itemsize:
        editor.alias(result, Value(result.aval, np.asarray(x.constant).astype(result.dtype)))


def _pad(editor: Editor, operation: Operation) -> None:
    """With x64, `jnp.pad` narrows its number to the array's dtype in an operation of its own."""
    (x, fill), (result,) = operation.inputs, operation.outputs
    cast = editor.producer(fill, "convert_element_type")
    if cast is None or (wide := cast.inputs[0]).constant is None or wide.dtype not in (np.int64, np.float64):
        return
    with np.errstate(all="ignore"):
        number = np.asarray(wide.constant).astype(fill.dtype)
    if number == wide.constant or (jnp.issubdtype(fill.dtype, jnp.inexact) and np.isfinite(number)):
        editor.alias(result, *editor.add(operation, [x, Value(fill.aval, number)], result.aval))


def _split(editor: Editor, operation: Operation) -> None:
    (x,), axis, start = operation.inputs, operation.params["axis"], 0
    for part in operation.outputs:
        starts = changed((0,) * x.ndim, axis, start)
        limits = changed(part.shape, axis, start := start + part.shape[axis])
        params = {"start_indices": starts, "limit_indices": limits, "strides": None}
        editor.alias(part, *editor.add(operation, [x], part.aval, primitive=lax.slice_p, params=params))


def _concatenate(editor: Editor, operation: Operation) -> None:
    """Drops empty parts. A last part that is one repeated number is a pad, since its size may vary."""
    axis, (result,), last = operation.params["dimension"], operation.outputs, operation.inputs[-1]
    spread = editor.producer(last, "broadcast_in_dim")
    fill = [x for x in (spread.inputs if spread else ()) if x.ndim == 0 and x.constant is not None]
    if operation.inputs[0].shape[axis:] == last.shape[axis:] == (1,) and jnp.issubdtype(
        last.dtype, jnp.integer
    ):
        fill = []  # These are the columns of indices, which the rules for gathers read apart.
    parts = [part for part in operation.inputs[: -1 if fill else None] if part.shape[axis]]
    if not parts or (not fill and len(parts) == len(operation.inputs) > 1):
        return
    shape = changed(result.shape, axis, sum(part.shape[axis] for part in parts))
    whole = editor.add(operation, parts, result.aval.update(shape=shape)) if len(parts) > 1 else parts
    if fill:
        params = {"padding_config": changed([(0, 0, 0)] * result.ndim, axis, (0, last.shape[axis], 0))}
        whole = editor.add(operation, [*whole, *fill], result.aval, primitive=lax.pad_p, params=params)
    editor.alias(result, *whole)


def _tile(editor: Editor, operation: Operation) -> None:
    def tile(x: Any) -> Any:
        sizes = [size for pair in zip(operation.params["reps"], x.shape, strict=True) for size in pair]
        repeated = lax.broadcast_in_dim(x, sizes, range(1, 2 * x.ndim, 2))
        return jnp.reshape(repeated, operation.outputs[0].shape)

    editor.replace(operation.outputs, tile, *operation.inputs)


def _reshape(editor: Editor, operation: Operation) -> None:
    """Under vmap, a reshape may transpose first."""
    order, (result,) = operation.params["dimensions"], operation.outputs
    if order is not None:
        editor.replace(result, lambda x: lax.transpose(x, order).reshape(result.shape), *operation.inputs)


def _solve(editor: Editor, operation: Operation) -> None:
    """Keeps the function that solves, and drops those that only its derivatives need."""
    counts = operation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    inputs = (*operation.inputs[first : first + counts.solve], *operation.inputs[sum(counts) :])
    editor.replace(operation.outputs, jaxpr_as_fun(operation.params["jaxprs"].solve), *inputs)


_REWRITES: dict[str, list[Callable[[Editor, Operation], None]]] = {
    "convert_element_type": [_convert],
    "pad": [_pad],
    "split": [_split],
    "concatenate": [_concatenate],
    "tile": [_tile],
    "reshape": [_reshape],
    "slice": [without_sinks, unskewed],
    "custom_linear_solve": [_solve],
}
