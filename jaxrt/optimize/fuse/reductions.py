"""Rules for reductions: over axes, over windows, and running ones."""

import math
from typing import Any

import numpy as np

from jaxrt.graph import Operation
from jaxrt.kernels.machine import View
from jaxrt.optimize.fuse.arithmetic import OPCODES
from jaxrt.optimize.fuse.builder import Builder
from jaxrt.optimize.fuse.layout import pad
from jaxrt.optimize.fuse.rules import MOST_ELEMENTS, fits, rule
from jaxrt.optimize.fuse.sums import reduce
from jaxrt.optimize.fuse.tensors import Tensor, join

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "or": "max", "and": "min"}
_IDENTITIES: dict[str, dict[str, Any]] = {
    "f": {"add": np.float32(0), "mul": np.float32(1), "max": np.float32(-np.inf), "min": np.float32(np.inf)},
    "i": {"add": np.int32(0), "mul": np.int32(1), "max": np.int32(-(2**31)), "min": np.int32(2**31 - 1)},
    "b": {"max": np.False_, "min": np.True_},
}


def _combiner(operation: Operation) -> tuple[str, Any]:
    """The instruction that combines two elements, and the element that it ignores."""
    name = _COMBINERS[operation.kind.removeprefix("cum").removeprefix("arg").rpartition("_")[2]]
    kind = operation.inputs[0].dtype.kind
    return OPCODES[kind][name], _IDENTITIES[kind][name]


def _is_small(operation: Operation) -> bool:
    (x,) = operation.inputs
    kinds = "b" if operation.kind in ("reduce_or", "reduce_and") else "fi"
    return x.dtype.kind in kinds and fits([x, *operation.outputs])


def _over(builder: Builder, opcode: str, identity: Any, x: View, axes: tuple[int, ...]) -> View:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    if math.prod(x.shape[axis] for axis in axes) == 1:
        return x.transposed(kept)
    return reduce(builder, opcode, identity, x.transposed([*kept, *axes]), len(kept))


@rule(*(f"reduce_{name}" for name in _COMBINERS), accepts=_is_small, gain=4)
def _reduce(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    return _over(builder, *_combiner(operation), builder.view(x), operation.params["axes"])


@rule("argmax", "argmin", accepts=_is_small, gain=4)
def _position(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    (axis,), view = operation.params["axes"], builder.view(x)
    opcodes, size = OPCODES[operation.inputs[0].dtype.kind], x.shape[axis]
    kept = [other for other in range(len(x.shape)) if other != axis]
    best = _over(builder, *_combiner(operation), view, (axis,)).broadcast(x.shape, kept)
    # A NaN beats every number, and equals nothing.
    wins = builder.map(
        "integers.either", builder.map(opcodes["eq"], view, best), builder.map(opcodes["ne"], view, view)
    )
    positions = builder.constant(np.arange(size), np.int32).broadcast(x.shape, [axis])
    winners = builder.map("select", wins, builder.constant(size, np.int32), positions)
    return _over(builder, "integers.min", np.int32(size), winners, (axis,))


def _has_small_windows(operation: Operation) -> bool:
    window = math.prod(operation.params["window_dimensions"])
    return _is_small(operation) and operation.outputs[0].size * window <= 16 * MOST_ELEMENTS


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", accepts=_has_small_windows, gain=4)
def _windows(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    params, shape, (opcode, identity) = operation.params, operation.outputs[0].shape, _combiner(operation)
    edges = [(*edge, step - 1) for edge, step in zip(params["padding"], params["base_dilation"], strict=True)]
    view = builder.view(pad(builder, x, builder.constant(identity), edges))
    steps = (*params["window_strides"], *params["window_dilation"])
    strides = tuple(stride * int(step) for stride, step in zip(view.strides * 2, steps, strict=True))
    windows = view._replace(shape=(*shape, *map(int, params["window_dimensions"])), strides=strides)
    return _over(builder, opcode, identity, windows, tuple(range(len(shape), 2 * len(shape))))


@rule("cumsum", "cumprod", "cummax", "cummin", accepts=_is_small, gain=4)
def _running(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    axis, reverse, (opcode, _) = operation.params["axis"], operation.params["reverse"], _combiner(operation)
    view, size = builder.view(x), x.shape[axis]
    view = view.flipped(axis) if reverse else view
    # Each round doubles the length of the runs that are complete.
    for done in (1 << i for i in range((size - 1).bit_length())):
        rest = builder.map(opcode, view.sliced(axis, 0, size - done), view.sliced(axis, done, size - done))
        view = builder.view(join([view.sliced(axis, 0, done), rest], axis))
    return view.flipped(axis) if reverse else view
