"""Fourier transforms, windows and mel filters. A complex number is a pair on the last axis."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.table import Array, Number, operator
from jaxrt.onnx.values import axis_in, dtype_of


def _numbers(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold one real number, or the two parts of a complex one")
    parts = jnp.unstack(widened(x), axis=-1)
    return parts[0] if len(parts) == 1 else lax.complex(*parts)


def _transformed(x: Array, length: Any, axis: int, inverse: int, onesided: int) -> Array:
    if inverse and onesided:
        return jnp.fft.irfft(x, length, axis)[..., None]
    if onesided and jnp.iscomplexobj(x):
        raise ValueError("only a real signal has a one-sided spectrum")
    y = (jnp.fft.rfft if onesided else jnp.fft.ifft if inverse else jnp.fft.fft)(x, length, axis)
    return jnp.stack([y.real, y.imag], -1)


@operator("DFT")
def _fourier(
    x: Array,
    length: Number | None = None,
    axis: Number | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    axis = axis_in((1 if opset < 20 else -2) if axis is None else axis, x.ndim)
    return _transformed(_numbers(x), length, axis, inverse, onesided).astype(x.dtype)


@operator("STFT")
def _short_time(
    x: Array, hop: Number, window: Array = None, length: Number | None = None, *, onesided: int = 1
) -> Array:
    length = length or (x.shape[1] if window is None else window.shape[0])
    if hop < 1 or (count := (x.shape[1] - length) // hop + 1) < 1:
        raise ValueError(f"frames of {length} samples, {hop} apart, do not fit the signal")
    # Exporters leave out the last axis of a real signal.
    signal = widened(x) if x.ndim == 2 else _numbers(x)
    frames = signal[:, jnp.arange(count)[:, None] * hop + jnp.arange(length)[None]]
    frames = frames if window is None else frames * widened(window).reshape(1, 1, length)
    return _transformed(frames, None, 2, 0, onesided).astype(x.dtype)


def _cosines(size: int, periodic: int, code: int, *weights: float) -> np.ndarray:
    angles = 2 * np.pi * np.arange(size) / max(size - (not periodic), 1)
    terms = [(-1) ** order * weight * np.cos(order * angles) for order, weight in enumerate(weights)]
    return np.asarray(np.sum(terms, 0), dtype_of(code))


@operator("HannWindow")
def _hann(size: Number, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosines(size, periodic, output_datatype, 0.5, 0.5)


@operator("BlackmanWindow")
def _blackman(size: Number, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosines(size, periodic, output_datatype, 0.42, 0.5, 0.08)


@operator("HammingWindow")
def _old_hamming(size: Number, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosines(size, periodic, output_datatype, 25 / 46, 21 / 46)


@operator("HammingWindow", since=29)
def _hamming(
    size: Number, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Array:
    return _cosines(size, periodic, output_datatype, alpha, beta)


@operator("MelWeightMatrix")
def _mel_filters(
    count: Number, length: Number, rate: Number, lowest: Number, highest: Number, *, output_datatype: int = 1
) -> Array:
    """Triangles whose corners lie on bins. The standard's own steps stop one short of the highest pitch."""
    pitches = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), count + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    bins, left, peak, right = np.arange(length // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    widths = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return np.maximum(1 - abs(bins - peak) / widths, 0).astype(dtype_of(output_datatype))
