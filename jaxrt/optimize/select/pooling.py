"""Gives large max poolings to the native kernel."""

import functools
import math

import numpy as np

from jaxrt.graph import Operation
from jaxrt.kernels.convolution import FAMILY, MAX_AXES, MAX_POOLED, Slide, max_pool
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects

_LEAST_INPUT = 32_768
_LEAST_CHANNELS = 16
"""The kernel's vectors lie along the channels."""

_PARAMS = ("window_dimensions", "window_strides", "padding", "window_dilation", "base_dilation")


@selects(FAMILY, "reduce_window_max")
def native_pooling(editor: Rewriter, poolings: list[Operation]) -> None:
    """Replaces the float32 max poolings whose first axis is a batch and whose last holds the channels."""
    for pooling in poolings:
        (x,), (y,) = pooling.inputs, pooling.outputs
        if x.dtype != np.float32 or editor.is_static(x) or not 1 <= x.ndim - 2 <= MAX_AXES:
            continue
        batch, *window, channels = map(Slide, *(pooling.params[name] for name in _PARAMS))
        large = x.size * (editor.target.lanes or 1) >= _LEAST_INPUT and x.shape[-1] >= _LEAST_CHANNELS
        if large and batch == channels == Slide() and math.prod(slide.taps for slide in window) <= MAX_POOLED:
            editor.replace(y, functools.partial(max_pool, window=window), x)
