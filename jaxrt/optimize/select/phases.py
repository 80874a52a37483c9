"""Writes a transposed convolution as a plain one with a set of channels for each phase of its stride."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrt.graph import Operation
from jaxrt.kernels.convolution import FAMILY
from jaxrt.optimize.patterns.channels import channels_last
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects


@selects(FAMILY, "conv_general_dilated")
def split_phases(editor: Rewriter, convolutions: list[Operation]) -> None:
    """Takes those whose kernel is whole strides long, so that no zero has to be added to it."""
    for operation in convolutions:
        (x, kernel), (y,), params = operation.inputs, operation.outputs, operation.params
        steps, taps = (
            params["lhs_dilation"],
            (kernel.shape[axis] for axis in params["dimension_numbers"][1][2:]),
        )
        others = (*params["window_strides"], *params["rhs_dilation"])
        is_plain = max(params["feature_group_count"], params["batch_group_count"], *others) == 1
        is_whole = all(size % step == 0 for size, step in zip(taps, steps, strict=True))
        is_layer = editor.is_static(kernel) and all(v.dtype == np.float32 and v.size for v in (x, kernel, y))
        if is_plain and is_whole and is_layer and math.prod(steps) > 1:
            editor.replace(y, partial(_by_phases, params), x, kernel)


def _by_phases(params: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    x_axes, (outputs, inputs, *space), y_axes = params["dimension_numbers"]
    steps, rank = params["lhs_dilation"], len(space)
    kernel = kernel.transpose(*space, inputs, outputs)
    *sizes, depth, width = kernel.shape
    taps = [size // step for size, step in zip(sizes, steps, strict=True)]
    # Phase p of an output reads the taps that are p short of a stride's end.
    firsts, seconds = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    kernel = lax.rev(kernel.reshape(*_woven(taps, steps), depth, width), seconds)
    kernel = kernel.transpose(*firsts, 2 * rank, *seconds, 2 * rank + 1).reshape(*taps, depth, -1)

    last = (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        x.transpose(channels_last(x_axes)),
        kernel,
        (1,) * rank,
        [(count - 1, count - 1) for count in taps],
        dimension_numbers=lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last),
        precision=params["precision"],
    )
    batch, *places, _ = y.shape
    y = y.reshape(batch, *places, *steps, width)
    y = y.transpose(0, *_woven(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), 2 * rank + 1)
    y = y.reshape(batch, *np.multiply(places, steps).tolist(), width)
    crops = [
        (low - size + 1, high - size + 1, 0)
        for (low, high), size in zip(params["padding"], sizes, strict=True)
    ]
    if np.any(crops):
        y = lax.pad(y, np.float32(0), [(0, 0, 0), *crops, (0, 0, 0)])
    return y.transpose(np.argsort(channels_last(y_axes)))


def _woven(firsts: Any, seconds: Any) -> list[int]:
    return [each for pair in zip(firsts, seconds, strict=True) for each in pair]
