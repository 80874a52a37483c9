"""Chooses the loops of products and reductions: above all, which axis fills the vectors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrt.kernels.machine import Instruction, View, aligned
from jaxrt.optimize.machine.axes import Axis, merged, take_longest, with_loops
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.tensors import Operand, reshape

_COPY_COST = 16
"""How many multiply-adds take as long as moving one word on its own."""
_ACROSS_COST = 96
"""And as long as adding up the elements of a vector."""
_MOST_TERMS = 1 << 16
"""How many products of integers are worth holding at once."""


def contract(emitter: Emitter, start: View, x: View, y: View) -> Operand:
    """`start`, plus the sum of `x * y` over the axes that they have after those of `start`."""
    shape, views = start.shape, [start.broadcast(x.shape), x, y]
    varying = [axis for axis, size in enumerate(shape) if size > 1 and any(v.strides[axis] for v in views)]
    kept = merged(views, varying) or [Axis(1, (0, 0, 0))]
    start, x, y = with_loops(views, [*kept, *merged(views, range(len(shape), len(x.shape)))])
    result = reshape(_multiply(emitter, start, x, y, len(kept)), [shape[axis] for axis in varying])
    if math.prod(result.shape) == math.prod(shape):
        return reshape(result, shape)
    return emitter.view(result).broadcast(shape, varying)


def contract_integers(emitter: Emitter, start: View, x: View, y: View, add: str) -> Operand:
    """As `contract`, with the instruction `add`. No instruction multiplies integers and sums them too."""
    rank = len(start.shape)

    def plus(total: View, x: View, y: View) -> View:
        terms = emitter.map("integers.mul", x, y)
        return emitter.map(add, total, reduce(emitter, add, np.int32(0), terms, rank))

    if x.size <= _MOST_TERMS or len(x.shape) == rank:
        return plus(start, x, y)
    axis = max(range(rank, len(x.shape)), key=lambda axis: x.shape[axis])
    total = emitter.write(fresh(start.shape), start)
    with emitter.repeat(x.shape[axis]) as index:
        emitter.write(total, plus(total, *(emitter.window(view, axis, index, 1) for view in (x, y))))
    return total


def _multiply(emitter: Emitter, start: View, x: View, y: View, rank: int) -> View:
    """Fills the vectors along whichever axis costs least, with the copies that it needs."""

    def cost(column: int) -> float:
        products = x.size / x.shape[column] * aligned(x.shape[column])
        results = math.prod(x.shape[:rank])
        if column >= rank:
            return 2 * products + results * _ACROSS_COST
        vectors = [view for view in (x, y) if view.strides[column]]
        moved = [view for view in vectors if view.strides[column] != 1 and not emitter.is_static(view)]
        words = sum(view.transposed(view.varying).size for view in moved)
        # Any other axis than the last leaves the result transposed, which a reader may have to undo.
        words += 0 if column == rank - 1 else results // 2
        return products * max(len(vectors), 1) + words * _COPY_COST

    dense = [axis for axis in range(rank, len(x.shape)) if x.strides[axis] == y.strides[axis] == 1]
    column = min((*reversed(range(rank)), *dense), key=cost)
    kept = [axis for axis in range(rank) if axis != column]
    summed = [axis for axis in range(rank, len(x.shape)) if axis != column]
    out = fresh(x.shape[:rank], [*kept, column][:rank])
    if column < rank:
        x, y = (x, y) if y.strides[column] else (y, x)
        x = _vectors(emitter, x, [*kept, *summed, column]) if x.strides[column] else x
        y = _vectors(emitter, y, [*kept, *summed, column])
        start = _vectors(emitter, start, [*kept, column]) if start.strides[column] else start

    views = [out.broadcast(x.shape), start, x, y]
    outer = merged(views, kept)
    shared = [] if x.strides[column] else [axis for axis in outer if not axis.strides[3]]
    if x.strides[column]:
        form = "depthwise" if column < rank else "across"
    else:
        form = "batched" if outer and not shared else "matrix"
    rows = take_longest(outer, shared or None)
    columns = Axis(x.shape[column], (int(column < rank), start.strides[column], x.strides[column], 1))
    _accumulate(emitter, f"product.{form}", views, outer, merged(views, summed), rows, columns)
    return out


def _vectors(emitter: Emitter, x: View, order: Sequence[int]) -> View:
    """`x` with neighbouring words along the last axis of `order`."""
    column = order[-1]
    if x.strides[column] == 0 and x.shape[column] > 1:
        stored = x.transposed([*x.varying, column])
        return emitter.write(fresh(stored.shape), stored).broadcast(x.shape, [*x.varying, column])
    return x if x.strides[column] == 1 and not emitter.is_static(x) else emitter.arranged(x, order)


def reduce(emitter: Emitter, opcode: str, identity: Any, x: View, rank: int) -> View:
    """Reduces `x` over all axes but the first `rank`, with an elementwise instruction."""
    if not x.varying or x.strides[x.varying[-1]] != 1:
        x = emitter.write(fresh(x.shape), x)
    order = [*(axis for axis in range(len(x.shape)) if axis not in x.varying), *x.varying]
    kept, summed = [axis for axis in order if axis < rank], [axis for axis in order if axis >= rank]
    out, start = fresh(x.shape[:rank], kept), emitter.constant(identity).broadcast(x.shape)
    down = bool(x.varying) and order[-1] < rank
    views = [out.broadcast(x.shape), start, x, *([] if down else [start])]
    outer, depth = merged(views, kept), merged(views, summed)
    columns = outer.pop() if down else depth.pop() if depth else Axis(1, (0, 0, 1, 0))
    rows = take_longest(outer)
    _accumulate(emitter, f"{opcode}.{'down' if down else 'across'}", views, outer, depth, rows, columns)
    return out


def _accumulate(
    emitter: Emitter,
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
    for i, (out, start, *rest) in enumerate(
        emitter.tiles(views, outer, summed, [taps, depth, rows, columns])
    ):
        emitter.instructions.append(Instruction(opcode, (out, out if i % rounds else start, *rest)))
