"""Gives large convolutions to the native kernel, with the bias, residual and clamp that follow them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt import kernels
from jaxrt.graph import Operation, Value, struct
from jaxrt.kernels.convolution import FAMILY, MAX_AXES, Slide, convolve, pack
from jaxrt.optimize.channels import other_operand, per_channel
from jaxrt.optimize.editor import Editor

_LEAST_WORK = 200_000
"""The multiply-adds below which a convolution is better run with the small operations around it."""

_LEAST_GROUPED_WORK = 20_000
"""The same with groups, which XLA runs tens of times more slowly."""


@dataclass(frozen=True)
class _Tail:
    """The operations after a convolution that its kernel does too. `result` is the last one's."""

    result: Value
    bias: Value | None = None
    residual: Value | None = None
    low: float = -math.inf
    high: float = math.inf


def native_convolutions(editor: Editor) -> None:
    """Replaces float32 convolutions of any layout. A kernel that is a weight is packed at plan time."""
    convolutions = [x for x in editor.graph.operations if x.kind == "conv_general_dilated"]
    if not (convolutions and editor.target.native and kernels.available(FAMILY)):
        return
    taken: set[Operation] = set()
    for convolution in convolutions:
        if _gains(editor, convolution):
            _replace(editor, convolution, _tail(editor, convolution, taken))


def _gains(editor: Editor, convolution: Operation) -> bool:
    (x, kernel), (y,), params = convolution.inputs, convolution.outputs, convolution.params
    if any(value.dtype != np.float32 or value.size == 0 for value in (x, kernel, y)):
        return False
    if editor.is_static(y) or params["batch_group_count"] != 1 or not 1 <= x.ndim - 2 <= MAX_AXES:
        return False
    pixels = y.size // y.shape[params["dimension_numbers"].out_spec[1]] * (editor.target.lanes or 1)
    return pixels * kernel.size >= (_LEAST_GROUPED_WORK if params["feature_group_count"] > 1 else _LEAST_WORK)


def _tail(editor: Editor, convolution: Operation, taken: set[Operation]) -> _Tail:
    """Follows the result for as long as the kernel can. A sum of two convolutions is `taken` by the first."""
    axis = convolution.params["dimension_numbers"].out_spec[1]
    tail = _Tail(convolution.outputs[0])
    while (step := editor.only_reader(tail.result, "add", "add_any", "max", "min")) and step not in taken:
        other = other_operand(step, tail.result)
        longer = other and _extended(editor, tail, step.kind, other, axis)
        if longer is None:
            break
        taken.add(step)
        tail = replace(longer, result=step.outputs[0])
    return tail


def _extended(editor: Editor, tail: _Tail, kind: str, other: Value, axis: int) -> _Tail | None:
    if kind in ("max", "min"):
        bound = _number(editor, other)
        if bound is None or not tail.low <= bound <= tail.high:
            return None
        return replace(tail, low=bound) if kind == "max" else replace(tail, high=bound)
    if tail.residual or (tail.low, tail.high) != (-math.inf, math.inf):
        return None
    if tail.bias is None and (bias := per_channel(editor, other, axis)):
        return replace(tail, bias=bias)
    return replace(tail, residual=other) if other.shape == tail.result.shape else None


def _number(editor: Editor, value: Value) -> float | None:
    """The number that a value holds whatever the weights are, if it is one."""
    while source := editor.producer(value, "broadcast_in_dim", "convert_element_type"):
        if value.dtype != np.float32:
            return None
        value = source.inputs[0]
    return None if value.constant is None or value.size != 1 else np.float32(value.constant).item()


def _replace(editor: Editor, convolution: Operation, tail: _Tail) -> None:
    (x, kernel), params = convolution.inputs, convolution.params
    x_axes, (outputs, inputs, *taps), y_axes = params["dimension_numbers"]
    groups, channels, order = params["feature_group_count"], kernel.shape[outputs], (*taps, inputs, outputs)
    moves = (params[name] for name in ("window_strides", "padding", "rhs_dilation", "lhs_dilation"))
    window = tuple(map(Slide, (kernel.shape[axis] for axis in taps), *moves))

    def packed(kernel: Any) -> Any:
        return pack(kernel.transpose(order), groups)

    def run(x: jax.Array, kernel: jax.Array, *extras: jax.Array) -> jax.Array:
        bias = extras[0].reshape(-1) if tail.bias else np.float32(0)
        y = convolve(
            x.transpose(_channels_last(x_axes)),
            kernel if ahead else packed(kernel),
            jnp.broadcast_to(bias, channels),
            extras[-1].transpose(_channels_last(y_axes)) if tail.residual else None,
            window=window,
            bounds=(tail.low, tail.high),
        )
        # XLA cancels this against the transposition that the next convolution starts with.
        return y.transpose(np.argsort(_channels_last(y_axes)))

    if ahead := editor.is_static(kernel):
        like = jax.eval_shape(packed, struct(kernel))
        kernel = editor.derive(f"panels{order}/{groups}", lambda w: packed(np.asarray(w)), kernel, like=like)
    editor.replace(tail.result, run, x, kernel, *filter(None, (tail.bias, tail.residual)))


def _channels_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    batch, channels, *space = axes
    return (batch, *space, channels)
