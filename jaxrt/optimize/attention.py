"""Hands each attention to one kernel, which reads only the filled part of a cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt import kernels
from jaxrt.graph import Value
from jaxrt.kernels.attention import Layout, attention
from jaxrt.optimize.editor import Editor
from jaxrt.optimize.moves import Move, as_move, undo
from jaxrt.optimize.patterns import scaling
from jaxrt.optimize.prefixes import filled_count
from jaxrt.optimize.products import LARGE_WORK, has_native_products
from jaxrt.optimize.scores import DEPTH, Attention, Side
from jaxrt.optimize.softmax import find_attention
from jaxrt.optimize.views import View, Window, windows


def native_attention(editor: Editor) -> None:
    if not (editor.target.native and kernels.available("attention")):
        return
    always = has_native_products(editor) or any(op.kind == "filled" for op in editor.graph.operations)
    for operation in editor.graph.operations:
        if found := find_attention(editor, operation):
            work = math.prod(found.shape) * _size(found.q, DEPTH) * (editor.target.lanes or 1)
            if always or work >= LARGE_WORK:
                _replace(editor, found)


def _replace(editor: Editor, found: Attention) -> None:
    shape, key_axis, masked = found.shape, found.key_axis, found.mask_axes(editor)
    q, scale = found.q, found.scale
    while editor.only_reader(q.value) and (scaled := scaling(editor, editor.producer(q.value))):
        q, scale = replace(q, value=scaled[0]), scale * scaled[1]

    # One axis of queries runs within a head. Any others, as of grouped heads, count as heads.
    axes = [axis for axis, size in enumerate(shape) if size > 1 and axis != key_axis]
    own = [axis for axis in axes if axis not in (*found.k.labels, *found.v.labels)]
    query_axis = max(own, key=lambda axis: (axis in masked, shape[axis]), default=None)
    heads = [axis for axis in axes if axis != query_axis]

    sides = (q, found.k, found.v, found.out)
    steps = (query_axis, key_axis, key_axis, query_axis)
    places = [_in_place(editor, q, query_axis), _keys(editor, found), _in_place(editor, found.v, key_axis)]
    count = filled_count(editor, found)
    if count is not None and not all(places[1:]):
        return  # A copy would cost as much as the whole cache. `attend_to_prefixes` needs none.
    inputs = [place or _copied(editor, side) for place, side in zip(places, sides, strict=False)]
    result, out, written = _output(editor, found.out, query_axis)
    views = [*(window.view for window in inputs), out]

    order = (*heads, key_axis, *([] if query_axis is None else [query_axis]))
    extent = tuple(shape[axis] if axis in masked or axis == key_axis else 1 for axis in order)
    mask_view = View.dense(extent)
    starts = [_head_starts(view, side.labels, heads, shape) for view, side in zip(views, sides, strict=True)]
    starts.append(_head_starts(mask_view, order, heads, shape))
    layout = Layout(
        queries=_size(q, query_axis),
        keys=shape[key_axis],
        depth=_size(q, DEPTH),
        value_depth=_size(found.v, DEPTH),
        strides=tuple(
            v.stride(side.axis(axis)) or 0 for v, side, axis in zip(views, sides, steps, strict=True)
        ),
        mask_queries=1 if query_axis is None else extent[-1],
        offsets=tuple(map(tuple, np.stack(starts, axis=1).tolist())),
        shape=written[0].after if written else result.shape,
        key_depth_stride=views[1].stride(found.k.axis(DEPTH)) or 0,
    )

    def run(q: Any, k: Any, v: Any, keep: Any, bias: Any, count: Any = layout.keys) -> Any:
        return undo(written, attention(q, k, v, keep, bias, jnp.int32(count), layout=layout, scale=scale))

    masks = found.compact_masks(editor, order, extent)
    editor.replace(
        result,
        run,
        *(window.base for window in inputs),
        *masks,
        *filter(None, [count]),
        key=(layout, scale, written),
    )


def _size(side: Side, label: int | None) -> int:
    axis = side.axis(label)
    return 1 if axis is None else side.value.shape[axis]


def _suits(view: View, side: Side, step: int | None) -> bool:
    return view.stride(side.axis(DEPTH)) == 1 and view.stride(side.axis(step)) is not None


def _depth_last(side: Side) -> tuple[Move, View]:
    """A transpose that makes the channels contiguous, and the view of the tensor in its result."""
    shape = side.value.shape
    order = tuple(sorted(range(len(shape)), key=lambda axis: side.labels[axis] == DEPTH))
    move = Move(shape, order, tuple(shape[axis] for axis in order))
    return move, View.dense(move.after).transposed(np.argsort(order).tolist())


def _in_place(editor: Editor, side: Side, step: int | None) -> Window | None:
    return next((window for window in windows(editor, side.value) if _suits(window.view, side, step)), None)


def _keys(editor: Editor, found: Attention) -> Window | None:
    """The keys may also lie transposed, as they do in the cache of a model that writes `q @ k.T`."""
    axes = found.k.axis(DEPTH), found.k.axis(found.key_axis)
    for window in windows(editor, found.k.value):
        strides = [window.view.stride(axis) for axis in axes]
        if 1 in strides and None not in strides:
            return window
    return None


def _copied(editor: Editor, side: Side) -> Window:
    move, view = _depth_last(side)
    return Window(editor.emit(partial(jnp.transpose, axes=move.order), side.value)[0], view)


def _output(editor: Editor, side: Side, step: int | None) -> tuple[Value, View, tuple[Move, ...]]:
    """The latest value that the kernel can write as it is, where in it, and a move to undo after."""
    values, moves = [side.value], list[Move]()
    while (reader := editor.only_reader(values[-1])) and (move := as_move(reader)):
        values.append(reader.outputs[0])
        moves.append(move)
    for count in reversed(range(len(values))):
        view = View.dense(values[count].shape).unmoved(moves[:count])
        if view and _suits(view, side, step):
            return values[count], view, ()
    move, view = _depth_last(side)
    return side.value, view, (move,)


def _head_starts(
    view: View, labels: Sequence[int | None], heads: Sequence[int], shape: Sequence[int]
) -> np.ndarray:
    """Where each head starts. Along an axis that the tensor lacks or repeats, heads share their data."""
    own = dict(zip(labels, view.axes, strict=True))
    axes = tuple(np.broadcast_to(own.get(label, 0), shape[label]) for label in heads)
    starts: np.ndarray = View(axes).table(range(len(heads))) + view.start
    return starts
