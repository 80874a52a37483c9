"""Recognises a band whose first columns differ, as a mask's do if every frame also sees the first few."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.diagonals import Diagonals
from jaxrt.pulse.signals.signal import Clock, Signal, Windows
from jaxrt.pulse.signals.step import StepContext
from jaxrt.pulse.signals.views import overlaid, shifted

_WIDEST = 256


@dataclass(frozen=True)
class Anchored:
    """The columns of `head`, whose last row repeats for ever, and then those of `rest`.

    `head` has the two time axes first.
    """

    head: np.ndarray
    rest: Diagonals

    @staticmethod
    def find(data: np.ndarray, clocks: tuple[Clock, ...], pulses: int) -> "Anchored | None":
        """The pattern, continued for a stream of so many pulses."""
        matrix = np.moveaxis(data, [clock.axis for clock in clocks], (0, 1))
        head = matrix[:, : min(_WIDEST, matrix.shape[1] // 4)]
        rest = Diagonals.find(_from_column(data, clocks, head.shape[1]), clocks)
        rest = rest and rest.continued(pulses + head.shape[1])
        (changes,) = np.nonzero((head[1:] != head[:-1]).reshape(len(head) - 1, -1).any(1))
        rows = changes.max(initial=0) + 2
        return Anchored(head[:rows].copy(), rest.trimmed()) if rest and rows < len(head) * 15 // 16 else None

    def explains(self, data: np.ndarray) -> bool:
        clocks, width = self.rest.clocks, self.head.shape[1]
        if data.ndim != self.head.ndim:
            return False
        head = np.moveaxis(data, [clock.axis for clock in clocks], (0, 1))[:, :width]
        return np.array_equal(head, self._entries(np, *map(np.arange, head.shape[:2]))) and (
            data.shape[clocks[1].axis] <= width or self.rest.explains(_from_column(data, clocks, width))
        )

    def signal(self) -> Signal:
        rest, width = self.rest.signal(), self.head.shape[1]

        def frames(step: StepContext, windows: Windows) -> Any:
            return jnp.moveaxis(self._entries(jnp, *map(step.frames, windows)), (0, 1), rest.axes)

        moved = shifted(rest, rest.axes[1], -width).but(clocks=rest.clocks)
        return overlaid(moved, rest.but(compute=frames, bound=self._bound), rest.axes[1], 0, width)

    def _entries(self, library: Any, rows: Any, columns: Any) -> Any:
        height, width = self.head.shape[:2]
        return library.asarray(self.head)[rows.clip(0, height - 1)[:, None], columns.clip(0, width - 1)]

    def _bound(self, prover: Any, windows: Windows) -> bounds.Bound:
        """Holds for as long as the windows meet the head."""
        (rows, columns), (height, width) = windows, self.head.shape[:2]
        if not (rows.rate and columns.rate and -width <= columns.start < width):
            return of_data(self.head)
        found = []
        for pulses in range(-((columns.start - width) // columns.rate)):
            own, other = (window.shifted(pulses * window.rate) for window in windows)
            first, last = np.clip([own.start, own.stop - 1], 0, height - 1)
            found.append(of_data(self.head[first : last + 1, max(other.start, 0) : max(other.stop, 1)]))
        return bounds.hull(*found)


def _from_column(data: np.ndarray, clocks: tuple[Clock, ...], column: int) -> np.ndarray:
    return data[(*[slice(None)] * clocks[1].axis, slice(column, None))]
