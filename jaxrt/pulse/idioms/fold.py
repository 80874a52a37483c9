"""Rewrites overlap-add by padding and reshaping into `fold`, which has a rule.

The trick pads each row with zeros, flattens, and cuts the rows one hop shorter, which moves row `r` by `r`
hops. Flattening puts whole sequences end to end, which cannot stream, though the sum of the rows can. The
rows may be the frames, or the pieces of all frames that lie at the same hop.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxrt.graph import Editor, Graph, Matcher, Operation, Value
from jaxrt.graph.axes import changed
from jaxrt.graph.edit import leading_to
from jaxrt.graph.kinds import is_reshape, is_trim

fold_p = Primitive("fold")
"""Merges `axis` and the next into one: entry `t` is the sum of the entries `[i, j]` with `i + j == t`."""
fold_p.def_abstract_eval(
    lambda x, *, axis: x.update(
        shape=(*x.shape[:axis], sum(x.shape[axis : axis + 2]) - 1, *x.shape[axis + 2 :])
    )
)


def folds_time(graphs: Sequence[Graph]) -> bool:
    """Whether traces of a model have the trick on an axis that grows."""
    ours, theirs = (
        [fold.outputs[0].shape[fold.params["axis"]] for fold in Matcher(with_folds(graph)).find("fold")]
        for graph in graphs[-2:]
    )
    return ours != theirs


def with_folds(graph: Graph) -> Graph:
    editor = Editor(graph)
    for operation in editor.find("reduce_sum"):
        _rewrite(editor, operation)
    return (
        graph
        if (edited := editor.edited()) is graph
        else replace(edited, operations=leading_to(edited.operations, edited.outputs))
    )


def _rewrite(editor: Editor, total: Operation) -> None:
    (skewed,), (result,) = total.inputs, total.outputs
    crop = editor.producer(editor.before(skewed, is_reshape), "slice")
    if len(total.params["axes"]) != 1 or crop is None or not is_trim(crop) or not skewed.size:
        return
    (long,), (short,), (axis,) = crop.inputs, crop.outputs, total.params["axes"]
    along = [a for a in range(long.ndim) if long.shape[a] != short.shape[a]]
    outer, rows = math.prod(skewed.shape[:axis]), skewed.shape[axis]
    if len(along) != 1 or math.prod(long.shape[: along[0]]) != outer:
        return
    # Each row of `padded` is `width` units long, and is cut `hop` units shorter.
    (width, over), (narrow, left) = (divmod(x.shape[along[0]], rows) for x in (long, short))
    padded, hop, inner = editor.before(long, is_reshape), width - narrow, long.shape[along[0] + 1 :]
    content = None if over or left else _content(editor, padded, width * math.prod(inner))
    if content is None:
        return
    source, real = content[0], -(-content[1] // math.prod(inner))
    if real + (rows - 1) * hop > width or content[1] % math.prod(inner):
        return
    lead, pieces = skewed.shape[:axis], -(-real // hop)

    def overlap_add(x: Any) -> Any:
        x = x.reshape(*lead, rows, -1, *inner)
        x = _resized(x, axis + 1, real, pieces * hop).reshape(*lead, rows, pieces, hop, *inner)
        x = fold_p.bind(x, axis=axis).reshape(*lead, -1, *inner)
        return _resized(x, axis, min(x.shape[axis], narrow), narrow).reshape(result.shape)

    editor.replace(result, overlap_add, source)


def _resized(x: Any, axis: int, kept: int, size: int) -> Any:
    x = x if kept == x.shape[axis] else lax.slice_in_dim(x, 0, kept, axis=axis)
    return x if size == kept else jnp.pad(x, changed([(0, 0)] * x.ndim, axis, (0, size - kept)))


def _content(matcher: Matcher, x: Value, row: int) -> tuple[Value, int] | None:
    """If `x` is rows of `row` entries that end in zeros: a value with those rows, and how many are real."""
    axes = [a for a in range(x.ndim) if math.prod(x.shape[a:]) == row and x.shape[a] > 1]
    if not axes or not (zeros := _zeros(matcher, x, axis := axes[0])):
        return None
    real, pad = x.shape[axis] - zeros, matcher.producer(x, "pad")
    # If the rows are frames, the padding is as long as the sequence, so it must not be made at all.
    is_bare = pad and is_trim(pad) and pad.inputs[0].shape == changed(x.shape, axis, real)
    return (pad.inputs[0] if pad and is_bare else x, real * row // x.shape[axis]) if real > 0 else None


def _zeros(matcher: Matcher, x: Value, axis: int) -> int:
    """How many entries at the end of an axis are sure to be zero."""
    maker = matcher.producer(x)
    if maker is None:
        return 0
    if maker.kind == "transpose":
        return _zeros(matcher, maker.inputs[0], maker.params["permutation"][axis])
    if maker.kind == "pad" and maker.inputs[1].is_literal(0):
        _, high, gap = maker.params["padding_config"][axis]
        return max(int(high) + (0 if gap else _zeros(matcher, maker.inputs[0], axis)), 0)
    if is_reshape(maker):
        before, outer = maker.inputs[0], math.prod(x.shape[:axis])
        for own in range(before.ndim):
            if math.prod(before.shape[:own]) == outer and before.shape[own] > 1:
                return _zeros(matcher, before, own) * x.shape[axis] // before.shape[own]
    return 0
