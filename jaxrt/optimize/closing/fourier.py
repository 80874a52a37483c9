"""Fourier transforms of any length, as a few small matrix products with twiddles between them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation
from jaxrt.optimize.closing.table import Pair, on_pairs

_MOST_DIRECT = 32
"""A longer transform is split, if its length has factors."""
_MOST_PRIME = 256
"""A longer one without factors becomes a convolution, by Bluestein's method."""


@on_pairs("fft")
def _fft(operation: Operation, x: Any) -> Any:
    """Inside, the second part of a pair is `None` while it is known to be zero."""
    kind, lengths = operation.params["fft_type"], operation.params["fft_lengths"]
    sign = 1 if kind in (lax.FftType.IFFT, lax.FftType.IRFFT) else -1
    length, halved = lengths[-1], np.arange(lengths[-1] // 2 + 1)
    # The first frequency of a real signal, and the last if its length is even, are their own mirror images.
    mirrored = 2 * halved % length > 0

    if kind == lax.FftType.RFFT:
        real, imaginary = (y[..., : len(halved)] for y in _transform(Pair(x, None), sign))
        x = Pair(real, jnp.where(_like(mirrored, real), imaginary, 0))
    for axis in range(-len(lengths), -1 if kind in (lax.FftType.RFFT, lax.FftType.IRFFT) else 0):
        x = _swapped(_transform(_swapped(x, axis), sign), axis)
    scale = 1 / math.prod(lengths)
    if kind != lax.FftType.IRFFT:
        return Pair(*(y * scale for y in x)) if sign > 0 else x
    factors = _like(((1 + mirrored) * scale).astype(x.first.dtype), x.first)
    parts = x.first, jnp.where(_like(mirrored, x.second), x.second, 0)
    return _transform(Pair(*(_padded(y * factors, length) for y in parts)), sign).first


def _transform(x: Pair, sign: int) -> Pair:
    """The sums of `x[j] * exp(sign * 2 pi i j k / n)` along the last axis."""
    *batch, length = x.first.shape
    inner = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if length <= _MOST_DIRECT or (inner == 1 and length <= _MOST_PRIME):
        return _times(x, _roots(np.outer(np.arange(length), np.arange(length)), length, sign), _product)
    if inner == 1:
        return _by_convolution(x, sign)
    outer = length // inner
    x = _transform(_swapped(_reshaped(x, (*batch, outer, inner)), -2), sign)
    x = _times(x, _roots(np.outer(np.arange(inner), np.arange(outer)), length, sign), _scaled)
    return _reshaped(_swapped(_transform(_swapped(x, -2), sign), -2), (*batch, length))


def _by_convolution(x: Pair, sign: int) -> Pair:
    length = x.first.shape[-1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    x = Pair(*(_padded(y, size) for y in _times(x, chirp, _scaled)))
    x = _transform(_times(_transform(x, -1), np.fft.fft(taps) / size, _scaled), 1)
    return _times(Pair(*(y[..., :length] for y in x)), chirp, _scaled)


def _roots(powers: np.ndarray, count: int, sign: int) -> np.ndarray:
    """Powers of a root of unity. Those on the axes are exact."""
    roots: np.ndarray = np.exp(sign * 2j * np.pi * (powers % count) / count)
    return np.where(4 * powers % count == 0, roots.round(), roots)


def _times(x: Pair, table: np.ndarray, multiply: Any) -> Pair:
    real, imaginary = (part.astype(x.first.dtype) for part in (table.real, table.imag))
    first, second = multiply(x.first, real), multiply(x.first, imaginary)
    if x.second is None:
        return Pair(first, second)
    return Pair(first + multiply(x.second, -imaginary), second + multiply(x.second, real))


def _product(x: Any, matrix: np.ndarray) -> Any:
    return lax.dot_general(x, matrix, (((x.ndim - 1,), (0,)), ((), ())))


def _scaled(x: Any, table: np.ndarray) -> Any:
    return lax.mul(x, _like(table, x))


def _like(table: np.ndarray, x: Any) -> np.ndarray:
    return table.reshape(*[1] * (x.ndim - table.ndim), *table.shape)


def _padded(x: Any, length: int) -> Any:
    return lax.pad(x, np.zeros((), x.dtype), [*[(0, 0, 0)] * (x.ndim - 1), (0, length - x.shape[-1], 0)])


def _swapped(x: Pair, axis: int) -> Pair:
    return Pair(*(y if y is None else y.swapaxes(axis, -1) for y in x))


def _reshaped(x: Pair, shape: tuple[int, ...]) -> Pair:
    return Pair(*(y if y is None else y.reshape(shape) for y in x))
