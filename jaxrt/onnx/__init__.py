"""ONNX files as ordinary models. Start at `loading.py`, and at `table.py` to add an operator."""

from jaxrt.errors import require

require("onnx", "onnx", "Running an ONNX model")

from jaxrt.onnx import backend  # noqa: E402
from jaxrt.onnx.loading import load  # noqa: E402
from jaxrt.onnx.model import OnnxModel  # noqa: E402

__all__ = ["OnnxModel", "backend", "load"]
