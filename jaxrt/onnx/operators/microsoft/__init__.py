"""The operators of the domain `com.microsoft` that optimized and quantized exports hold."""

from jaxrt.onnx.operators.microsoft import attention, blocks, fused, quantized

__all__ = ["attention", "blocks", "fused", "quantized"]
