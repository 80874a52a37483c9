"""Rewrites work on a flattened matrix, as in `embed(distance.reshape(-1)).reshape(T, T, -1)`, on the matrix.

Flattened, its rows lie end to end, so where an entry is depends on the length.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Editor, Matcher, Operation, Value, bind, read
from jaxrt.graph.axes import changed
from jaxrt.graph.edit import leading_to
from jaxrt.pulse.idioms.axes import feeding
from jaxrt.pulse.idioms.spots import Spot

_SHAPES = ("shape", "new_sizes", "limit_indices")


def flattenings(matcher: Matcher) -> Iterator[Spot]:
    """The reshapes that split one axis into several."""
    for operation in matcher.find("reshape"):
        old, new = operation.inputs[0].shape, operation.outputs[0].shape
        for axis, size in enumerate(old):
            lead = math.prod(old[:axis])
            inside = (a for a in range(len(new)) if lead <= math.prod(new[:a]) < lead * size)
            sizes = tuple(new[a] for a in inside if new[a] > 1)
            if len(sizes) > 1 and math.prod(sizes) == size:
                yield Spot(operation, sizes, 2, partial(_unflatten, operation, axis, sizes))


def _unflatten(operation: Operation, axis: int, sizes: tuple[int, ...], editor: Editor) -> None:
    (flat,), (result,) = operation.inputs, operation.outputs
    if (found := _region(editor, flat, axis)) is None:
        return
    axes, sources = found
    operations = [op for op in leading_to(editor.graph.operations, [flat], sources) if op.outputs[0] in axes]
    read_too = (x for op in operations for x in op.inputs if x not in axes)
    inputs = list(dict.fromkeys(x for x in (*sources.values(), *read_too) if x.constant is None))

    def unflattened(*arrays: Any) -> Any:
        given = dict(zip(inputs, arrays, strict=True))

        def split(x: Value) -> Any:
            data = read(given, sources[x])
            data = data if sources[x].constant is None else np.asarray(data)
            return data.reshape(*x.shape[: axes[x]], *sizes, *x.shape[axes[x] + 1 :])

        def row(*parts: Any) -> Any:
            values = given | dict(zip(sources, parts, strict=True))
            for op in operations:
                (made,) = op.outputs
                shapes = {k: changed(op.params[k], axes[made], sizes[-1]) for k in _SHAPES if k in op.params}
                if op.kind == "gather" and op.inputs[0] in axes:
                    own, taken = axes[op.inputs[0]], op.params["slice_sizes"]
                    shapes["slice_sizes"] = changed(taken, own, min(taken[own], sizes[-1]))
                arguments = (values.get(x, x.constant) for x in op.inputs)
                (values[made],) = bind(op, *arguments, **shapes)
            return values[flat]

        for size in sizes[-2::-1]:
            row = jax.vmap(row, tuple(axes[x] for x in sources), axis, axis_size=size)
        return row(*map(split, sources)).reshape(result.shape)

    editor.replace(result, unflattened, *inputs)


def _region(matcher: Matcher, flat: Value, axis: int) -> tuple[dict[Value, int], dict[Value, Value]] | None:
    """The flat axis of each value that leads to `flat`, and what the first of them are reshaped from."""
    axes: dict[Value, int] = {}
    sources: dict[Value, Value] = {}
    pending = [(flat, axis)]
    while pending:
        x, own = pending.pop()
        if x in axes:
            if axes[x] != own:
                return None
            continue
        axes[x], maker = own, matcher.producer(x)
        if maker and (feeds := feeding(maker, own)):
            pending += [(y, a) for y, a in zip(maker.inputs, feeds, strict=True) if a is not None]
        elif x.constant is not None or (maker and maker.kind == "reshape"):
            sources[x] = maker.inputs[0] if maker else x
        else:
            return None
    return (axes, sources) if sources else None
