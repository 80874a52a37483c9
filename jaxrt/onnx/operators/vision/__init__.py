"""Operators that read an image between its pixels, or in boxes."""

from jaxrt.onnx.operators.vision import boxes, resize, sampling

__all__ = ["boxes", "resize", "sampling"]
