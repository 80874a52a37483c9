"""The operators, in a file for each family. `jaxrt/onnx/table.py` says how one is written."""

from jaxrt.onnx.operators import basic, layers, microsoft, ml, vision

__all__ = ["basic", "layers", "microsoft", "ml", "vision"]
