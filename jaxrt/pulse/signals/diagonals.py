"""Recognises a matrix such as `np.tri(T)`, whose entries depend only on their distance from the diagonal."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.signal import Clock, Signal, Windows
from jaxrt.pulse.signals.step import StepContext

_LONGEST_PERIOD = 16


@dataclass(frozen=True)
class Diagonals:
    """Entry `(i, j)` is `band[i % period, j - i // period * step - first]`, or the nearest that `band` has.

    `band` has the two time axes first, and `period` is its first size.
    """

    shape: tuple[int, ...]
    clocks: tuple[Clock, ...]
    band: np.ndarray
    step: int
    first: int

    @staticmethod
    def find(data: np.ndarray, clocks: tuple[Clock, ...]) -> "Diagonals | None":
        if data.dtype.kind not in "biuf" or len(clocks) != 2:
            return None
        matrix = np.moveaxis(data, [clock.axis for clock in clocks], (0, 1))
        for pulses in range(1, min(_LONGEST_PERIOD, len(matrix) // clocks[0].rate // 4) + 1):
            period, step = (pulses * clock.rate for clock in clocks)
            if np.array_equal(matrix[period:, step:], matrix[:-period, :-step]):
                middle = len(matrix) // period // 2
                rows = matrix[middle * period : (middle + 1) * period]
                (changes,) = np.nonzero(
                    (rows[:, 1:] != rows[:, :-1]).swapaxes(0, 1).reshape(rows.shape[1] - 1, -1).any(1)
                )
                start, stop = (changes[0], changes[-1] + 2) if len(changes) else (0, 1)
                return Diagonals(data.shape, clocks, rows[:, start:stop], step, int(start) - middle * step)
        return None

    def explains(self, data: np.ndarray) -> bool:
        if data.ndim != len(self.shape):
            return False
        matrix = np.moveaxis(data, [clock.axis for clock in self.clocks], (0, 1))
        period, columns = len(self.band), np.arange(matrix.shape[1])
        # Past the first row and column, each entry only has to repeat the one up the diagonal from it.
        edges = [(slice(period), slice(None)), (slice(None), slice(self.step))]
        return np.array_equal(matrix[period:, self.step :], matrix[:-period, : -self.step]) and all(
            np.array_equal(matrix[i, j], self._entries(np, np.arange(len(matrix))[i], columns[j]))
            for i, j in edges
        )

    def signal(self) -> Signal:
        def frames(step: StepContext, windows: Windows) -> Any:
            entries = self._entries(jnp, *map(step.frames, windows))
            return jnp.moveaxis(entries, (0, 1), [clock.axis for clock in self.clocks])

        made = Signal(self.shape, self.band.dtype, self.clocks, (), lambda _: (), frames, self._bound)
        return made.but(period=len(self.band) // self.clocks[0].rate)

    def _entries(self, library: Any, rows: Any, columns: Any) -> Any:
        period, width = self.band.shape[:2]
        distance = columns[None] - (rows // period * self.step + self.first)[:, None]
        return library.asarray(self.band)[(rows % period)[:, None], library.clip(distance, 0, width - 1)]

    def _bound(self, prover: Any, windows: Windows) -> bounds.Bound:
        (rows, columns), (period, width) = windows, self.band.shape[:2]
        if bool(rows.rate) != bool(columns.rate):
            return of_data(self.band)
        found = []
        # A pulse may be a part of a period, so the windows meet the band in several places.
        for pulses in range(period // rows.rate if rows.rate else 1):
            own, other = (w.shifted(pulses * w.rate) for w in windows)
            for row in range(own.start, min(own.stop, own.start + period)):
                last = row + (own.stop - 1 - row) // period * period
                ends = (other.start - last // period * self.step, other.stop - 1 - row // period * self.step)
                low, high = np.clip(np.array(ends) - self.first, 0, width - 1)
                found.append(of_data(self.band[row % period, low : high + 1]))
        return bounds.hull(*found)
