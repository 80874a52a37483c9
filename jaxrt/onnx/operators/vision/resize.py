"""Resizing, one axis at a time.

A whole factor becomes repeats or shifted slices, which are cheap and stream. Any other is a gather.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.windows import along
from jaxrt.onnx.table import Array, Known, operator
from jaxrt.onnx.values import OperatorError, axis_in, is_symbolic


@dataclass(frozen=True)
class _Axis:
    size: Any
    length: Any
    """The size of the result."""
    scale: Any
    roi: Sequence[float]


def _corners(j: Any, axis: _Axis) -> Any:
    return j * (axis.size - 1) / j.__array_namespace__().maximum(axis.length - 1, 1).astype(j.dtype)


def _half_pixel(j: Any, axis: _Axis) -> Any:
    return (j + 0.5) / axis.scale - 0.5


def _cropped(j: Any, axis: _Axis) -> Any:
    (start, stop), last = axis.roi, axis.size - 1
    return start * last + _corners(j * (stop - start), axis) + (axis.length == 1) * (stop - start) * last / 2


Source = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
]
_SOURCES: dict[Source, Callable[[Any, _Axis], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda j, a: (a.size - a.length / a.scale) / 2 + _half_pixel(j, a),
    "pytorch_half_pixel": lambda j, a: _half_pixel(j, a) * (a.length > 1),
    "asymmetric": lambda j, a: j / a.scale,
    "tf_half_pixel_for_nn": lambda j, a: (j + 0.5) / a.scale,
    "align_corners": _corners,
    "tf_crop_and_resize": _cropped,
}
"""Where in the input each output index lies."""

_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "round_prefer_floor": lambda xp, t: xp.ceil(t - 0.5),
    "round_prefer_ceil": lambda xp, t: xp.floor(t + 0.5),
    "floor": lambda xp, t: xp.floor(t),
    "ceil": lambda xp, t: xp.ceil(t),
}


def cubic(distance: Any, a: float = -0.75) -> Any:
    """Keys' kernel, of NumPy or JAX distances."""
    d = abs(distance)
    return (d <= 1) * (((a + 2) * d - (a + 3)) * d * d + 1) + ((d > 1) & (d < 2)) * a * (d - 1) * (d - 2) ** 2


@dataclass(frozen=True)
class _Filter:
    mode: str
    source: Source
    rounding: str
    cubic_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    def taps(self, places: Any, scale: Any) -> tuple[Any, Any]:
        """The indices that each place reads, some outside the input, and their weights: `[places, taps]`."""
        xp = places.__array_namespace__()
        if self.mode == "nearest":
            return _ROUNDINGS[self.rounding](xp, places).astype(np.int32)[:, None], None
        if self.antialias and isinstance(scale, jax.Array):
            raise OperatorError("`antialias` needs a scale that is known. Fix the sizes of the input.")
        squeeze = min(float(scale), 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        indices = xp.floor(places).astype(np.int32)[:, None] + np.arange(1 - reach, reach + 1)[None]
        distance = (indices - places[:, None]) * squeeze
        weights = xp.maximum(1 - abs(distance), 0) if self.mode == "linear" else cubic(distance, self.cubic_a)
        return indices, weights / weights.sum(1, keepdims=True)

    def period(self, axis: _Axis) -> tuple[int, int] | None:
        """`(up, down)`, if each `up` outputs read alike, and `down` inputs further on than those before."""
        if isinstance(axis.scale, jax.Array) or self.source in ("align_corners", "tf_crop_and_resize"):
            return None
        up, down = (round(axis.scale), 1) if axis.scale >= 1 else (1, round(1 / axis.scale))
        uneven = down > 1 and self.source in ("half_pixel_symmetric", "pytorch_half_pixel")
        exact = axis.scale == up / down and axis.length == axis.size * up // down
        return (up, down) if exact and not (uneven or self.exclude_outside) else None


def _periodic(x: Array, at: int, axis: _Axis, how: _Filter, up: int, down: int) -> Any:
    places = _SOURCES[how.source](np.arange(up, dtype=float), _Axis(2 * down, 2 * up, up / down, ()))
    indices, weights = how.taps(places, axis.scale)
    if weights is None and up > 1 and not indices.any():
        return jnp.repeat(x, up, at)
    first, last = int(indices.min()), int(indices.max())
    low, count = max(-first, 0), axis.size // down
    edges = [(low, max(last - down + 1, 0)) if other == at else (0, 0) for other in range(x.ndim)]
    padded = jnp.pad(x, edges, "edge")

    def shifted(index: int) -> Any:
        return lax.slice_in_dim(padded, low + index, low + index + (count - 1) * down + 1, down, at)

    if weights is None:
        phases = jnp.stack([shifted(index) for index in indices[:, 0].tolist()], at + 1)
    else:
        shares = {i: (weights * (indices == i)).sum(1).astype(x.dtype) for i in range(first, last + 1)}
        terms = [
            jnp.expand_dims(shifted(index), at + 1) * along(share, at + 1, x.ndim + 1)
            for index, share in shares.items()
            if share.any()
        ]
        phases = sum(terms[1:], terms[0])
    return phases.reshape(*x.shape[:at], axis.length, *x.shape[at + 1 :])


def _places(axis: _Axis, how: _Filter) -> tuple[Any, Any]:
    """Where each output lies, and the input's size. They are NumPy's unless a size is symbolic."""
    xp: Any = jnp if any(map(is_symbolic, (axis.size, axis.length))) else np
    # Which of two pixels is the nearest hangs on rounding, and other runtimes work it out in 32 bits.
    dtype = np.float32 if how.mode == "nearest" or xp is jnp else np.float64
    size, length, scale = (xp.asarray(n).astype(dtype) for n in (axis.size, axis.length, axis.scale))
    return _SOURCES[how.source](
        xp.arange(axis.length).astype(dtype), _Axis(size, length, scale, axis.roi)
    ), size


def _gathered(x: Array, at: int, axis: _Axis, how: _Filter) -> Any:
    places, size = _places(axis, how)
    indices, weights = how.taps(places, axis.scale)
    inside = indices.clip(0, size.astype(np.int32) - 1)
    parts = [jnp.take(x, column, at, mode="clip") for column in inside.T]
    if weights is None:
        return parts[0]
    if how.exclude_outside:
        weights = weights * (indices == inside)
        total = weights.sum(1, keepdims=True)
        weights = weights / (total + (total == 0))
    terms = [part * along(w.astype(x.dtype), at, x.ndim) for part, w in zip(parts, weights.T, strict=True)]
    return sum(terms[1:], terms[0])


def _resized(x: Array, axes: dict[int, _Axis], how: _Filter, outside: float = 0) -> Any:
    crops = how.source == "tf_crop_and_resize"
    moved = {at: a for at, a in axes.items() if a.length != a.size or tuple(a.roi) != (0, 1) or _scales(a)}
    y = x if how.mode == "nearest" else widened(x)
    for at, axis in moved.items():
        period = how.period(axis)
        y = _periodic(y, at, axis, how, *period) if period else _gathered(y, at, axis, how)
    for at, axis in moved.items() if crops else ():
        places, size = _places(axis, how)
        y = jnp.where(along((places < 0) | (places > size - 1), at, y.ndim), np.array(outside, y.dtype), y)
    if y.dtype != x.dtype and jnp.issubdtype(x.dtype, jnp.integer):
        y = jnp.round(y).clip(float(jnp.iinfo(x.dtype).min), float(jnp.iinfo(x.dtype).max))
    return y.astype(x.dtype)


def _scales(axis: _Axis) -> bool:
    return isinstance(axis.scale, jax.Array) or axis.scale != 1


def _scaled(size: Any, scale: float) -> Any:
    """The size times the scale, rounded down from 32 bits as in ONNX's shape inference."""
    if not 0 < scale < math.inf:
        raise OperatorError(f"it has a scale of {scale}, which must be above zero.")
    if not is_symbolic(size):
        return size * int(scale) if scale.is_integer() else int(np.float32(size) * np.float32(scale))
    (up, down), sizes = Fraction(scale).limit_denominator(1000).as_integer_ratio(), np.arange(1 << 14)
    if (sizes * up // down != np.floor(sizes.astype(np.float32) * np.float32(scale))).any():
        raise OperatorError(
            f"the size {size} times {scale} has no exact formula. Fix the sizes of the input."
        )
    return size * up // down


def _ratio(length: Any, size: Any) -> Any:
    if not any(map(is_symbolic, (length, size))):
        return length / size
    whole, rest = divmod(length, size)
    return float(whole) if rest == 0 and isinstance(whole, int) else jnp.asarray(length) / jnp.asarray(size)


@operator("Resize", since=11)
def _resize(
    x: Array,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Source = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Any:
    how = _Filter(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside
    )
    chosen = [axis_in(axis, x.ndim) for axis in axes or range(x.ndim)]
    before = [x.shape[axis] for axis in chosen]
    factors: list[Any] = [] if scales is None else scales.tolist()
    lengths: list[Any] = [] if sizes is None else sizes.tolist()
    if sorted(map(len, (factors, lengths))) != [0, len(chosen)]:
        raise ValueError(f"it needs either {len(chosen)} scales or as many sizes")
    if factors:
        lengths = list(map(_scaled, before, factors))
    else:
        factors = list(map(_ratio, lengths, before))
        if keep_aspect_ratio_policy != "stretch":
            if any(isinstance(factor, jax.Array) for factor in factors):
                raise OperatorError("keeping the aspect ratio needs known sizes. Fix those of the input.")
            pick = min if keep_aspect_ratio_policy == "not_larger" else max
            factors = [pick(factors)] * len(chosen)
            lengths = [int(size * factors[0] + 0.5) for size in before]
    regions = [(0, 1)] * len(chosen)
    if how.source == "tf_crop_and_resize" and roi is not None and roi.size:
        regions = roi.reshape(2, len(chosen)).T.tolist()
    found = map(_Axis, before, lengths, factors, regions)
    return _resized(x, dict(zip(chosen, found, strict=True)), how, extrapolation_value)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def _upsample(x: Array, scales: Known, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Any:
    for at, (size, scale) in enumerate(zip(x.shape, scales.tolist(), strict=True)):
        how = _Filter(mode.removeprefix("bi"), "asymmetric", "ceil" if scale < 1 else "floor")
        x = _resized(x, {at: _Axis(size, _scaled(size, scale), scale, (0, 1))}, how)
    return x
