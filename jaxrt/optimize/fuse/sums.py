"""Chooses the loops of products and reductions: above all, which axis fills the vectors."""

import math
from collections.abc import Sequence
from typing import Any

from jaxrt.kernels.machine import Instruction, View, aligned
from jaxrt.optimize.fuse.axes import Axis, merged, take_longest, tiles
from jaxrt.optimize.fuse.builder import Builder, fresh
from jaxrt.optimize.fuse.tensors import Tensor, reshape

_COPY_COST = 16
"""How many multiply-adds take as long as moving one word on its own."""


def contract(builder: Builder, x: View, y: View, rank: int) -> Tensor:
    """Sums `x * y`, which have one shape, over all axes but the first `rank`."""
    result_shape = x.shape[:rank]
    varying = [axis for axis in range(rank) if x.strides[axis] or y.strides[axis]]
    kept = merged([x, y], varying) or [Axis(1, (0, 0))]
    x, y = _with_loops([x, y], [*kept, *merged([x, y], range(rank, len(x.shape)))])
    rank = len(kept)

    def cost(column: int) -> float:
        vectors = [view for view in (x, y) if view.strides[column]]
        moved = [view for view in vectors if view.strides[column] != 1 and not builder.is_static(view)]
        words = sum(view.transposed(view.varying).size for view in moved)
        products = x.size / x.shape[column] * aligned(x.shape[column])
        # Any other axis than the last leaves the result transposed, which a reader may have to undo.
        words += 0 if column == rank - 1 else math.prod(result_shape) // 2
        return products * max(len(vectors), 1) + words * _COPY_COST

    column = min(reversed(range(rank)), key=cost)
    others, summed = [axis for axis in range(rank) if axis != column], range(rank, len(x.shape))
    x, y = (y, x) if not y.strides[column] else (x, y)

    def vectors(view: View) -> View:
        ready = view.strides[column] in (0, 1) and not builder.is_static(view)
        return view if ready else builder.arranged(view, [*others, *summed, column])

    matrix = not x.strides[column]
    x, y = x if matrix else vectors(x), vectors(y)
    out = fresh(x.shape[:rank], [*others, column])
    views = [out.broadcast(x.shape), builder.constant(0, "float32").broadcast(x.shape), x, y]
    outer = merged(views, others)
    rows = take_longest(outer, [axis for axis in outer if not (matrix and axis.strides[3])])
    columns = Axis(x.shape[column], (1, 0, int(not matrix), 1))
    _accumulate(
        builder, "product" if matrix else "depthwise", views, outer, merged(views, summed), rows, columns
    )
    result = reshape(out, [result_shape[axis] for axis in varying])
    if out.size == math.prod(result_shape):
        return reshape(result, result_shape)
    return builder.view(result).broadcast(result_shape, varying)


def reduce(builder: Builder, opcode: str, identity: Any, x: View, rank: int) -> View:
    """Reduces `x` over all axes but the first `rank`, with an elementwise instruction."""
    if not x.varying or x.strides[x.varying[-1]] != 1:
        x = builder.write(fresh(x.shape), x)
    order = [*(axis for axis in range(len(x.shape)) if axis not in x.varying), *x.varying]
    kept, summed = [axis for axis in order if axis < rank], [axis for axis in order if axis >= rank]
    out, start = fresh(x.shape[:rank], kept), builder.constant(identity).broadcast(x.shape)
    down = bool(x.varying) and order[-1] < rank
    views = [out.broadcast(x.shape), start, x, *([] if down else [start])]
    outer, depth = merged(views, kept), merged(views, summed)
    columns = outer.pop() if down else depth.pop() if depth else Axis(1, (0, 0, 1, 0))
    rows = take_longest(outer)
    _accumulate(builder, f"{opcode}.{'down' if down else 'across'}", views, outer, depth, rows, columns)
    return out


def _with_loops(views: Sequence[View], loops: Sequence[Axis]) -> list[View]:
    shape = tuple(axis.size for axis in loops)
    return [
        view._replace(shape=shape, strides=tuple(axis.strides[n] for axis in loops))
        for n, view in enumerate(views)
    ]


def _accumulate(
    builder: Builder,
    opcode: str,
    views: Sequence[View],
    outer: Sequence[Axis],
    summed: list[Axis],
    rows: Axis | None,
    columns: Axis,
) -> None:
    """`views` begin with the result and its start. Beyond two summed axes, it becomes its own start."""
    depth = take_longest(summed)
    taps = take_longest(summed)
    rounds = math.prod(axis.size for axis in summed)
    for i, (out, start, *rest) in enumerate(tiles(views, [*outer, *summed], [taps, depth, rows, columns])):
        builder.instructions.append(Instruction(opcode, (out, out if i % rounds else start, *rest)))
