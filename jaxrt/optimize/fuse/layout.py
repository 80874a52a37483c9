"""Rules for the operations that only move data. Most give a new view, and emit nothing."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxrt.graph import Operation
from jaxrt.kernels.machine import View
from jaxrt.optimize.fuse.builder import Builder, fresh
from jaxrt.optimize.fuse.rules import MOST_COPIED, MOST_ELEMENTS, fits, rule
from jaxrt.optimize.fuse.tensors import Tensor, join, reshape


def _copyable(operation: Operation) -> bool:
    return all(value.size <= MOST_COPIED for value in operation.outputs)


def _shufflable(operation: Operation) -> bool:
    return all(value.size <= 4 * MOST_ELEMENTS for value in operation.outputs)


@rule("copy", "stop_gradient", "name", "bitcast_convert_type", accepts=_copyable)
def _same(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    return x


@rule("filled", accepts=lambda operation: fits(operation.outputs))
def _cache(builder: Builder, operation: Operation, cache: Tensor, count: Tensor) -> Tensor:
    # A larger cache is left to the attention kernel, which skips its empty part.
    return cache


@rule("reshape", "squeeze", accepts=_copyable)
def _reshape(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    if operation.kind == "reshape" and operation.params["dimensions"] is not None:
        x = builder.transpose(x, operation.params["dimensions"])
    return reshape(x, operation.outputs[0].shape)


@rule("broadcast_in_dim", accepts=_shufflable)
def _broadcast(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    (before,), (after,) = operation.inputs, operation.outputs
    axes = operation.params["broadcast_dimensions"]
    if before.size == after.size and list(axes) == sorted(axes):
        return reshape(x, after.shape)
    return builder.view(x).broadcast(after.shape, axes)


@rule("transpose", accepts=_shufflable)
def _transpose(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    return builder.transpose(x, operation.params["permutation"])


@rule("rev", accepts=_shufflable)
def _reverse(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    view = builder.view(x)
    for axis in operation.params["dimensions"]:
        view = view.flipped(axis)
    return view


@rule("slice", accepts=_copyable)
def _slice(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    starts, steps = operation.params["start_indices"], operation.params["strides"]
    for axis, size in enumerate(operation.outputs[0].shape):
        x = builder.slice(x, axis, int(starts[axis]), size, int(steps[axis]) if steps else 1)
    return x


@rule("split", accepts=_copyable)
def _split(builder: Builder, operation: Operation, x: Tensor) -> list[Tensor]:
    axis = operation.params["axis"]
    sizes = [value.shape[axis] for value in operation.outputs]
    starts = itertools.accumulate(sizes, initial=0)
    return [builder.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule("unstack", accepts=_copyable)
def _unstack(builder: Builder, operation: Operation, x: Tensor) -> list[Tensor]:
    axis = operation.params["axis"]
    return [reshape(builder.slice(x, axis, i, 1), out.shape) for i, out in enumerate(operation.outputs)]


@rule("concatenate", accepts=_copyable)
def _concatenate(builder: Builder, operation: Operation, *parts: Tensor) -> Tensor:
    return join(parts, operation.params["dimension"])


@rule("stack", accepts=_shufflable)
def _stack(builder: Builder, operation: Operation, *parts: Tensor) -> Tensor:
    axis = operation.params["axis"]
    return join([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule("tile", accepts=_shufflable)
def _tile(builder: Builder, operation: Operation, x: Tensor) -> Tensor:
    pairs = [size for pair in zip(operation.params["reps"], x.shape, strict=True) for size in pair]
    return reshape(builder.view(x).broadcast(pairs, range(1, len(pairs), 2)), operation.outputs[0].shape)


@rule("iota", accepts=_shufflable)
def _iota(builder: Builder, operation: Operation) -> Tensor:
    (out,), axis = operation.outputs, operation.params["dimension"]
    return builder.constant(np.arange(out.shape[axis]), out.dtype).broadcast(out.shape, [axis])


@rule("pad", accepts=_shufflable)
def _pad(builder: Builder, operation: Operation, x: Tensor, filler: Tensor) -> Tensor:
    return pad(builder, x, builder.view(filler), operation.params["padding_config"])


def pad(builder: Builder, x: Tensor, filler: View, config: Sequence[Sequence[int]]) -> Tensor:
    """As `lax.pad`: each axis has its low, high and interior padding, and negative amounts crop."""
    steps = [int(interior) + 1 for _, _, interior in config]
    spread = [max((size - 1) * step + 1, 0) for size, step in zip(x.shape, steps, strict=True)]
    if tuple(spread) != x.shape:
        places = whole = builder.write(fresh(spread), filler.broadcast(spread))
        for axis, step in enumerate(steps):
            places = places.sliced(axis, 0, x.shape[axis], step)
        builder.write(places, x)
        x = whole
    for axis, (low, high, _) in enumerate(config):
        before, after = ((*x.shape[:axis], max(int(size), 0), *x.shape[axis + 1 :]) for size in (low, high))
        size = x.shape[axis] + int(low + high)
        x = join([filler.broadcast(before), x, filler.broadcast(after)], axis)
        x = builder.slice(x, axis, max(-int(low), 0), size)
    return x
