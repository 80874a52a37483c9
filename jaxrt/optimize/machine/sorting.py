"""Rules for `sort` and `top_k`, and for the comparisons that give NaN a place in the order."""

from typing import Any

import numpy as np

from jaxrt.graph import Operation
from jaxrt.kernels.machine import Instruction, View, kind_of
from jaxrt.optimize.machine.axes import Axis, merged, take_longest
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.rules import never, rule
from jaxrt.optimize.machine.tensors import Operand


def _ranks(emitter: Emitter, x: Operand, dtype: np.dtype[Any]) -> View:
    """Signed integers in the total order of `x`, in which -0 comes before 0 and a NaN has its sign."""
    whole, kind = np.iinfo(emitter.words.whole), kind_of(dtype)
    if kind == "u":
        return emitter.map("integers.differ", x, emitter.constant(whole.min, whole.dtype))
    if kind != "f":
        return emitter.view(x)
    signs = emitter.map("integers.shift_right", x, emitter.constant(whole.bits - 1, np.int32))
    flips = emitter.map("integers.both", signs, emitter.constant(whole.max, whole.dtype))
    return emitter.map("integers.differ", x, flips)


def _along_rows(emitter: Emitter, opcode: str, x: View, count: int, *others: View) -> View:
    """Runs an instruction that gives `count` columns, and has the last axis of `x` as its depth."""
    *batch, length = x.shape
    out = fresh((*batch, count))
    views = [out, x, *others]
    outer = merged(views, range(len(batch)))
    depth = Axis(length, (0, x.strides[-1], *(0 for _ in others)))
    columns = Axis(count, (1, 0, *(view.strides[-1] for view in others)))
    rows = take_longest(outer)
    for operands in emitter.tiles(views, outer, [], [None, depth, rows, columns]):
        emitter.instructions.append(Instruction(opcode, operands))
    return out


def _picked(emitter: Emitter, x: View, positions: View) -> View:
    return _along_rows(emitter, "pick", x, positions.shape[-1], positions)


def _last(axis: int, rank: int) -> tuple[list[int], list[int]]:
    """The transpose that puts an axis last, and the one that undoes it."""
    order = sorted(range(rank), key=lambda other: other == axis % rank)
    return order, np.argsort(order).tolist()


@rule("sort", pays=never, gain=32)
def _sort(emitter: Emitter, operation: Operation, *operands: Operand) -> list[Operand]:
    order, back = _last(operation.params["dimension"], len(operands[0].shape))
    views = [emitter.view(x).transposed(order) for x in operands]
    positions = None
    # Each sort is stable, so the key that is sorted by last counts most.
    for key in reversed(range(operation.params["num_keys"])):
        x, dtype = views[key], operation.inputs[key].dtype
        if kind_of(dtype) == "f":
            # To JAX's sort the zeros are equal, and every NaN comes last.
            zero, nan = (emitter.constant(number, np.float32) for number in (0, np.nan))
            x = emitter.map("select", emitter.map("floats.eq", x, zero), x, zero)
            x = emitter.map("select", emitter.map("floats.eq", x, x), nan, x)
        x = _ranks(emitter, x, dtype)
        moves = _along_rows(emitter, "order", _picked(emitter, x, positions) if positions else x, x.shape[-1])
        positions = _picked(emitter, positions, moves) if positions else moves
    assert positions is not None
    return [_picked(emitter, x, positions).transposed(back) for x in views]


@rule("top_k", pays=never, gain=32)
def _top(emitter: Emitter, operation: Operation, x: Operand) -> list[Operand]:
    order, back = _last(operation.params.get("axis", -1), len(x.shape))
    view = emitter.view(x).transposed(order)
    ranks = _ranks(emitter, view, operation.inputs[0].dtype)
    falling = emitter.map("integers.differ", ranks, emitter.constant(-1, np.int32))
    positions = _along_rows(emitter, "order", falling, operation.params["k"])
    return [_picked(emitter, view, positions).transposed(back), positions.transposed(back)]


@rule("eq_to", "lt_to", "le_to", pays=never, gain=1)
def _compare(emitter: Emitter, operation: Operation, *operands: Operand) -> Operand:
    ranks = (_ranks(emitter, x, operation.inputs[0].dtype) for x in operands)
    return emitter.map(f"integers.{operation.kind.removesuffix('_to')}", *ranks)
