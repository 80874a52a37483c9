"""Rules for complex numbers, as pairs of real ones. Those that only move data serve keys too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, bind
from jaxrt.graph.axes import other_axes
from jaxrt.graph.kinds import MOVES, PRODUCTS, RESHAPES
from jaxrt.optimize.closing.table import Pair, expands, has_complex, is_complex, on_pairs, part_dtype

_MOVING = (*MOVES, *RESHAPES - {"convert_element_type"}, "split", "tile", "select_n")
_INDEXING = ("gather", "dynamic_slice", "dynamic_update_slice")
_LINEAR = ("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum")


@on_pairs(*_MOVING, *_INDEXING, *_LINEAR)
def _each_part(operation: Operation, *inputs: Any) -> list[Pair]:
    changes = {"fill_value": None} if operation.kind == "gather" else {}
    parts = (
        bind(operation, *(x[i] if isinstance(x, Pair) else x for x in inputs), **changes) for i in (0, 1)
    )
    return list(map(Pair, *parts))


@on_pairs("complex")
def _joined(operation: Operation, *parts: Any) -> Pair:
    return Pair(*(jnp.broadcast_to(x, operation.outputs[0].shape) for x in parts))


@on_pairs("real", "imag")
def _part(operation: Operation, z: Pair) -> Any:
    return z[operation.kind == "imag"]


@on_pairs("conj")
def _conjugate(operation: Operation, z: Any) -> Pair:
    return Pair(z.first, -z.second) if isinstance(z, Pair) else Pair(z, -jnp.zeros_like(z))


@on_pairs("convert_element_type")
def _convert(operation: Operation, z: Any) -> Any:
    dtype = operation.outputs[0].dtype
    if not is_complex(dtype):
        return (z.first != 0) | (z.second != 0) if dtype.kind == "b" else z.first.astype(dtype)
    return Pair(
        *(x.astype(part_dtype(dtype)) for x in (z if isinstance(z, Pair) else (z, jnp.zeros_like(z))))
    )


@on_pairs("iota")
def _iota(operation: Operation) -> Pair:
    (real,) = bind(operation, dtype=part_dtype(operation.outputs[0].dtype))
    return Pair(real, jnp.zeros_like(real))


@on_pairs("eq", "ne")
def _equal(operation: Operation, z: Pair, w: Pair) -> Any:
    same = lax.eq(z.first, w.first) & lax.eq(z.second, w.second)
    return same if operation.kind == "eq" else ~same


@on_pairs("mul", *PRODUCTS)
def _product(operation: Operation, z: Pair, w: Pair) -> Pair:
    dtype = part_dtype(operation.outputs[0].dtype)

    def times(*parts: Any) -> Any:
        x, y = (part.astype(dtype) for part in parts)
        return (
            lax.mul(x, y)
            if operation.kind == "mul"
            else bind(operation, x, y, preferred_element_type=None)[0]
        )

    (a, b), (c, d) = z, w
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


@on_pairs("div")
def _quotient(operation: Operation, z: Pair, w: Pair) -> Pair:
    """Smith's method, which squares nothing, and the C standard's results for zeros and infinities."""
    a, b, c, d = jnp.broadcast_arrays(*z, *w)
    is_tall = abs(c) < abs(d)
    ratio = jnp.where(is_tall, c / d, d / c)
    size = jnp.where(is_tall, c * ratio + d, d * ratio + c)
    real = jnp.where(is_tall, a * ratio + b, b * ratio + a) / size
    imaginary = jnp.where(is_tall, b * ratio - a, b - a * ratio) / size

    p, q, r, s = (jnp.copysign(jnp.isinf(x).astype(x.dtype), x) for x in (a, b, c, d))
    endless, finite = jnp.copysign(np.inf, c), jnp.isfinite
    lost = jnp.isnan(real) & jnp.isnan(imaginary)
    for case, x, y in (
        ((c == 0) & (d == 0), endless * a, endless * b),
        (((p != 0) | (q != 0)) & finite(c) & finite(d), np.inf * (p * c + q * d), np.inf * (q * c - p * d)),
        (((r != 0) | (s != 0)) & finite(a) & finite(b), 0 * (a * r + b * s), 0 * (b * r - a * s)),
    ):
        real, imaginary = jnp.where(lost & case, x, real), jnp.where(lost & case, y, imaginary)
        lost &= ~case
    return Pair(real, imaginary)


@on_pairs("abs")
def _size(operation: Operation, z: Pair) -> Any:
    x, y = abs(z.first), abs(z.second)
    large, small = lax.max(x, y), lax.min(x, y)
    size = large * lax.sqrt(1 + lax.square(small / large))
    return lax.select(jnp.isnan(size), small, size)


@on_pairs("exp", "expm1")
def _exp(operation: Operation, z: Pair) -> Pair:
    x, y = z
    # In two halves, a product with a small sine can be finite where the exponential alone is not.
    whole, half = lax.exp(x), lax.exp(x / 2)
    real, imaginary = (
        jnp.where(jnp.isinf(whole), half * f * half, whole * f) for f in (lax.cos(y), lax.sin(y))
    )
    if operation.kind == "expm1":
        real = jnp.where(x < 1, lax.expm1(x) * lax.cos(y) - 2 * lax.square(lax.sin(y / 2)), real - 1)
    return Pair(real, jnp.where(y == 0, 0, imaginary))


@on_pairs("log", "log1p")
def _log(operation: Operation, z: Pair) -> Pair:
    x, y = z
    shifted = x + 1 if operation.kind == "log1p" else x
    real = lax.log(_size(operation, Pair(shifted, y)))
    if operation.kind == "log1p":
        real = jnp.where(abs(x) + abs(y) < 0.5, lax.log1p(x * (2 + x) + y * y) / 2, real)
    return Pair(real, lax.atan2(y, shifted))


@on_pairs("sqrt")
def _root(operation: Operation, z: Pair) -> Pair:
    x, y = z
    large = jnp.where(jnp.isinf(y), np.inf, lax.sqrt(abs(x) / 2 + _size(operation, z) / 2))
    small = jnp.where(jnp.isinf(y), np.inf, jnp.where(large == 0, 0, abs(y) / (2 * large)))
    return Pair(jnp.where(x >= 0, large, small), jnp.where(y < 0, -1, 1) * jnp.where(x >= 0, small, large))


@on_pairs("sin", "cos")
def _wave(operation: Operation, z: Pair) -> Pair:
    x, y = z
    even, odd = (lax.sin(x), lax.cos(x)) if operation.kind == "sin" else (lax.cos(x), -lax.sin(x))
    return Pair(jnp.where(even == 0, even, even * lax.cosh(y)), jnp.where(odd == 0, odd, odd * lax.sinh(y)))


@on_pairs("tanh")
def _tanh(operation: Operation, z: Pair) -> Pair:
    t, u, fading = lax.tanh(z.first), lax.tan(z.second), 1 / lax.square(lax.cosh(z.first))
    size = 1 + lax.square(t * u)
    return Pair(t * (1 + u * u) / size, u * fading / size)


@on_pairs("sign")
def _direction(operation: Operation, z: Pair) -> Pair:
    size = _size(operation, z)
    return Pair(*(jnp.where(size == 0, 0, x / size) for x in z))


_FORMULAS: dict[str, Any] = {
    "square": lambda z: z * z,
    "rsqrt": lambda z: 1 / lax.sqrt(z),
    "tan": lambda z: -1j * lax.tanh(1j * z),
    "sinh": lambda z: -1j * lax.sin(1j * z),
    "cosh": lambda z: lax.cos(1j * z),
    "logistic": lambda z: 1 / (1 + lax.exp(-z)),
    "pow": lambda z, w: jnp.where(w == 0, 1, jnp.where((z == 0) & (w.real > 0), 0, lax.exp(w * lax.log(z)))),
}


@expands(*_FORMULAS, when=has_complex)
def _by_formula(operation: Operation, *inputs: Any) -> Any:
    return _FORMULAS[operation.kind](*(x.astype(operation.outputs[0].dtype) for x in inputs))


@expands("integer_pow", when=has_complex)
def _power(operation: Operation, z: Any) -> Any:
    exponent = operation.params["y"]
    power = z if exponent else jnp.ones_like(z)
    for bit in f"{abs(exponent):b}"[1:]:
        power = power * power * z if bit == "1" else power * power
    return power if exponent >= 0 else 1 / power


@expands("cumprod", when=has_complex)
def _running_product(operation: Operation, z: Any) -> Any:
    return lax.associative_scan(lax.mul, z, operation.params["reverse"], operation.params["axis"])


@expands("reduce_prod", when=lambda operation: has_complex(operation) and operation.inputs[0].size > 0)
def _total_product(operation: Operation, z: Any) -> Any:
    axes = operation.params["axes"]
    rows = z.transpose(*axes, *other_axes(operation.inputs[0], axes)).reshape(-1, *operation.outputs[0].shape)
    return lax.cumprod(rows)[-1]
