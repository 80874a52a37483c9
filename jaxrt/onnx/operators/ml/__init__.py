"""The numeric operators of the domain `ai.onnx.ml`."""

from jaxrt.onnx.operators.ml import features, trees

__all__ = ["features", "trees"]
