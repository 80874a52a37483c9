"""Recognises a matrix such as `np.tri(T)`, whose entries depend only on their distance from the diagonal."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.signal import Clock, Signal, Windows
from jaxrt.pulse.signals.step import StepContext

_LONGEST_PERIOD = 512
_LONGEST_CYCLE = 64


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
            later, earlier = matrix[period:, step:], matrix[:-period, :-step]
            # The first row and column rule out most periods at little cost.
            if later.size and all(np.array_equal(later[i], earlier[i]) for i in (0, np.s_[:, 0], ...)):
                blocks = [matrix[row : row + period, :step] for row in range(period, len(matrix), period)]
                if len(blocks[-1]) < period:
                    blocks[-1] = np.concatenate([blocks[-1], blocks[-2][len(blocks[-1]) :]])
                band = np.concatenate([*blocks[::-1], matrix[:period]], 1)
                return Diagonals(data.shape, clocks, band, step, -len(blocks) * step)
        return None

    def continued(self, pulses: int | None) -> "Diagonals | None":
        """The band of a longer matrix, if both its ends have settled. Only a flat end goes on for ever."""
        by_distance = self.band.swapaxes(0, 1)
        is_mask = len(np.unique(self.band)) <= 2
        count = pulses and (pulses + 2) * self.clocks[1].rate + max(self.clocks[1].extra, 0) + self.step
        before, after = (
            _continued(side, count, is_mask)
            for side in (by_distance[: -self.first][::-1], by_distance[-self.first :])
        )
        if before is None or after is None:
            return None
        return replace(self, band=np.concatenate([before[::-1], after]).swapaxes(0, 1), first=-len(before))

    def trimmed(self) -> "Diagonals":
        """Without the entries at its ends that only repeat the one before."""
        by_distance = self.band.swapaxes(0, 1).reshape(self.band.shape[1], -1)
        (changes,) = np.nonzero((by_distance[1:] != by_distance[:-1]).any(1))
        start, stop = (changes[0], changes[-1] + 2) if len(changes) else (0, 1)
        return replace(self, band=self.band[:, start:stop].copy(), first=self.first + int(start))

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


def _continued(side: np.ndarray, count: int | None, is_mask: bool) -> np.ndarray | None:
    """The entries at distances 0, 1, ..., up to `count` if the outer half of them repeats or climbs evenly.

    Steps that lie ever further apart, as buckets do, show in that half. A mask needs to show less.
    """
    half = len(side) // 2
    tail = side[-(max(half // 8, min(half, 16)) if is_mask else half) :]
    if (tail == tail[-1]).all():
        return side
    if count is None:
        return None
    rounding = 4 * float(np.finfo(side.dtype).eps) if side.dtype.kind == "f" else 0
    for cycle in range(1, min(_LONGEST_CYCLE, len(tail) // 4) + 1):
        rounds = tail[len(tail) % cycle :].astype(float).reshape(-1, cycle, *side.shape[1:])
        with np.errstate(invalid="ignore"):
            climb = np.where(rounds[-1] == rounds[0], 0, rounds[-1] - rounds[0]) / (len(rounds) - 1)
            even = rounds[-1] + np.multiply.outer(np.arange(1 - len(rounds), 1), climb)
            error = np.where(even == rounds, 0, np.abs(even - rounds))
            allowed = rounding * np.nan_to_num(np.abs(rounds).max(0), posinf=0) * (climb != 0)
        if (error <= allowed).all():
            more = rounds[-1] + np.multiply.outer(np.arange(1, (count - len(side)) // cycle + 2), climb)
            more = more.reshape(-1, *side.shape[1:])
            fits = side.dtype.kind == "f" or np.array_equal(more.astype(side.dtype), more)
            return np.concatenate([side, more.astype(side.dtype)]) if fits else None
    return None
