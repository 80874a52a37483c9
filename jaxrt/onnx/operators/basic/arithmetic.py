"""Elementwise maths."""

import functools
import operator as python
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.table import Array, Setting, operator
from jaxrt.onnx.values import as_array, is_known, is_symbolic

# fmt: off
_UNARY = {
    "Abs": "abs", "Neg": "negative", "Sign": "sign", "Floor": "floor", "Ceil": "ceil", "Round": "rint",
    "Sqrt": "sqrt", "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "arcsin", "Acos": "arccos", "Atan": "arctan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh",
    "Asinh": "arcsinh", "Acosh": "arccosh", "Atanh": "arctanh",
}
# fmt: on
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_MOST_FACTORS = 64


def unary(function: str) -> Callable[..., Array]:
    """The operator for a function that NumPy and JAX both have."""
    return lambda x, *, xp: getattr(xp, function)(x)


def binary(function: str) -> Callable[..., Array]:
    return lambda a, b, *, xp: getattr(xp, function)(a, b)


for _name, _function in _UNARY.items():
    operator(_name)(unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(binary(_function))


@operator("Erf")
def _erf(x: Array) -> Array:
    return jax.scipy.special.erf(x).astype(x.dtype)


@operator("Reciprocal")
def _reciprocal(x: Array, *, xp: Any) -> Array:
    return xp.divide(np.ones((), x.dtype), x)


@operator("Div")
def _divide(a: Array, b: Array, *, xp: Any) -> Array:
    """Integers are divided towards zero."""
    if _is_float(a):
        return a / b
    if xp is jnp:
        return jax.lax.div(*jnp.broadcast_arrays(a, b.astype(a.dtype)))
    return np.where((a < 0) == (b < 0), _kept(abs(a) // abs(b), a), _kept(-(abs(a) // abs(b)), a))


@operator("Mod")
def _modulo(a: Array, b: Array, *, xp: Any, fmod: Literal[0, 1] = 0) -> Array:
    if fmod and (is_symbolic(a) or is_symbolic(b)):
        return a - b * _divide(a, b, xp=xp)
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


@operator("Pow")
def _power(x: Array, exponent: Setting, *, xp: Any) -> Array:
    if is_known(exponent) and not is_symbolic(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        number = float(exponent.item())
        if number.is_integer() and -_MOST_FACTORS * _is_float(x) <= number <= _MOST_FACTORS:
            return x ** int(number)
        if _is_float(x):
            return xp.sqrt(x) if number == 0.5 else xp.power(x, np.asarray(number, x.dtype))
    exponent = exponent if xp is np else as_array(exponent)
    if _is_float(x) or _is_float(exponent):
        wide = jax.dtypes.canonicalize_dtype(np.float64) if xp is jnp else np.float64
        common = x.dtype if _is_float(x) else wide
        return xp.power(x.astype(common), exponent.astype(common)).astype(x.dtype)
    whole = xp.power(x, abs(exponent).astype(x.dtype))
    return xp.where((exponent < 0) & (abs(x) != 1), xp.zeros_like(whole), whole)


@operator("Sum")
def _sum(*terms: Array, xp: Any) -> Array:
    return functools.reduce(python.add, terms)


@operator("Mean")
def _mean(*terms: Array) -> Array:
    return functools.reduce(python.add, terms) / len(terms)


@operator("Max")
def _maximum(*items: Array, xp: Any) -> Array:
    pair = np.frompyfunc(jax.core.max_dim, 2, 1) if any(map(is_symbolic, items)) else xp.maximum
    return functools.reduce(pair, items)


@operator("Min")
def _minimum(*items: Array, xp: Any) -> Array:
    pair = np.frompyfunc(jax.core.min_dim, 2, 1) if any(map(is_symbolic, items)) else xp.minimum
    return functools.reduce(pair, items)


@operator("Clip")
def _clip(x: Array, min: Setting | None = None, max: Setting | None = None, *, xp: Any) -> Array:
    for bound, limit in ((min, _maximum), (max, _minimum)):
        if bound is not None:
            x = limit(x, _bound(bound.reshape(()), x), xp=xp)
    return x


def _bound(bound: Any, x: Array) -> Any:
    """A bound beyond the range of `x`, as exporters write for none, clips as the end of that range does."""
    if not is_known(bound) or is_symbolic(bound) or is_symbolic(x):
        return bound
    with np.errstate(over="ignore"):
        limits = None if _is_float(x) else np.iinfo(x.dtype)
        return np.asarray(bound if limits is None else np.clip(bound, limits.min, limits.max), x.dtype)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _kept(result: Any, like: np.ndarray) -> np.ndarray:
    """NumPy hands out the bare element for an array of rank 0."""
    return result if is_known(result) else np.full((), result, object if is_symbolic(result) else like.dtype)
