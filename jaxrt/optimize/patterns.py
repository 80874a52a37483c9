"""Small questions that the passes ask about values, whichever way a model spells them."""

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Operation, Value
from jaxrt.optimize.editor import Editor

_ELEMENTWISE = frozenset(
    "add sub mul div neg max min abs and or not eq ne lt le gt ge select_n "  # noqa: SIM905
    "convert_element_type copy stop_gradient".split()
)


def is_reshape(operation: Operation) -> bool:
    """Whether an operation keeps every element, in order and in the same dtype."""
    match operation.kind:
        case "reshape":
            return operation.params["dimensions"] is None
        case "broadcast_in_dim":
            order = list(operation.params["broadcast_dimensions"])
            return operation.inputs[0].size == operation.outputs[0].size and order == sorted(order)
        case "convert_element_type":
            return bool(operation.inputs[0].dtype == operation.outputs[0].dtype)
        case kind:
            return kind in ("squeeze", "copy", "stop_gradient")


def before_reshapes(editor: Editor, value: Value) -> Value:
    """The earliest value with the same elements in the same order."""
    while (operation := editor.producer(value)) and is_reshape(operation):
        value = operation.inputs[0]
    return value


def scalar(editor: Editor, value: Value, *, compute: bool = True) -> float | None:
    """The one number that fills a float `value` for good, or `None`.

    Unless `compute` is false, that includes a number like `1 / jnp.sqrt(64)`.
    """
    while (operation := editor.producer(value)) and (
        operation.kind == "broadcast_in_dim" or is_reshape(operation)
    ):
        value = operation.inputs[0]
    if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    if value.constant is not None:
        return float(np.asarray(value.constant, value.dtype).item())
    return float(editor.data(value).item()) if compute and editor.is_constant(value) else None


def with_scalar(editor: Editor, operation: Operation) -> tuple[Value, float] | None:
    """The other operand of a commutative operation that has a `scalar` one, and that number."""
    for value, other in (operation.inputs, operation.inputs[::-1]):
        if value.shape == operation.outputs[0].shape and (number := scalar(editor, other)) is not None:
            return value, number
    return None


def scaling(editor: Editor, operation: Operation | None) -> tuple[Value, float] | None:
    """The operand and the factor, if an operation multiplies or divides by a finite, positive number."""
    found = None
    if operation and operation.kind == "mul":
        found = with_scalar(editor, operation)
    elif operation and operation.kind == "div" and (divisor := scalar(editor, operation.inputs[1])):
        found = operation.inputs[0], 1 / divisor
    if operation and found and found[0].shape == operation.outputs[0].shape and 0 < found[1] < math.inf:
        return found
    return None


def varying(editor: Editor, value: Value, depth: int = 12) -> frozenset[int]:
    """The axes along which `value` may vary. Along the others it only repeats itself."""
    axes = frozenset(axis for axis, size in enumerate(value.shape) if size != 1)
    operation = editor.producer(value)
    if operation is None or depth == 0:
        return axes
    inner = (varying(editor, x, depth - 1) for x in operation.inputs)
    if operation.kind == "iota":
        return axes & {operation.params["dimension"]}
    if operation.kind == "broadcast_in_dim":
        return frozenset(int(operation.params["broadcast_dimensions"][axis]) for axis in next(inner))
    if operation.kind == "transpose":
        return frozenset(operation.params["permutation"].index(axis) for axis in next(inner))
    if operation.kind in _ELEMENTWISE:
        return frozenset().union(*inner)
    if is_reshape(operation):
        return reshaped_axes(next(inner), operation.inputs[0].shape, value.shape)
    return axes


def reshaped_axes(axes: frozenset[int], old: Sequence[int], new: Sequence[int]) -> frozenset[int]:
    """The axes after a reshape that take over some part of `axes`."""
    touched = (after for before, after in reshape_groups(old, new) if not axes.isdisjoint(before))
    return frozenset(axis for after in touched for axis in after)


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the axes that a reshape merges or splits, in the smallest groups. Unit axes are left out."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    while olds and news:
        before, after = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            group, rest = (before, olds) if gap < 0 else (after, news)
            if not rest:
                return  # Only an empty array gets here.
            group.append(rest.pop(0))
        yield before, after


def other_axes(value: Value, *taken: Sequence[int]) -> tuple[int, ...]:
    """The axes of `value` that are in none of `taken`, such as the free axes of a product."""
    return tuple(axis for axis in range(value.ndim) if all(axis not in axes for axes in taken))
