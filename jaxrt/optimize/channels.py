"""Recognises what a model does to a convolution's result, channel by channel."""

from jaxrt.graph import Operation, Value
from jaxrt.optimize.editor import Editor


def other_operand(operation: Operation, value: Value) -> Value | None:
    """The `y` of an operation that reads as `value ∘ y` and keeps the shape and dtype of `value`."""
    first, second = operation.inputs
    (result,) = operation.outputs
    if first is second or (result.shape, result.dtype) != (value.shape, value.dtype):
        return None
    if first is value:
        return second
    return first if operation.kind in ("add", "add_any", "mul", "max", "min") else None


def per_channel(editor: Editor, value: Value, axis: int) -> Value | None:
    """If `value` varies only along `axis`, a value with just those numbers: one, or one a channel."""
    places = tuple(range(value.ndim))
    while spread := editor.producer(value, "broadcast_in_dim"):
        value = spread.inputs[0]
        places = tuple(places[place] for place in spread.params["broadcast_dimensions"])
    constant_elsewhere = all(
        size == 1 or place == axis for size, place in zip(value.shape, places, strict=True)
    )
    return value if constant_elsewhere else None
