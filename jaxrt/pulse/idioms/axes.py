"""Follows one axis back through the operations that treat each place along it by itself."""

import math

from jaxrt.graph import Operation
from jaxrt.graph.axes import other_axes, product_axes, window_axes
from jaxrt.graph.kinds import ELEMENTWISE, REDUCTIONS, SCATTERS


def feeding(operation: Operation, axis: int) -> list[int | None] | None:
    """For each input, its axis that becomes the result's `axis`, if it has one.

    It is `None` unless each place along that axis is made alike, from the same place of the inputs.
    """
    kind, params, inputs = operation.kind, operation.params, operation.inputs
    shape = operation.outputs[0].shape

    def having(*axes: int | None) -> list[int | None]:
        pairs = zip(inputs, axes, strict=True)
        return [a if a is not None and x.ndim and x.shape[a] == shape[axis] else None for x, a in pairs]

    if kind in ELEMENTWISE or (kind == "concatenate" and params["dimension"] != axis):
        return having(*[axis] * len(inputs))
    if kind == "dot_general":
        return [{new: old for old, new in places.items()}.get(axis) for places in product_axes(operation)]
    if kind == "broadcast_in_dim":
        return having({int(new): old for old, new in enumerate(params["broadcast_dimensions"])}.get(axis))
    if kind == "transpose":
        return [int(params["permutation"][axis])]
    if kind == "squeeze" or kind in REDUCTIONS:
        return [other_axes(inputs[0], params["dimensions" if kind == "squeeze" else "axes"])[axis]]
    if kind == "stack" and params["axis"] != axis:
        return [axis - (axis > params["axis"])] * len(inputs)
    if kind == "reshape":
        old, lead = inputs[0].shape, math.prod(shape[:axis])
        same = [a for a, size in enumerate(old) if (size, math.prod(old[:a])) == (shape[axis], lead)]
        return [same[0]] if same else None
    if kind == "slice" and inputs[0].shape[axis] == shape[axis]:
        return [axis]
    if kind == "rev" and axis not in params["dimensions"]:
        return [axis]
    if kind == "pad" and not any(params["padding_config"][axis]):
        return [axis, None]
    if kind == "gather":
        return _gather(operation, axis)
    if kind in SCATTERS:
        own = window_axes(operation).get(axis)
        return [axis, None, own] if own is not None and inputs[2].shape[own] == shape[axis] else None
    return None


def _gather(operation: Operation, axis: int) -> list[int | None] | None:
    numbers, x, result = operation.params["dimension_numbers"], operation.inputs[0], operation.outputs[0]
    if axis in numbers.offset_dims:
        own = {new: old for old, new in window_axes(operation).items()}[axis]
        return [own, None] if x.shape[own] == result.shape[axis] else None
    row = other_axes(result, numbers.offset_dims).index(axis)
    batches = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    return [batches.get(row), row]
