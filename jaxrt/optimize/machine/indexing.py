"""Rules for reading and writing at positions that are only known while running."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from jaxrt.graph import Operation, Value
from jaxrt.graph.kinds import SCATTERS
from jaxrt.kernels.machine import View, kind_of
from jaxrt.optimize.machine.arithmetic import OPCODES
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.narrow import wrapped
from jaxrt.optimize.machine.rules import fits, never, rule
from jaxrt.optimize.machine.tensors import Operand, reshape

MOST_LOOKUPS = 1024

_COMBINERS = {"scatter": None} | {kind: kind.removeprefix("scatter-") for kind in SCATTERS[1:]}


def _are_signed(indices: Sequence[Value]) -> bool:
    return all(index.dtype.kind == "i" for index in indices)


def _part(emitter: Emitter, x: View, starts: Sequence[Operand], shape: Sequence[int]) -> View:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        index = emitter.view(start)
        if index.buffer.words is None:
            x = emitter.window(x, axis, index, size)
        else:
            x = x.sliced(axis, min(max(index.read(index.buffer.words).item(), 0), x.shape[axis] - size), size)
    return x


def _to_update(emitter: Emitter, operation: Operation, x: Operand) -> View:
    return emitter.view(x) if operation.inputs[0] in emitter.overwritten else emitter.write(fresh(x.shape), x)


def _starts(emitter: Emitter, row: View, axes: Sequence[int], rank: int) -> list[View]:
    """Where a window starts along each axis, given a `row [1, len(axes)]` of indices."""
    starts = [emitter.constant(0, np.int32)] * rank
    for column, axis in enumerate(axes):
        starts[axis] = row.sliced(1, column, 1)
    return starts


def _inside(emitter: Emitter, rows: View, lasts: Sequence[int]) -> Iterator[View]:
    """For each column of `rows`, whether its indices lie between 0 and the last one."""
    for column, last in enumerate(lasts):
        start = rows.sliced(1, column, 1).transposed([0])
        yield emitter.map("naturals.le", start, emitter.constant(last, np.int32))


@rule("dynamic_slice", able=lambda operation: _are_signed(operation.inputs[1:]), gain=1)
def _read(emitter: Emitter, operation: Operation, x: Operand, *starts: Operand) -> Operand:
    part = _part(emitter, emitter.view(x), starts, operation.outputs[0].shape)
    return emitter.write(fresh(part.shape), part) if operation.inputs[0] in emitter.overwritten else part


# This pays only for a small operand, which it copies, where XLA can write into a large one in place.
@rule("dynamic_update_slice", able=lambda operation: _are_signed(operation.inputs[2:]), gain=1)
def _update(emitter: Emitter, operation: Operation, x: Operand, update: Operand, *starts: Operand) -> Operand:
    out = _to_update(emitter, operation, x)
    emitter.write(_part(emitter, out, starts, update.shape), update)
    return out


def _is_plain_gather(operation: Operation) -> bool:
    (x, indices), numbers = operation.inputs, operation.params["dimension_numbers"]
    return not numbers.operand_batching_dims and x.size > 0 and _are_signed([indices])


def _is_small_gather(operation: Operation) -> bool:
    return fits(operation.inputs[1:], MOST_LOOKUPS) and fits(operation.outputs)


@rule("gather", able=_is_plain_gather, pays=_is_small_gather, gain=2)
def _gather(emitter: Emitter, operation: Operation, x: Operand, indices: Operand) -> Operand:
    params, (result,) = operation.params, operation.outputs
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    *batch, width = indices.shape
    count, table, axes = math.prod(batch), emitter.view(x), numbers.start_index_map
    rows = emitter.view(reshape(indices, (count, width)))
    slices = fresh((count, *sizes))
    with emitter.repeat(count) as i:
        starts = _starts(emitter, emitter.window(rows, 0, i, 1), axes, len(sizes))
        place = emitter.window(slices, 0, i, 1).transposed(range(1, 1 + len(sizes)))
        emitter.write(place, _part(emitter, table, starts, sizes))

    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        filler = emitter.constant(params["fill_value"], result.dtype)
        for inside in _inside(emitter, rows, [x.shape[axis] - sizes[axis] for axis in axes]):
            slices = emitter.map("select", inside.broadcast(slices.shape), filler, slices)

    offsets = list(numbers.offset_dims)
    order = [axis for axis in range(result.ndim) if axis not in offsets] + offsets
    gathered = reshape(slices, [result.shape[axis] for axis in order])
    return emitter.transpose(gathered, np.argsort(order).tolist())


def is_plain_scatter(operation: Operation) -> bool:
    """Whether its indices are int32 `[count, width]`, and its updates `[count, *window]` of full rank."""
    (x, indices, _), numbers = operation.inputs, operation.params["dimension_numbers"]
    whole = tuple(numbers.update_window_dims) == tuple(range(1, 1 + x.ndim))
    return whole and indices.ndim == 2 and indices.dtype == np.int32 and not applies_function(operation)


def applies_function(scatter: Operation) -> bool:
    """Whether it comes from `x.at[...].apply`."""
    return scatter.kind == "scatter" and scatter.params["update_jaxpr"] is not None


@rule(*SCATTERS, able=is_plain_scatter, pays=never, gain=2)
def _scatter(
    emitter: Emitter, operation: Operation, x: Operand, indices: Operand, updates: Operand
) -> Operand:
    """As in XLA, windows are written in order, and one that is partly outside is dropped whole."""
    params, dtype, combiner = operation.params, operation.outputs[0].dtype, _COMBINERS[operation.kind]
    axes, (count, *sizes) = params["dimension_numbers"].scatter_dims_to_operand_dims, updates.shape
    rows, slices, out = emitter.view(indices), emitter.view(updates), _to_update(emitter, operation, x)
    kept = emitter.constant(1, np.int32).broadcast([count])
    if params["mode"] != lax.GatherScatterMode.CLIP:
        for inside in _inside(emitter, rows, [x.shape[axis] - sizes[axis] for axis in axes]):
            kept = emitter.map("integers.both", kept, inside)
    opcodes = OPCODES[kind_of(dtype)]
    opcodes = opcodes | {"add": opcodes["or"], "mul": opcodes["and"]} if dtype.kind == "b" else opcodes
    with emitter.repeat(count) as i, emitter.when(emitter.window(kept, 0, i, 1), 1):
        place = _part(emitter, out, _starts(emitter, emitter.window(rows, 0, i, 1), axes, len(sizes)), sizes)
        new = emitter.window(slices, 0, i, 1).transposed(range(1, 1 + len(sizes)))
        emitter.write(
            place, wrapped(emitter, emitter.map(opcodes[combiner], place, new), dtype) if combiner else new
        )
    return out
