"""Operators that read an image between its pixels, or in boxes."""

from jaxrt.onnx.operators.vision import resize

__all__ = ["resize"]
