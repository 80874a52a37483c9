"""Runs a graph of symbolic sizes on padded arrays, so that padding changes no result."""

from jaxrt.graph.padding import indexing, loops, mixing, shapes
from jaxrt.graph.padding.site import PaddingError, Sizes, run_padded
from jaxrt.graph.padding.sizes import size_at
from jaxrt.graph.padding.template import Template

__all__ = [
    "PaddingError",
    "Sizes",
    "Template",
    "indexing",
    "loops",
    "mixing",
    "run_padded",
    "shapes",
    "size_at",
]
