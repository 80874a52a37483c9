"""Rules for matrix products and convolutions. Both are sums over views that share a shape."""

import math

import numpy as np

from jaxrt.graph import Operation
from jaxrt.graph.axes import product_axes
from jaxrt.kernels.machine import View, kind_of
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.layout import pad
from jaxrt.optimize.machine.rules import MOST_COPIED, MOST_ELEMENTS, fits, rule
from jaxrt.optimize.machine.sums import contract, contract_integers
from jaxrt.optimize.machine.tensors import Operand, reshape
from jaxrt.optimize.patterns.channels import channels_last

MOST_MULTIPLIES = 1 << 20
_MOST_BATCHES = 256
"""Each product of a batch is an instruction of its own."""

_EXACT = ("DEFAULT", "F32_F32_F32", "F64_F64_F64")


def _is_plain(operation: Operation) -> bool:
    # An explicit algorithm may round its operands.
    precision = operation.params["precision"]
    exact = "Algorithm" not in type(precision).__name__ or getattr(precision, "name", "") in _EXACT
    alike = len({kind_of(value.dtype) for value in (*operation.inputs, *operation.outputs)}) == 1
    return exact and alike and operation.params.get("batch_group_count", 1) == 1


def _contract(emitter: Emitter, operation: Operation, start: View, x: View, y: View) -> Operand:
    kind = kind_of(operation.outputs[0].dtype)
    if kind == "f":
        return contract(emitter, start, x, y)
    return contract_integers(emitter, start, x, y, "integers.either" if kind == "b" else "integers.add")


def _is_small(operation: Operation, depth: int) -> bool:
    (out,) = operation.outputs
    floats = all(value.dtype.kind == "f" for value in (*operation.inputs, out))
    small = fits(operation.inputs, MOST_COPIED) and fits([out], 4 * MOST_ELEMENTS)
    return floats and small and out.size * depth <= MOST_MULTIPLIES


def _is_small_product(operation: Operation) -> bool:
    (summed, _), (batch, _) = operation.params["dimension_numbers"]
    depth, batches = (math.prod(operation.inputs[0].shape[axis] for axis in axes) for axes in (summed, batch))
    return batches <= _MOST_BATCHES and _is_small(operation, depth)


@rule("dot_general", able=_is_plain, pays=_is_small_product, gain=16)
def _product(
    emitter: Emitter, operation: Operation, x: Operand, y: Operand, start: Operand | None = None
) -> Operand:
    out, summed = operation.outputs[0].shape, operation.params["dimension_numbers"][0]
    shape, views = (*out, *(x.shape[axis] for axis in summed[0])), []
    for tensor, places, own in zip((x, y), product_axes(operation), summed, strict=True):
        places |= {axis: place for place, axis in enumerate(own, len(out))}
        views.append(emitter.view(tensor).broadcast(shape, (places[axis] for axis in sorted(places))))
    return _contract(emitter, operation, _start(emitter, operation, start), *views)


def _is_small_convolution(operation: Operation) -> bool:
    kernel = operation.inputs[1]
    features = kernel.shape[operation.params["dimension_numbers"].rhs_spec[0]]
    return _is_small(operation, kernel.size // max(features, 1))


@rule("conv_general_dilated", able=_is_plain, pays=_is_small_convolution, gain=32)
def _convolution(
    emitter: Emitter, operation: Operation, x: Operand, kernel: Operand, start: Operand | None = None
) -> Operand:
    params, groups = operation.params, operation.params["feature_group_count"]
    x_axes, kernel_axes, out_axes = params["dimension_numbers"]
    batch, features, *places = (operation.outputs[0].shape[axis] for axis in out_axes)
    weights = emitter.view(kernel).transposed(kernel_axes)
    _, channels, *taps = weights.shape

    x = emitter.transpose(x, channels_last(x_axes))
    edges = [(*edge, step - 1) for edge, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = pad(emitter, x, emitter.constant(0, np.float32), [(0, 0, 0), *edges, (0, 0, 0)])
    dilations = list(params["rhs_dilation"])
    for axis, size in enumerate(places):
        # One new frame of a stream reads only its taps, so the history between them need not be joined.
        if size == 1:
            x, dilations[axis] = emitter.slice(x, axis + 1, 0, taps[axis], dilations[axis]), 1

    image = emitter.view(x)
    x_batch, *x_places, x_channel = image.strides
    w_feature, w_channel, *w_taps = weights.strides
    slides, reaches = (
        np.multiply(x_places, n).astype(int).tolist() for n in (params["window_strides"], dilations)
    )
    width = features // groups
    shape = (batch, *places, groups, width, *taps, channels)
    left = (x_batch, *slides, channels * x_channel, 0, *reaches, x_channel)
    right = (0, *(0 for _ in places), width * w_feature, w_feature, *w_taps, w_channel)
    views = image._replace(shape=shape, strides=left), weights._replace(shape=shape, strides=right)
    order = channels_last(out_axes)
    start = emitter.view(
        reshape(_start(emitter, operation, start).transposed(order), shape[: len(order) + 1])
    )
    out = reshape(_contract(emitter, operation, start, *views), (batch, *places, features))
    return emitter.transpose(out, np.argsort(order).tolist())


def _start(emitter: Emitter, operation: Operation, start: Operand | None) -> View:
    view = emitter.constant(0, np.float32) if start is None else emitter.view(start)
    return view.broadcast(operation.outputs[0].shape)
