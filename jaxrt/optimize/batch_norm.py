"""Folds batch normalization, or any fixed scale and shift of each channel, into the convolution before it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Operation, bind
from jaxrt.optimize.channels import other_operand, per_channel
from jaxrt.optimize.editor import Editor

_STEPS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_SCALING = ("mul", "div")


def fold_batch_norm(editor: Editor) -> None:
    """Rewrites `(conv(x, w) + b - mean) * scale + shift`, and its like, as `conv(x, w') + b'`."""
    for operation in editor.graph.operations:
        if operation.kind != "conv_general_dilated":
            continue
        kernel, result = operation.inputs[1], operation.outputs[0]
        # A narrower kernel would be rounded a second time, and a sharded one would lose its place.
        plain = kernel.dtype == result.dtype == np.float32 and not result.aval.sharding.mesh.explicit_axes
        if plain and result.size and editor.is_static(kernel):
            _fold(editor, operation)


def _fold(editor: Editor, convolution: Operation) -> None:
    (x, kernel), (last,) = convolution.inputs, convolution.outputs
    numbers = convolution.params["dimension_numbers"]
    axis, kernel_axis = numbers.out_spec[1], numbers.rhs_spec[0]
    kinds, operands = [], []
    while step := editor.only_reader(last, *_STEPS):
        other = other_operand(step, last)
        vector = other and per_channel(editor, other, axis)
        if vector is None or not editor.is_static(vector):
            break
        kinds.append(step.kind)
        operands.append(vector)
        (last,) = step.outputs
    factors = [(kind, operand) for kind, operand in zip(kinds, operands, strict=True) if kind in _SCALING]
    # One step alone costs less than a second copy of the kernel does.
    if not factors or len(kinds) < 2:
        return
    scalings, scales = zip(*factors, strict=True)
    shape = tuple(size if place == axis else 1 for place, size in enumerate(last.shape))

    def scale(kernel: Any, *vectors: Any) -> Any:
        factor = _apply(np.ones(shape[axis]), scalings, vectors)
        with np.errstate(all="ignore"):
            return np.asarray(kernel) * np.moveaxis(factor.reshape(shape), axis, kernel_axis)

    def shift(*vectors: Any) -> Any:
        return _apply(np.zeros(shape[axis]), kinds, vectors).reshape(shape)

    scaled = editor.derive(f"scale{kernel_axis}[{' '.join(scalings)}]", scale, kernel, *scales, like=kernel)
    like = jax.ShapeDtypeStruct(shape, np.float32)
    bias = editor.derive(f"shift{shape}[{' '.join(kinds)}]", shift, *operands, like=like)
    editor.replace(last, lambda x, scaled, bias: bind(convolution, x, scaled)[0] + bias, x, scaled, bias)


def _apply(start: np.ndarray, kinds: Sequence[str], vectors: Sequence[Any]) -> np.ndarray:
    """Runs the steps in float64. NumPy does it, as JAX would first compile each step for each shape."""
    with np.errstate(all="ignore"):
        for kind, vector in zip(kinds, vectors, strict=True):
            start = _STEPS[kind](start, np.asarray(vector).reshape(-1))
        return start.astype(np.float32)
