"""Convolutions: plain, transposed and causal, and the sum of overlapping blocks."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.onnx.operators.layers.windows import Padding, PerAxis, Sliding, along, halves, per_axis
from jaxrt.onnx.table import Array, Ints, operator
from jaxrt.onnx.values import OperatorError


def kernel_of(w: Array, kernel_shape: PerAxis) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise OperatorError(
            f"`kernel_shape` is {list(kernel_shape)}, but its weights have the shape {w.shape}."
        )
    return tuple(w.shape[2:])


def biased(y: Array, bias: Array) -> Any:
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("Conv")
def convolve(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: Padding = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    window = Sliding.of(kernel_of(w, kernel_shape), strides, dilations, pads).over(x.shape, auto_pad)
    y = lax.conv_general_dilated(
        x, w, window.strides, window.pads, rhs_dilation=window.dilations, feature_group_count=group
    )
    return biased(y, bias)


@operator("ConvTranspose")
def _transposed(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: Padding = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    output_padding: PerAxis = None,
    output_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    window, rank = Sliding.of(kernel_of(w, kernel_shape), strides, dilations, pads), x.ndim - 2
    extras = per_axis("output_padding", output_padding, rank, 0)
    # Some exporters put the batch and the channels in `output_shape` too.
    wanted = output_shape and per_axis("output_shape", output_shape[-rank:], rank, 0)
    padding = []
    for axis, (span, stride, extra) in enumerate(zip(window.spans, window.strides, extras, strict=True)):
        crop = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if auto_pad.startswith("SAME") or wanted:
            total = span + extra + (stride * (x.shape[axis + 2] - 1) - wanted[axis] if wanted else -stride)
            # An output longer than the kernel reaches grows at its end.
            crop = halves(total, auto_pad == "SAME_UPPER") if total >= 0 else (0, total if wanted else 0)
        padding.append((span - 1 - crop[0], span - 1 - crop[1] + extra))
    inputs, outputs, *taps = w.shape
    w = w.reshape(group, inputs // group, outputs, *taps).swapaxes(1, 2)
    w = lax.rev(w.reshape(group * outputs, inputs // group, *taps), range(2, x.ndim))
    y = lax.conv_general_dilated(
        x, w, (1,) * rank, padding, window.strides, window.dilations, feature_group_count=group
    )
    return biased(y, bias)


@operator("CausalConvWithState")
def _causal(
    x: Array,
    w: Array,
    bias: Array = None,
    past: Array = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Any, Any]:
    kept = (w.shape[2] - 1) * dilation
    whole = jnp.pad(x, [(0, 0), (0, 0), (kept, 0)]) if past is None else jnp.concatenate([past, x], 2)
    y = convolve(whole, w, bias, group=x.shape[1], dilations=[dilation])
    return y if activation == "none" else jax.nn.silu(y), whole[:, :, x.shape[2] :]


def reads(window: Sliding, places: Sequence[Any]) -> list[Any]:
    """For each axis, the padded index that each tap reads at each place: `[*kernel, *places]`."""
    shape, rank = (*window.kernel, *places), len(places)
    return [
        lax.broadcasted_iota(jnp.int32, shape, axis) * dilation
        + lax.broadcasted_iota(jnp.int32, shape, rank + axis) * stride
        for axis, (dilation, stride) in enumerate(zip(window.dilations, window.strides, strict=True))
    ]


@operator("Col2Im")
def _overlap_add(
    x: Array,
    image: Ints,
    block: Ints,
    *,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Any:
    window = Sliding.of(block, strides, dilations, pads)
    places, channels = window.places(image), x.shape[1] // math.prod(window.kernel)
    padded = [size + sum(ends) for size, ends in zip(image, window.pads, strict=True)]
    blocks = x.reshape(x.shape[0], channels, *window.kernel, *places)
    total = jnp.zeros((x.shape[0], channels, *padded), x.dtype).at[:, :, *reads(window, places)].add(blocks)
    return total[:, :, *(slice(low, low + size) for size, (low, _) in zip(image, window.pads, strict=True))]
