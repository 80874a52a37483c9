"""The layers of neural networks."""

from jaxrt.onnx.operators.layers import convolution, norms, pooling, quantized, recurrent

__all__ = ["convolution", "norms", "pooling", "quantized", "recurrent"]
