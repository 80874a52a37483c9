"""Comparisons, truth values and bits."""

import operator as python
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.basic.arithmetic import binary, unary
from jaxrt.onnx.table import Array, Either, operator
from jaxrt.onnx.values import as_array, is_known, is_symbolic, same_size

# fmt: off
_BINARY = {
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}
_COMPARISONS = {
    "Equal": python.eq, "Less": python.lt, "LessOrEqual": python.le,
    "Greater": python.gt, "GreaterOrEqual": python.ge,
}
# fmt: on


def _comparison(test: Callable[[Any, Any], Any]) -> Callable[..., Array]:
    def compare(a: Array, b: Array, *, xp: Any) -> Array:
        if is_symbolic(a) or is_symbolic(b):
            return np.asarray(np.frompyfunc(same_size if test is python.eq else test, 2, 1)(a, b), bool)
        return test(a, b)

    return compare


for _name, _function in {"Not": "logical_not", "BitwiseNot": "bitwise_not", "IsNaN": "isnan"}.items():
    operator(_name)(unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(binary(_function))
for _name, _test in _COMPARISONS.items():
    operator(_name)(_comparison(_test))


@operator("IsInf")
def _is_infinite(
    x: Array, *, detect_negative: Literal[0, 1] = 1, detect_positive: Literal[0, 1] = 1
) -> Array:
    return jnp.isinf(x) & jnp.where(x > 0, bool(detect_positive), bool(detect_negative))


@operator("Where")
def _where(condition: Either, a: Either, b: Either, *, xp: Any) -> Array:
    if xp is np:
        return np.where(condition, a, b)
    if is_known(condition) and condition.size == 1 and condition.ndim <= a.ndim and a.shape == b.shape:
        return as_array(a if condition.item() else b)
    return jnp.where(*map(as_array, (condition, a, b)))


@operator("BitShift")
def _shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return jnp.left_shift(x, count) if direction == "LEFT" else jnp.right_shift(x, count)
