"""Interval arithmetic on values that move with the stream."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

INF = math.inf
MODERATE = 2000.0
"""The size that data and weights are assumed to stay within, where a mask is added to them."""


@dataclass(frozen=True, slots=True)
class Bound:
    """For every pulse count `n`, a value lies in `slope * n + [low, high]` and in `[least, most]`."""

    slope: float
    low: float
    high: float
    least: float
    most: float

    def along(self, slope: float) -> tuple[float, float]:
        """The range of the value less `slope * n`."""
        alike = math.isclose(self.slope, slope)
        low = self.low if alike or self.slope > slope else -INF
        high = self.high if alike or self.slope < slope else INF
        return max(low, self.least if slope <= 0 else -INF), min(high, self.most if slope >= 0 else INF)

    def within(self, least: float, most: float) -> "Bound":
        return moving(self.slope, self.low, self.high, max(self.least, least), min(self.most, most))

    def is_exactly(self, value: float) -> bool:
        return self.least == self.most == value

    @property
    def value(self) -> float | None:
        """The one number that it allows, if there is only one."""
        return self.least if self.least == self.most else None


def between(least: float, most: float) -> Bound:
    return Bound(0, least, most, least, most)


def moving(slope: float, low: float, high: float, least: float = -INF, most: float = INF) -> Bound:
    if abs(slope) < 1e-12:
        return between(max(low, least), min(high, most))
    return Bound(
        slope, low, high, max(least, low) if slope > 0 else least, most if slope > 0 else min(most, high)
    )


ANYTHING, ZERO, TRUE, EITHER = between(-INF, INF), between(0, 0), between(1, 1), between(0, 1)


def of_dtype(dtype: Any) -> Bound:
    """All that a dtype can hold."""
    if dtype == jnp.bool_:
        return EITHER
    if isinstance(dtype, np.dtype | type) and np.issubdtype(dtype, np.integer):
        return between(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return ANYTHING


def of_data(data: Any) -> Bound:
    """The range of an array."""
    data = np.asarray(data)
    if data.size == 0 or data.dtype.kind == "c":
        return ANYTHING
    least, most = float(data.min()), float(data.max())
    return ANYTHING if np.isnan(least) else between(least, most)


def fitted(x: Bound, dtype: Any) -> Bound:
    """Accounts for how a dtype rounds and wraps. Positions themselves are kept within int32 elsewhere."""
    if jnp.issubdtype(dtype, jnp.inexact):
        if jnp.dtype(dtype).itemsize >= 4 or max(-x.least, x.most) <= 256:
            return x
        # Half precision cannot tell large neighbours apart.
        return between(x.least - _size(x.least) / 128, x.most + _size(x.most) / 128)
    whole = of_dtype(dtype)
    if whole == ANYTHING:
        return whole
    wide = whole.most >= 2**31 - 1
    if (x.least < whole.least and not (wide and whole.least)) or (x.most > whole.most and not wide):
        return whole
    if x.slope != round(x.slope):
        return x
    return moving(x.slope, _ceil(x.low), _floor(x.high), _ceil(x.least), _floor(x.most))


def hull(*bounds: Bound) -> Bound:
    slope = max((x.slope for x in bounds), key=abs)
    lows, highs = zip(*(x.along(slope) for x in bounds), strict=True)
    return moving(slope, min(lows), max(highs), min(x.least for x in bounds), max(x.most for x in bounds))


def negative(x: Bound) -> Bound:
    return Bound(-x.slope, -x.high, -x.low, -x.most, -x.least)


def add(x: Bound, y: Bound) -> Bound:
    if -INF in (x.most, y.most):
        return between(-INF, -INF)
    ends = (x.low + y.low, x.high + y.high, x.least + y.least, x.most + y.most)
    return ANYTHING if any(map(math.isnan, ends)) else moving(x.slope + y.slope, *ends)


def subtract(x: Bound, y: Bound) -> Bound:
    return add(x, negative(y))


def multiply(x: Bound, y: Bound) -> Bound:
    """Zero times anything is zero: data that is not finite spoils the whole model too."""
    corners = [a * b if a and b else 0.0 for a in (x.least, x.most) for b in (y.least, y.most)]
    for scaled, factor in ((x, y), (y, x)):
        if scaled.slope and factor.least == factor.most and 0 < abs(factor.most) < INF:
            low, high = sorted((scaled.low * factor.most, scaled.high * factor.most))
            return moving(scaled.slope * factor.most, low, high, min(corners), max(corners))
    return between(min(corners), max(corners))


def divide(x: Bound, y: Bound) -> Bound:
    if x.is_exactly(0):
        return ZERO
    return multiply(x, between(1 / y.most, 1 / y.least)) if y.least > 0 or y.most < 0 else ANYTHING


def floor(x: Bound, gap: float = 1 - 1e-4) -> Bound:
    """Rounds down a value that is at most `gap` above a whole number."""
    if x.slope == round(x.slope):
        return moving(x.slope, _floor(x.low), _floor(x.high), _floor(x.least), _floor(x.most))
    return moving(x.slope, x.low - gap, x.high, _floor(x.least), _floor(x.most))


def floor_divide(x: Bound, y: Bound) -> Bound:
    return floor(divide(x, y), 1 - 1 / y.most) if y.least == y.most > 0 else ANYTHING


def truncate(x: Bound) -> Bound:
    down, up = floor(x), negative(floor(negative(x)))
    return down if x.least >= 0 else up if x.most <= 0 else hull(down, up)


def remainder(x: Bound, y: Bound, gap: float) -> Bound:
    """The remainder that has the sign of `x`, and is at least `gap` smaller than `y`."""
    if not 0 < y.least <= y.most < INF:
        return ANYTHING
    if y.least == y.most and x.least >= 0 and x.slope % y.most == 0 and x.high - x.low < y.most:
        low, high = x.low % y.most, x.high % y.most
        if low <= high:
            return between(low, high)
    return between(max(min(x.least, 0), gap - y.most), min(max(x.most, 0), y.most - gap))


def maximum(x: Bound, y: Bound) -> Bound:
    slope = max(x.slope, y.slope) if x.slope and y.slope else x.slope or y.slope
    (x_low, x_high), (y_low, y_high) = x.along(slope), y.along(slope)
    return moving(slope, max(x_low, y_low), max(x_high, y_high), max(x.least, y.least), max(x.most, y.most))


def minimum(x: Bound, y: Bound) -> Bound:
    return negative(maximum(negative(x), negative(y)))


def absolute(x: Bound) -> Bound:
    return x if x.least >= 0 else maximum(x, negative(x)).within(0, INF)


def less(x: Bound, y: Bound) -> Bound:
    if x.most < y.least or x.least >= y.most:
        return TRUE if x.most < y.least else ZERO
    difference = subtract(x, y)
    return TRUE if difference.most < -1e-6 else ZERO if difference.least >= 0 else EITHER


def equal(x: Bound, y: Bound) -> Bound:
    below, above = less(x, y), less(y, x)
    return ZERO if TRUE in (below, above) else TRUE if below == above == ZERO else EITHER


def opposite(x: Bound) -> Bound:
    return between(1 - x.most, 1 - x.least)


def select(which: Bound, *cases: Bound) -> Bound:
    return hull(*(cases[int(max(which.least, 0)) : int(min(which.most, len(cases))) + 1] or cases))


def rising(function: Callable[[float], float]) -> Callable[[Bound], Bound]:
    """The bound of a function that never falls."""
    return lambda x: between(function(x.least), function(x.most))


def exp(x: float) -> float:
    """Exactly zero below the point where float64 underflows."""
    return math.exp(x) if x < 700 else INF


def _size(x: float) -> float:
    return abs(x) if math.isfinite(x) else 0.0


def _floor(x: float) -> float:
    return float(math.floor(x + 1e-6)) if math.isfinite(x) else x


def _ceil(x: float) -> float:
    return -_floor(-x)
