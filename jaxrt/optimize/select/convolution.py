"""Gives large convolutions to the native kernel, with the norm, residual and clamp that follow them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Operation, Value, struct
from jaxrt.kernels.convolution import FAMILY, MAX_AXES, PANEL, Slide, convolve, is_depthwise, pack, unpack
from jaxrt.kernels.product import has_bfloat16_products
from jaxrt.optimize.contract import Target
from jaxrt.optimize.patterns.channels import channels_last, find_affine, other_operand, per_channel
from jaxrt.optimize.patterns.values import scalar
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects

_LEAST_WORK = 200_000
"""The multiply-adds below which a convolution is better run with the small operations around it."""

_LEAST_GROUPED_WORK = 20_000
"""The same with groups, which XLA runs tens of times more slowly."""

_LEAST_NARROW_WORK = 1 << 20
"""From here on, the empty part of a vector of very few output channels costs more than a call of XLA's."""

_LEAST_REUSE = 128
"""The output positions that it takes to repay the packing of a kernel that is not a weight."""


@dataclass(frozen=True)
class _Tail:
    """The operations after a convolution that its kernel does too. `result` is the last one's."""

    result: Value
    scale: Value | None = None
    bias: Value | None = None
    residual: Value | None = None
    low: float = -math.inf
    high: float = math.inf


@selects(FAMILY, "conv_general_dilated")
def native_convolutions(editor: Rewriter, convolutions: list[Operation]) -> None:
    """Replaces float32 convolutions of any layout. A kernel that is a weight is packed at plan time."""
    taken: set[Operation] = set()
    for convolution in convolutions:
        if _gains(editor, convolution):
            _replace(editor, convolution, _tail(editor, convolution, taken))


def _gains(editor: Rewriter, convolution: Operation) -> bool:
    """Whether the kernel can run a convolution, and does so faster than XLA."""
    (x, kernel), (y,), params = convolution.inputs, convolution.outputs, convolution.params
    if any(value.dtype != np.float32 or value.size == 0 for value in (x, kernel, y)):
        return False
    if editor.is_static(y) or params["batch_group_count"] != 1 or not 1 <= x.ndim - 2 <= MAX_AXES:
        return False
    _, kernel_axes, y_axes = params["dimension_numbers"]
    outputs, inputs, *taps = (kernel.shape[axis] for axis in kernel_axes)
    work: int = y.size // outputs * kernel.size * (editor.target.lanes or 1)
    if params["feature_group_count"] > 1:
        return work >= _LEAST_GROUPED_WORK
    window, places = math.prod(taps), math.prod(y.shape[axis] for axis in y_axes[2:])
    # XLA skips the zeros of a transposed convolution, and the kernel would multiply them.
    transposed = max(params["lhs_dilation"]) > 1
    # The kernel's vectors lie along the output channels, and XLA's can lie along the input's.
    narrow = outputs <= PANEL // 2 and (inputs >= 2 * PANEL or window == 1) and work >= _LEAST_NARROW_WORK
    # Packing at each turn costs more than it gains if the kernel is as large as the data, as in a gradient.
    packs_too_much = not editor.is_static(kernel) and (window > places or y.size < _LEAST_REUSE * outputs)
    return work >= _LEAST_WORK and not (transposed or narrow or packs_too_much)


def _tail(editor: Rewriter, convolution: Operation, taken: set[Operation]) -> _Tail:
    """Follows the result for as long as the kernel can. A sum of two convolutions is `taken` by the first."""
    axis = convolution.params["dimension_numbers"].out_spec[1]
    # The scale is not folded into the kernel, so the plan can restore that and need not keep it.
    affine = find_affine(editor, convolution.outputs[0], axis)
    tail = _Tail(affine.result, affine.scale, affine.shift) if affine else _Tail(convolution.outputs[0])
    while (step := editor.only_reader(tail.result, "add", "add_any", "max", "min")) and step not in taken:
        other = other_operand(step, tail.result)
        longer = _extended(editor, tail, step.kind, other, axis) if other else None
        if longer is None:
            break
        taken.add(step)
        tail = replace(longer, result=step.outputs[0])
    return tail


def _extended(editor: Rewriter, tail: _Tail, kind: str, other: Value, axis: int) -> _Tail | None:
    if kind in ("max", "min"):
        bound = scalar(editor, other)
        if bound is None or not tail.low <= bound <= tail.high:
            return None
        return replace(tail, low=bound) if kind == "max" else replace(tail, high=bound)
    if tail.residual or (tail.low, tail.high) != (-math.inf, math.inf):
        return None
    if tail.bias is None and (bias := per_channel(editor, other, axis)):
        return replace(tail, bias=bias)
    return replace(tail, residual=other) if other.shape == tail.result.shape else None


def _replace(editor: Rewriter, convolution: Operation, tail: _Tail) -> None:
    (x, kernel), params = convolution.inputs, convolution.params
    x_axes, (outputs, inputs, *taps), y_axes = params["dimension_numbers"]
    groups, order = params["feature_group_count"], (*taps, inputs, outputs)
    shape = tuple(kernel.shape[axis] for axis in order)
    moves = (params[name] for name in ("window_strides", "padding", "rhs_dilation", "lhs_dilation"))
    window = tuple(map(Slide, shape[:-2], *moves))
    extras = {name: value for name in ("scale", "bias", "residual") if (value := getattr(tail, name))}

    def packed(kernel: Any) -> Any:
        return pack(kernel.transpose(order), groups)

    def run(x: jax.Array, kernel: jax.Array, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(extras, arrays, strict=True))
        y = convolve(
            x.transpose(channels_last(x_axes)),
            kernel if ahead else packed(kernel),
            jnp.broadcast_to(given.get("scale", np.float32(1)), shape[-1]),
            jnp.broadcast_to(given.get("bias", np.float32(0)).reshape(-1), shape[-1]),
            given["residual"].transpose(channels_last(y_axes)) if tail.residual else None,
            window=window,
            bounds=(tail.low, tail.high),
        )
        # XLA cancels this against the transposition that the next convolution starts with.
        return y.transpose(np.argsort(channels_last(y_axes)))

    if ahead := editor.is_static(kernel):
        narrow = _rounds(editor.target) and not is_depthwise(shape, groups)
        dtype = jnp.dtype(jnp.bfloat16 if narrow else jnp.float32)
        kernel = editor.derive(
            f"{'bfloat16 ' * narrow}panels{order}/{groups}",
            partial(_packed, order, groups, dtype),
            kernel,
            like=jax.eval_shape(lambda kernel: packed(kernel.astype(dtype)), struct(kernel)),
            restore=None if narrow else partial(_unpacked, order, shape),
        )
    editor.replace(tail.result, run, x, kernel, *extras.values())


def _rounds(target: Target) -> bool:
    """Whether to store kernels in bfloat16. A bundle cannot know whether its processor will gain."""
    return target.compute_dtype == "bfloat16" and (target.closed or has_bfloat16_products())


def _packed(order: tuple[int, ...], groups: int, dtype: Any, kernel: Any) -> Any:
    return pack(np.asarray(kernel).astype(dtype, copy=False).transpose(order), groups)


def _unpacked(order: tuple[int, ...], shape: tuple[int, ...], panels: Any) -> Any:
    return unpack(np.asarray(panels), shape).transpose(np.argsort(order))
