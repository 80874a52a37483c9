"""Rules for reading and writing at positions that are only known while running."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from jaxrt.graph import Operation, Value
from jaxrt.kernels.machine import View
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.rules import MOST_ELEMENTS, fits, rule
from jaxrt.optimize.machine.tensors import Operand, reshape

_MOST_LOOKUPS = 1024


def _is_small(operation: Operation, indices: Sequence[Value]) -> bool:
    # An update copies its whole operand, where XLA can write into a large one in place.
    return all(index.dtype.kind == "i" for index in indices) and fits(operation.outputs, MOST_ELEMENTS)


def _part(emitter: Emitter, x: View, starts: Sequence[Operand], shape: Sequence[int]) -> View:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        index = emitter.view(start)
        if index.buffer.words is None:
            x = emitter.window(x, axis, index, size)
        else:
            x = x.sliced(axis, min(max(index.read(index.buffer.words).item(), 0), x.shape[axis] - size), size)
    return x


@rule("dynamic_slice", accepts=lambda operation: _is_small(operation, operation.inputs[1:]), gain=1)
def _read(emitter: Emitter, operation: Operation, x: Operand, *starts: Operand) -> Operand:
    return _part(emitter, emitter.view(x), starts, operation.outputs[0].shape)


@rule("dynamic_update_slice", accepts=lambda operation: _is_small(operation, operation.inputs[2:]), gain=1)
def _update(emitter: Emitter, operation: Operation, x: Operand, update: Operand, *starts: Operand) -> Operand:
    out = emitter.write(fresh(x.shape), x)
    emitter.write(_part(emitter, out, starts, update.shape), update)
    return out


def _is_small_gather(operation: Operation) -> bool:
    (x, indices), numbers = operation.inputs, operation.params["dimension_numbers"]
    plain = not numbers.operand_batching_dims and x.size > 0
    return plain and fits([indices], _MOST_LOOKUPS) and _is_small(operation, [indices])


@rule("gather", accepts=_is_small_gather, gain=2)
def _gather(emitter: Emitter, operation: Operation, x: Operand, indices: Operand) -> Operand:
    params, (result,) = operation.params, operation.outputs
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    *batch, width = indices.shape
    count, table = math.prod(batch), emitter.view(x)
    rows = emitter.view(reshape(indices, (count, width)))
    slices = fresh((count, *sizes))
    with emitter.repeat(count) as i:
        row = emitter.window(rows, 0, i, 1)
        starts = [emitter.constant(0, np.int32)] * len(sizes)
        for column, axis in enumerate(numbers.start_index_map):
            starts[axis] = row.sliced(1, column, 1)
        place = emitter.window(slices, 0, i, 1).transposed(range(1, 1 + len(sizes)))
        emitter.write(place, _part(emitter, table, starts, sizes))

    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        filler = emitter.constant(params["fill_value"], result.dtype)
        for column, axis in enumerate(numbers.start_index_map):
            start = rows.sliced(1, column, 1).transposed([0])
            above = emitter.map("integers.le", emitter.constant(0, np.int32), start)
            below = emitter.map("integers.le", start, emitter.constant(x.shape[axis] - sizes[axis], np.int32))
            inside = emitter.map("integers.both", above, below).broadcast(slices.shape)
            slices = emitter.map("select", inside, filler, slices)

    offsets = list(numbers.offset_dims)
    order = [axis for axis in range(result.ndim) if axis not in offsets] + offsets
    gathered = reshape(slices, [result.shape[axis] for axis in order])
    return emitter.transpose(gathered, np.argsort(order).tolist())
