"""The layers of neural networks."""

from jaxrt.onnx.operators.layers import (
    attention,
    convolution,
    decoders,
    norms,
    packed,
    pooling,
    quantized,
    recurrent,
    signals,
    training,
)

__all__ = [
    "attention",
    "convolution",
    "decoders",
    "norms",
    "packed",
    "pooling",
    "quantized",
    "recurrent",
    "signals",
    "training",
]
