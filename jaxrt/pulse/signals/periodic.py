"""Recognises a table such as `np.arange(T)`, which repeats or climbs evenly but for its two ends."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.signal import Clock, Extent, Signal, Windows
from jaxrt.pulse.signals.step import StepContext
from jaxrt.pulse.signals.tables import periodic_bound

_LONGEST_PERIOD = 64


@dataclass(frozen=True)
class Period:
    """Frame `i` is `cycle[i % period] + climb * (i // period)`, plus `head` and `tail` at the two ends.

    The arrays have time first. `example` is the table that they were read from.
    """

    example: np.ndarray
    clock: Clock
    cycle: np.ndarray
    climb: Any
    head: np.ndarray
    tail: np.ndarray

    @staticmethod
    def find(data: np.ndarray, clock: Clock) -> "Period | None":
        if data.dtype.kind not in "biuf" or not data.size or not np.isfinite(data).all():
            return None
        rows = np.moveaxis(data, clock.axis, 0).astype(np.float32 if data.dtype.kind == "f" else np.int32)
        third = len(rows) // 3
        for period in range(clock.rate, min(third // 2, _LONGEST_PERIOD * clock.rate) + 1, clock.rate):
            steps = rows[third + period : 2 * third + period] - rows[third : 2 * third]
            climb = steps.flat[0]
            if (steps != climb).any() or climb < 0 or climb != int(climb):
                continue
            first = -(-third // period)
            cycle = rows[first * period : (first + 1) * period] - climb * rows.dtype.type(first)
            plain = Period(data, clock, cycle, climb, rows[:0], rows[:0])
            fix = rows - plain._rows(np, np.arange(len(rows)), len(rows))
            (odd,) = np.nonzero(fix.reshape(len(rows), -1).any(1))
            head, tail = odd[odd < third].max(initial=-1) + 1, odd[odd >= third].min(initial=len(rows))
            return replace(plain, head=fix[:head], tail=fix[tail:])
        return None

    def explains(self, data: np.ndarray) -> bool:
        if data.ndim != self.example.ndim:
            return False
        rows = np.moveaxis(data, self.clock.axis, 0)
        ours = self._rows(np, np.arange(len(rows)), len(rows))
        # Adding a correction rounds a float once more than the table's own sum did.
        rounding = 1e-6 * np.abs(self.cycle).max() if data.dtype.kind == "f" and not self.climb else 0
        return ours.shape == rows.shape and bool((np.abs(ours - rows) <= rounding).all())

    def signal(self, end: Extent) -> Signal:
        clock, dtype = replace(self.clock, ready=self.clock.extra - len(self.tail)), self.example.dtype
        period = len(self.cycle) // clock.rate

        def frames(step: StepContext, windows: Windows) -> Any:
            rows = self._rows(jnp, step.frames(windows[0]), step.length(end) if step.flush else None)
            if self.climb:
                rows = rows + step.lapped(np.int32(0), int(self.climb), period, dtype).astype(rows.dtype)
            return jnp.moveaxis(rows, 0, clock.axis).astype(dtype)

        made = Signal(self.example.shape, dtype, (clock,), (), lambda _: (), frames, self._bound)
        return made.but(pace=-(-int(self.climb) // period), period=period)

    def _rows(self, library: Any, frames: Any, length: Any) -> Any:
        period = len(self.cycle)
        spread = (slice(None), *[None] * (self.cycle.ndim - 1))
        rows = library.asarray(self.cycle)[frames % period] if period > 1 else self.cycle
        rows = rows + (self.climb * (frames // period).astype(self.cycle.dtype))[spread]
        for fix, first in ((self.head, 0), (self.tail, None if length is None else length - len(self.tail))):
            if len(fix) and first is not None:
                inside = ((frames >= first) & (frames < first + len(fix)))[spread]
                nearest = library.asarray(fix)[library.clip(frames - first, 0, len(fix) - 1)]
                rows = rows + library.where(inside, nearest, 0)
        return rows

    def _bound(self, prover: Any, windows: Windows) -> bounds.Bound:
        if not windows[0].rate and windows[0].stop <= len(self.head):
            return of_data(self._rows(np, np.arange(max(windows[0].start, 0), windows[0].stop), None))
        cycle = self.cycle.reshape(len(self.cycle), -1)
        plain = periodic_bound(cycle.min(1), cycle.max(1), float(self.climb), windows[0])
        fixes = np.concatenate([self.head.ravel(), self.tail.ravel(), [0]])
        most = float(self.example.max()) + float(self.climb) * prover.horizon
        fixed = bounds.add(plain, bounds.between(float(fixes.min()), float(fixes.max())))
        return fixed.within(float(self.example.min()), most)
