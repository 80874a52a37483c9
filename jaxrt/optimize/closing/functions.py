"""Rules for the functions of real numbers that have no instruction."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, bind
from jaxrt.optimize.closing.table import expands

# M. Giles, "Approximating the erfinv function": the middle, and the tails. XLA has the same polynomials.
_MIDDLE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087)
_TAILS = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773)
_ERF_INV = (
    (*_MIDDLE, -0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
    (*_TAILS, -0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)

_SHIFT = 8
"""The gamma function's asymptotic series are summed this far to the right, where they are exact enough."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)

_BESSEL_FAR, _BESSEL_TERMS = 20, 36
"""Where the asymptotic series takes over from the power series, and enough terms of each for float64."""


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _is_narrow(operation: Operation) -> bool:
    return bool(operation.inputs[0].dtype.itemsize == 2)


@expands("erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e", "reduce_precision", when=_is_narrow)
def _in_float32(operation: Operation, x: Any) -> Any:
    return bind(operation, x.astype(np.float32))[0].astype(x.dtype)


@expands("erf_inv")
def _erf_inv(operation: Operation, x: Any) -> Any:
    w = -lax.log1p(-x * x) if x.dtype == np.float32 else -lax.log((1 - x) * (1 + x))
    y = x * jnp.where(w < 5, _polynomial(_ERF_INV[0], w - 2.5), _polynomial(_ERF_INV[1], lax.sqrt(w) - 3))
    if x.dtype == np.float64:
        # Newton's method. In the tails it follows the logarithm of erfc, which is nearly a parabola.
        y, size = jnp.where(w < 16, abs(y), lax.sqrt(w)), abs(x)
        for _ in range(4):
            rest = lax.erfc(y)
            error = jnp.where(size < 0.5, size - lax.erf(y), rest * lax.log(rest / (1 - size)))
            y += error * lax.exp(y * y) * (math.sqrt(math.pi) / 2)
        y = jnp.copysign(y, x)
    return jnp.where(abs(x) == 1, x * np.inf, y)


@expands("lgamma")
def _lgamma(operation: Operation, x: Any) -> Any:
    z = jnp.where(x < 0.5, 1 - x, x)
    is_near = z < _SHIFT
    far = jnp.where(is_near, z + _SHIFT, z)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    series = _polynomial(terms[::-1], 1 / (far * far)) / far + math.log(2 * math.pi) / 2
    # Each factor that the shift brought in is taken against `far`, so that the large terms cancel early.
    ratio = jnp.where(is_near, math.prod((z + n) / far for n in range(_SHIFT)), 1)
    y = jnp.where((z == 1) | (z == 2), 0, (z - 0.5) * lax.log(far) - far + series - lax.log(ratio))
    sine = lax.sin(math.pi * abs(x - jnp.round(x)))
    return jnp.where(jnp.isinf(x), np.inf, jnp.where(x < 0.5, math.log(math.pi) - lax.log(sine) - y, y))


@expands("digamma")
def _digamma(operation: Operation, x: Any) -> Any:
    z = jnp.where(x < 0.5, 1 - x, x)
    far, terms = z + _SHIFT, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)]
    series = _polynomial([*terms[::-1], 0], 1 / (far * far))
    y = lax.log(far) - 0.5 / far - series - sum(1 / (z + n) for n in range(_SHIFT))
    y = jnp.where(x < 0.5, y - math.pi / lax.tan(math.pi * (x - jnp.round(x))), y)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), np.nan, y)


@expands("bessel_i0e", "bessel_i1e")
def _bessel(operation: Operation, x: Any) -> Any:
    order, size = int(operation.kind == "bessel_i1e"), abs(x)
    square, inverse = size * size / 4, 1 / (8 * size)
    near = far = jnp.ones_like(x)
    for k in range(_BESSEL_TERMS, 0, -1):
        near = 1 + near * square / (k * (k + order))
        far = 1 + far * inverse * (((2 * k - 1) ** 2 - 4 * order) / k)
    near *= lax.exp(-size) * (size / 2) ** order
    y = jnp.where(size < _BESSEL_FAR, near, far * lax.rsqrt(size) / math.sqrt(2 * math.pi))
    return jnp.copysign(y, x) if order else y


@expands("nextafter")
def _next_after(operation: Operation, x: Any, towards: Any) -> Any:
    x, towards = jnp.broadcast_arrays(x, towards)
    dtype = np.dtype(f"i{x.dtype.itemsize}")
    bits, goal = (lax.bitcast_convert_type(y, dtype) for y in (x, towards))
    size, goal_size = (y & np.iinfo(dtype).max for y in (bits, goal))
    shrinks = ((bits ^ goal) < 0) | (size > goal_size)
    moved = jnp.where(size == 0, (goal ^ goal_size) | 1, jnp.where(shrinks, bits - 1, bits + 1))
    moved = jnp.where((bits == goal) | ((size | goal_size) == 0), goal, moved)
    return jnp.where(jnp.isnan(x) | jnp.isnan(towards), np.nan, lax.bitcast_convert_type(moved, x.dtype))


@expands("reduce_precision")
def _reduced(operation: Operation, x: Any) -> Any:
    """Rounds to even. What the exponent cannot hold becomes an infinity or a zero, and never subnormal."""
    own, dtype = np.finfo(x.dtype), np.dtype(f"u{x.dtype.itemsize}")
    exponent, mantissa = operation.params["exponent_bits"], operation.params["mantissa_bits"]
    bits, word = lax.bitcast_convert_type(x, dtype), partial(np.array, dtype=dtype)
    if (lost := own.nmant - mantissa) > 0:
        bits = (bits + word((1 << lost - 1) - 1) + ((bits >> word(lost)) & word(1))) & ~word((1 << lost) - 1)
    y = lax.bitcast_convert_type(bits, x.dtype)
    if exponent < own.nexp:
        bias = (1 << exponent - 1) - 1
        size = jnp.where(
            abs(y) >= 2.0 ** (bias + 1), np.inf, jnp.where(abs(y) < 2.0 ** (1 - bias), 0, abs(y))
        )
        y = jnp.copysign(size, x)
    return jnp.where(jnp.isnan(x), x, y)
