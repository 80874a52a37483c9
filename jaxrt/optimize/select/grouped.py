"""Writes a product with one matrix of weights for each group of channels as a grouped convolution."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrt.graph import Operation
from jaxrt.graph.axes import other_axes
from jaxrt.kernels.convolution import FAMILY, PANEL
from jaxrt.optimize.patterns.matrices import is_float_product
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects

_LEAST_ROWS = 8


@selects(FAMILY, "dot_general")
def convolve_groups(editor: Rewriter, products: list[Operation]) -> None:
    """XLA would transpose both the operand and the result, to make the groups a batch."""
    for operation in filter(is_float_product, products):
        static = [editor.is_static(x) for x in operation.inputs]
        if static[0] == static[1] or any(
            x.dtype != np.float32 for x in (*operation.inputs, *operation.outputs)
        ):
            continue
        side, (contracted, batch) = static.index(True), operation.params["dimension_numbers"]
        x, weights = operation.inputs[1 - side], operation.inputs[side]
        groups, depth = (math.prod(x.shape[axis] for axis in axes[1 - side]) for axes in (batch, contracted))
        rows, columns = (value.size // (groups * depth) for value in (x, weights))
        x_axes = (
            *other_axes(x, contracted[1 - side], batch[1 - side]),
            *batch[1 - side],
            *contracted[1 - side],
        )
        is_in_order = list(x_axes) == sorted(x_axes)
        if groups > 1 and is_in_order and rows >= _LEAST_ROWS and columns >= PANEL:
            order = (*contracted[side], *batch[side], *other_axes(weights, contracted[side], batch[side]))
            run = partial(_convolved, order, (groups, rows, depth), side, operation.outputs[0].shape)
            editor.replace(operation.outputs[0], run, x, weights)


def _convolved(
    order: Any, sizes: tuple[int, int, int], side: int, shape: Any, x: jax.Array, weights: jax.Array
) -> jax.Array:
    groups, rows, depth = sizes
    y = lax.conv_general_dilated(
        x.reshape(1, rows, groups * depth),
        weights.transpose(order).reshape(1, depth, -1),
        (1,),
        "VALID",
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=groups,
    )
    return y.reshape(rows, groups, -1).transpose((1, 0, 2) if side else (1, 2, 0)).reshape(shape)
