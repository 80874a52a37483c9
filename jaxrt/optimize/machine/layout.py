"""Rules for the operations that only move data. Most give a new view, and emit nothing."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxrt.graph import Operation
from jaxrt.graph.axes import changed
from jaxrt.kernels.machine import View
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.narrow import decoded, encoded
from jaxrt.optimize.machine.rules import MOST_COPIED, MOST_ELEMENTS, rule
from jaxrt.optimize.machine.tensors import Operand, join, reshape


def _at_most(elements: int) -> Callable[[Operation], bool]:
    return lambda operation: all(value.size <= elements for value in operation.outputs)


_copyable, _shufflable = _at_most(MOST_COPIED), _at_most(4 * MOST_ELEMENTS)


@rule("copy", "stop_gradient", "name", pays=_copyable)
def _same(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    return x


@rule("bitcast_convert_type", able=lambda op: op.inputs[0].shape == op.outputs[0].shape, pays=_copyable)
def _reinterpret(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    before, after = operation.inputs[0].dtype, operation.outputs[0].dtype
    return x if before == after else decoded(emitter, encoded(emitter, x, before), after)


@rule("filled")
def _cache(emitter: Emitter, operation: Operation, cache: Operand, count: Operand) -> Operand:
    # A larger cache is left to the attention kernel, which skips its empty part.
    return cache


@rule("reshape", "squeeze", pays=_copyable)
def _reshape(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    if operation.kind == "reshape" and operation.params["dimensions"] is not None:
        x = emitter.transpose(x, operation.params["dimensions"])
    return reshape(x, operation.outputs[0].shape)


@rule("broadcast_in_dim", pays=_shufflable)
def _broadcast(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    (before,), (after,) = operation.inputs, operation.outputs
    axes = operation.params["broadcast_dimensions"]
    if before.size == after.size and list(axes) == sorted(axes):
        return reshape(x, after.shape)
    return emitter.view(x).broadcast(after.shape, axes)


@rule("transpose", pays=_shufflable)
def _transpose(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    return emitter.transpose(x, operation.params["permutation"])


@rule("rev", pays=_shufflable)
def _reverse(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    view = emitter.view(x)
    for axis in operation.params["dimensions"]:
        view = view.flipped(axis)
    return view


@rule("slice", pays=_copyable)
def _slice(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    starts, steps = operation.params["start_indices"], operation.params["strides"]
    for axis, size in enumerate(operation.outputs[0].shape):
        x = emitter.slice(x, axis, int(starts[axis]), size, int(steps[axis]) if steps else 1)
    return x


@rule("split", pays=_copyable)
def _split(emitter: Emitter, operation: Operation, x: Operand) -> list[Operand]:
    axis = operation.params["axis"]
    sizes = [value.shape[axis] for value in operation.outputs]
    starts = itertools.accumulate(sizes, initial=0)
    return [emitter.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule("unstack", pays=_copyable)
def _unstack(emitter: Emitter, operation: Operation, x: Operand) -> list[Operand]:
    axis = operation.params["axis"]
    return [reshape(emitter.slice(x, axis, i, 1), out.shape) for i, out in enumerate(operation.outputs)]


@rule("concatenate", pays=_copyable)
def _concatenate(emitter: Emitter, operation: Operation, *parts: Operand) -> Operand:
    return join(parts, operation.params["dimension"])


@rule("stack", pays=_shufflable)
def _stack(emitter: Emitter, operation: Operation, *parts: Operand) -> Operand:
    axis = operation.params["axis"]
    return join([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule("tile", pays=_shufflable)
def _tile(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    pairs = [size for pair in zip(operation.params["reps"], x.shape, strict=True) for size in pair]
    return reshape(emitter.view(x).broadcast(pairs, range(1, len(pairs), 2)), operation.outputs[0].shape)


@rule("iota", pays=_shufflable)
def _iota(emitter: Emitter, operation: Operation) -> Operand:
    (out,), axis = operation.outputs, operation.params["dimension"]
    return emitter.constant(np.arange(out.shape[axis]), out.dtype).broadcast(out.shape, [axis])


@rule("pad", pays=_shufflable)
def _pad(emitter: Emitter, operation: Operation, x: Operand, filler: Operand) -> Operand:
    return pad(emitter, x, emitter.view(filler), operation.params["padding_config"])


def pad(emitter: Emitter, x: Operand, filler: View, config: Sequence[Sequence[int]]) -> Operand:
    """As `lax.pad`: each axis has its low, high and interior padding, and negative amounts crop."""
    steps = [int(interior) + 1 for _, _, interior in config]
    spread = [max((size - 1) * step + 1, 0) for size, step in zip(x.shape, steps, strict=True)]
    if tuple(spread) != x.shape:
        places = whole = emitter.write(fresh(spread), filler.broadcast(spread))
        for axis, step in enumerate(steps):
            places = places.sliced(axis, 0, x.shape[axis], step)
        emitter.write(places, x)
        x = whole
    for axis, (low, high, _) in enumerate(config):
        before, after = (changed(x.shape, axis, max(int(size), 0)) for size in (low, high))
        size = x.shape[axis] + int(low + high)
        x = join([filler.broadcast(before), x, filler.broadcast(after)], axis)
        x = emitter.slice(x, axis, max(-int(low), 0), size)
    return x
