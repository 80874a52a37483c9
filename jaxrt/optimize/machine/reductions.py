"""Rules for reductions: over axes, over windows, and running ones."""

import math
from typing import Any

import numpy as np

from jaxrt.graph import Operation
from jaxrt.graph.kinds import POOLINGS, neutral, reduction_of
from jaxrt.kernels.machine import View, kind_of
from jaxrt.optimize.machine.arithmetic import OPCODES
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.layout import pad
from jaxrt.optimize.machine.rules import MOST_ELEMENTS, fits, rule
from jaxrt.optimize.machine.sums import reduce
from jaxrt.optimize.machine.tensors import Operand, join

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "or": "or", "and": "and", "xor": "xor"}


def _combiner(operation: Operation) -> tuple[str, Any]:
    """The instruction that combines two elements, and the element that it ignores."""
    dtype = operation.inputs[0].dtype
    return OPCODES[kind_of(dtype)][_COMBINERS[reduction_of(operation.kind)]], neutral(operation.kind, dtype)


def _is_small(operation: Operation) -> bool:
    (x,) = operation.inputs
    kinds = "b" if operation.kind in ("reduce_or", "reduce_and") else "fi"
    return x.dtype.kind in kinds and fits([x, *operation.outputs])


def _over(emitter: Emitter, opcode: str, identity: Any, x: View, axes: tuple[int, ...]) -> View:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    if math.prod(x.shape[axis] for axis in axes) == 1:
        return x.transposed(kept)
    return reduce(emitter, opcode, identity, x.transposed([*kept, *axes]), len(kept))


@rule(*(f"reduce_{name}" for name in _COMBINERS), pays=_is_small, gain=4)
def _reduce(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    return _over(emitter, *_combiner(operation), emitter.view(x), operation.params["axes"])


@rule("argmax", "argmin", pays=_is_small, gain=4)
def _position(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    (axis,), view = operation.params["axes"], emitter.view(x)
    opcodes, size = OPCODES[kind_of(operation.inputs[0].dtype)], x.shape[axis]
    kept = [other for other in range(len(x.shape)) if other != axis]
    best = _over(emitter, *_combiner(operation), view, (axis,)).broadcast(x.shape, kept)
    # A NaN beats every number, and equals nothing.
    wins = emitter.map(
        "integers.either", emitter.map(opcodes["eq"], view, best), emitter.map(opcodes["ne"], view, view)
    )
    positions = emitter.constant(np.arange(size), np.int32).broadcast(x.shape, [axis])
    winners = emitter.map("select", wins, emitter.constant(size, np.int32), positions)
    return _over(emitter, "integers.min", np.int32(size), winners, (axis,))


def _has_small_windows(operation: Operation) -> bool:
    window = math.prod(operation.params["window_dimensions"])
    return _is_small(operation) and operation.outputs[0].size * window <= 16 * MOST_ELEMENTS


@rule(*POOLINGS, pays=_has_small_windows, gain=4)
def _windows(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    params, shape, (opcode, identity) = operation.params, operation.outputs[0].shape, _combiner(operation)
    edges = [(*edge, step - 1) for edge, step in zip(params["padding"], params["base_dilation"], strict=True)]
    view = emitter.view(pad(emitter, x, emitter.constant(identity), edges))
    steps = (*params["window_strides"], *params["window_dilation"])
    strides = tuple(stride * int(step) for stride, step in zip(view.strides * 2, steps, strict=True))
    windows = view._replace(shape=(*shape, *map(int, params["window_dimensions"])), strides=strides)
    return _over(emitter, opcode, identity, windows, tuple(range(len(shape), 2 * len(shape))))


@rule("cumsum", "cumprod", "cummax", "cummin", pays=_is_small, gain=4)
def _running(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    axis, reverse, (opcode, _) = operation.params["axis"], operation.params["reverse"], _combiner(operation)
    view, size = emitter.view(x), x.shape[axis]
    view = view.flipped(axis) if reverse else view
    # Each round doubles the length of the runs that are complete.
    for done in (1 << i for i in range((size - 1).bit_length())):
        rest = emitter.map(opcode, view.sliced(axis, 0, size - done), view.sliced(axis, done, size - done))
        view = emitter.view(join([view.sliced(axis, 0, done), rest], axis))
    return view.flipped(axis) if reverse else view
