"""The operators that any array library has, and control flow."""

from jaxrt.onnx.operators.basic import (
    activations,
    arithmetic,
    casts,
    control,
    draws,
    filled,
    indexing,
    layout,
    logic,
    products,
    reductions,
    selection,
    sequences,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "casts",
    "control",
    "draws",
    "filled",
    "indexing",
    "layout",
    "logic",
    "products",
    "reductions",
    "selection",
    "sequences",
    "shapes",
]
