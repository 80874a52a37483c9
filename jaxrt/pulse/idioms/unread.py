"""Takes away the padding at the far end of an axis that nothing reads.

Code that cuts frames often pads generously, say to a multiple of the window. How much it adds then jumps
from one pulse to the next, though no frame depends on it.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrt.graph import Graph, Matcher, Operation, Value, substitute
from jaxrt.graph.axes import changed
from jaxrt.graph.edit import leading_to

Range = tuple[int, int]
"""The least and the greatest entry of a value, or bounds for them."""

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "lt": operator.lt,
}
_KEEP_RANGE = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"}


def pads_unevenly(graphs: Sequence[Graph]) -> bool:
    """Whether traces of a model add different amounts of unread padding to a sequence that grows."""
    found = [
        [
            (pad.inputs[0].shape[axis], high)
            for pad in matcher.find("pad")
            for axis, (_, high, _) in enumerate(pad.params["padding_config"])
            if high > _needed(matcher, pad, axis)
        ]
        + [
            (sum(sizes[:count]), sum(sizes[count:]))
            for joined in matcher.find("concatenate")
            if (count := _parts_read(matcher, joined)) < len(sizes := _sizes(joined))
        ]
        for matcher in map(Matcher, graphs)
    ]
    return any(
        len(ours) != len(theirs)
        or any(a[0] != b[0] and a[1] != b[1] for a, b in zip(ours, theirs, strict=True))
        for ours, theirs in itertools.pairwise(found)
    )


def without_unread(graph: Graph) -> Graph:
    """The same function, in which each pad ends with the last entry that is read.

    A concatenation ends with the last part that is.
    """
    matcher, renamed, operations = Matcher(graph), dict[Value, Value](), []
    for operation in graph.operations:
        if operation.kind == "select_n" and _range(matcher, operation.inputs[0]) == (0, 0):
            # Indexing would add the padded length to a negative index.
            renamed[operation.outputs[0]] = operation.inputs[1]
        elif operation.kind == "pad":
            (x, fill), (old,) = operation.inputs, operation.outputs
            x, config = renamed.get(x, x), operation.params["padding_config"]
            sides = tuple(
                (low, _needed(matcher, operation, a), gap) for a, (low, _, gap) in enumerate(config)
            )
            is_idle = fill.constant is not None and not np.any(sides)
            if sides != tuple(config) or x is not operation.inputs[0] or is_idle:
                aval, _ = operation.primitive.abstract_eval(x.aval, fill.aval, padding_config=sides)
                renamed[old] = Value(aval) if np.any(sides) else x
                params = {"padding_config": sides}
                operation = replace(
                    operation, outputs=(renamed[old] if np.any(sides) else Value(aval),), params=params
                )
        elif operation.kind == "concatenate" and (count := _parts_read(matcher, operation)) < len(
            operation.inputs
        ):
            parts, (old,) = operation.inputs[:count], operation.outputs
            shape = changed(old.shape, operation.params["dimension"], sum(_sizes(operation)[:count]))
            operation = replace(operation, inputs=parts, outputs=(Value(old.aval.update(shape=shape)),))
            renamed[old] = operation.outputs[0] if count > 1 else renamed.get(parts[0], parts[0])
        elif (axes := _kept_axes(operation)) and (x := operation.inputs[0]) in renamed:
            (old,), sizes = operation.outputs, {to: renamed[x].shape[a] for a, to in axes.items()}
            shape = tuple(sizes.get(axis, 1) for axis in range(old.ndim))
            renamed[old] = Value(old.aval.update(shape=shape))
            spelled = {k: shape if k in ("shape", "new_sizes") else v for k, v in operation.params.items()}
            operation = replace(operation, outputs=(renamed[old],), params=spelled)
        operations.append(operation)
    graph = substitute(replace(graph, operations=tuple(operations)), renamed)
    return replace(graph, operations=leading_to(graph.operations, graph.outputs))


def _needed(matcher: Matcher, pad: Operation, axis: int) -> int:
    """How much of the padding after an axis may be read."""
    (padded,), high = pad.outputs, int(pad.params["padding_config"][axis][1])
    return high if high <= 0 else max(high - (padded.shape[axis] - _reach(matcher, padded, axis)), 0)


def _sizes(joined: Operation) -> list[int]:
    return [part.shape[joined.params["dimension"]] for part in joined.inputs]


def _parts_read(matcher: Matcher, joined: Operation) -> int:
    """How many of the first parts of a concatenation may be read."""
    reach = _reach(matcher, joined.outputs[0], joined.params["dimension"])
    return 1 + sum(end < reach for end in itertools.accumulate(_sizes(joined)))


def _kept_axes(operation: Operation) -> dict[int, int]:
    """Where each longer axis goes, if an operation only adds or drops axes of size 1."""
    if operation.kind not in ("broadcast_in_dim", "reshape", "squeeze"):
        return {}
    x, y = operation.inputs[0], operation.outputs[0]
    ours, theirs = ([axis for axis, size in enumerate(v.shape) if size != 1] for v in (x, y))
    is_same = [x.shape[axis] for axis in ours] == [y.shape[axis] for axis in theirs]
    return dict(zip(ours, theirs, strict=True)) if is_same else {}


def _reach(matcher: Matcher, x: Value, axis: int) -> int:
    """How many entries along an axis its readers may need."""
    size = x.shape[axis]

    def reach(reader: Operation) -> int:
        if reader.kind == "slice":
            return int(reader.params["limit_indices"][axis])
        if (
            reader.kind == "pad"
            and not (sides := reader.params["padding_config"][axis])[2]
            and min(sides) >= 0
        ):
            return max(_reach(matcher, reader.outputs[0], axis) - int(sides[0]), 0)
        if axis in (axes := _kept_axes(reader)):
            return _reach(matcher, reader.outputs[0], axes[axis])
        if reader.kind == "gather" and reader.inputs[1] is not x:
            indexed = reader.params["dimension_numbers"].start_index_map
            if axis in indexed and (starts := _column(matcher, reader.inputs[1], indexed.index(axis))):
                return starts[1] + int(reader.params["slice_sizes"][axis]) if starts[0] >= 0 else size
        return size

    return size if matcher.is_result(x) else min(max(map(reach, matcher.readers(x)), default=size), size)


def _column(matcher: Matcher, indices: Value, column: int) -> Range | None:
    joined = matcher.producer(indices, "concatenate")
    if (
        joined
        and [part.shape for part in joined.inputs]
        == [changed(indices.shape, indices.ndim - 1, 1)] * indices.shape[-1]
    ):
        return _range(matcher, joined.inputs[column])
    return _range(matcher, indices)


def _range(matcher: Matcher, x: Value, depth: int = 12) -> Range | None:
    """The range of whole numbers that are computed from constants and positions alone."""
    if not x.size or not depth or x.dtype not in (np.bool_, np.int32, np.int64):
        return None
    if x.constant is not None:
        return int(np.min(x.constant)), int(np.max(x.constant))
    maker = matcher.producer(x, "iota", "select_n", *_ARITHMETIC, *_KEEP_RANGE)
    if maker is None:
        return None
    if maker.kind == "iota":
        return (0, x.shape[maker.params["dimension"]] - 1)
    first = _range(matcher, maker.inputs[0], depth - 1)
    if maker.kind == "select_n":
        return _range(matcher, maker.inputs[1], depth - 1) if first == (0, 0) else None
    if first is None or maker.kind in _KEEP_RANGE:
        return first if x.dtype != np.bool_ or maker.inputs[0].dtype == np.bool_ else None
    if (second := _range(matcher, maker.inputs[1], depth - 1)) is None:
        return None
    corners = [int(_ARITHMETIC[maker.kind](a, b)) for a in first for b in second]
    return (min(corners), max(corners)) if max(map(abs, corners)) < 2**31 else None
