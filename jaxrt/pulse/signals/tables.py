"""Tables of fixed size that are read along time: learned positions, and masks kept as arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Clock, Signal, Window, Windows, settled
from jaxrt.pulse.signals.step import StepContext, cut, take


def table(source: Signal, clocks: Sequence[Clock]) -> Signal:
    """Reads `source` from its first entries on, as a signal with the given time axes."""
    ranges: dict[str, Any] = {}

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        for clock, window in zip(clocks, windows, strict=True):
            fresh = clock.fresh(step.pulses)
            inside = (
                window.start >= 0 and window.stop <= fresh.stop and window.size <= array.shape[clock.axis]
            )
            if window.rate == 0:
                array = cut(array, clock.axis, window.start, window.stop)
            elif inside and not step.flush:
                start = step.lapped(step.frame(window.rate, window.start), window.rate)
                array = lax.dynamic_slice_in_dim(
                    array, start, window.size, clock.axis, allow_negative_indices=False
                )
            else:
                array = take(array, step.positions(window), clock.axis)
        return array

    def bound(prover: Any, windows: Windows, whole: bounds.Bound) -> bounds.Bound:
        data = prover.data(source) if len(clocks) <= 2 and all(w.rate for w in windows) else None
        if data is None or data.dtype.kind == "c" or whole == bounds.ANYTHING:
            return whole
        if not ranges:
            others = tuple(axis for axis in range(data.ndim) if axis not in [clock.axis for clock in clocks])
            summarise = _by_phase if len(clocks) == 1 else _by_diagonal
            ranges["of"] = summarise(data.min(others), data.max(others), *(clock.rate for clock in clocks))
        found: bounds.Bound = ranges["of"](*windows)
        return found.within(whole.least, whole.most)

    made = Signal(source.shape, source.dtype, tuple(clocks), (source,), lambda _: [()], frames, bound)
    return settled(made, view=True)


def periodic_bound(lows: np.ndarray, highs: np.ndarray, climb: float, window: Window) -> bounds.Bound:
    """Bounds a window, if frame `i` is between `lows` and `highs` at `i % period`, plus `climb` a period."""
    period = len(lows)
    ends = np.r_[
        window.start : min(window.start + period, window.stop),
        max(window.stop - period, window.start) : window.stop,
    ]
    # A pulse may be a part of a period, so the window meets the cycle in several places.
    moves = np.arange(period // math.gcd(period, window.rate))[:, None] * window.rate
    frames = ends[None] + moves
    rise = climb * (frames // period - moves / period)
    low, high = (lows[frames % period] + rise).min(), (highs[frames % period] + rise).max()
    return bounds.moving(climb * window.rate / period, float(low), float(high))


def _by_phase(lows: np.ndarray, highs: np.ndarray, rate: int) -> Any:
    pulses = np.arange(len(lows)) // rate
    last = pulses[-1]
    climbs = lows.dtype.kind in "iu" and last > 0
    climb = (float(lows[last * rate]) - float(lows[0])) / last if climbs else 0.0
    phases = [slice(phase, None, rate) for phase in range(rate)]
    low = np.array([(lows[p] - climb * pulses[p]).min() for p in phases])
    high = np.array([(highs[p] - climb * pulses[p]).max() for p in phases])
    return lambda window: periodic_bound(low, high, climb, window)


def _by_diagonal(lows: np.ndarray, highs: np.ndarray, rate: int, other_rate: int) -> Any:
    """The range of a matrix by the phase of the row, and by how far the column is from the row's pulse."""
    rows, columns = lows.shape
    margin = (rows - 1) // rate * other_rate
    low, high = np.full((rate, margin + columns), np.inf), np.full((rate, margin + columns), -np.inf)
    for row in range(rows):
        start = margin - row // rate * other_rate
        place = (row % rate, slice(start, start + columns))
        low[place] = np.minimum(low[place], lows[row].astype(float))
        high[place] = np.maximum(high[place], highs[row].astype(float))

    def bound(first: Window, second: Window) -> bounds.Bound:
        least, most = np.inf, -np.inf
        for phase in range(rate):
            # These are the pulses in which the first window has a row of this phase.
            early, late = -((phase - first.start) // rate), (first.stop - 1 - phase) // rate
            if early <= late:
                start = np.clip(margin + second.start - late * other_rate, 0, margin + columns - 1)
                stop = np.clip(margin + second.stop - early * other_rate, start + 1, margin + columns)
                least = min(least, low[phase, start:stop].min())
                most = max(most, high[phase, start:stop].max())
        return bounds.between(float(least), float(most)) if least <= most else bounds.ANYTHING

    return bound
