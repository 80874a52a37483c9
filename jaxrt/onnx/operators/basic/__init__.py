"""The operators that any array library has."""

from jaxrt.onnx.operators.basic import arithmetic, shapes

__all__ = ["arithmetic", "shapes"]
