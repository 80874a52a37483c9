"""What a signal can ask while one step of a stream is traced, and the array helpers that all share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph.axes import changed
from jaxrt.pulse.signals.signal import Extent, Leaf, Request, Signal, Window, Windows, ancestry


@dataclass
class StepContext:
    """Advances a stream from `position` pulses by `pulses` more. `lengths` is given in a flush only.

    Frames and lengths leave out the `laps` that a long stream has run, of `lap` pulses each. That is
    all one to a signal that only compares them. One that counts with them adds `lapped`, and has a `pace`.
    """

    position: Any
    pulses: int
    weights: Mapping[str, Any]
    inputs: Mapping[int, Any] = field(default_factory=dict)
    lengths: Any = None
    state: Mapping[Leaf, Any] = field(default_factory=dict)
    laps: Any = 0
    lap: int = 0
    updates: dict[Leaf, Any] = field(default_factory=dict)
    _shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def flush(self) -> bool:
        return self.lengths is not None

    def frame(self, rate: int, offset: int) -> Any:
        """The index `position * rate + offset`, an int32 scalar."""
        key = (rate, offset)
        if key not in self._shared:
            if rate == 0:
                self._shared[key] = np.int32(offset)
            elif offset:
                self._shared[key] = self.frame(rate, 0) + np.int32(offset)
            else:
                self._shared[key] = self.position if rate == 1 else self.position * np.int32(rate)
        return self._shared[key]

    def frames(self, window: Window) -> Any:
        """The index of each frame of a window."""
        if window not in self._shared:
            self._shared[window] = lax.iota(np.int32, window.size) + self.frame(window.rate, window.start)
        return self._shared[window]

    def lapped(self, count: Any, by: int, period: int = 1, dtype: Any = np.int32) -> Any:
        """`count`, plus what it has gained in earlier laps at `by` every `period` pulses.

        It may wrap, unless the `dtype` that it is wanted for is int64.
        """
        if not self.lap:
            return count
        kind: Any = np.int64 if dtype == np.int64 else np.int32
        key = ("lapped", gain := self.lap // period * by, kind)
        if key not in self._shared:
            self._shared[key] = lax.convert_element_type(self.laps, kind) * np.int64(gain).astype(kind)
        return lax.convert_element_type(count, kind) + self._shared[key]

    def positions(self, window: Window, dtype: Any = np.int32) -> Any:
        """The index of each frame of a window, from the start of the stream."""
        return self.lapped(self.frames(window), window.rate, dtype=dtype)

    def length(self, extent: Extent) -> Any:
        """The true value in a flush. Before that, the least that it can turn out to be."""
        if not self.flush:
            return self.frame(extent.rate, self.pulses * extent.rate + extent.extra)
        if extent not in self._shared:
            self._shared[extent] = self.lengths[extent.index]
        return self._shared[extent]


def compute_afresh(step: StepContext, requests: Sequence[Request], given: Mapping[Signal, Any]) -> list[Any]:
    """Computes signals that need no state from the `given` ones, which are read at one window each."""
    signals = ancestry([signal for signal, _ in requests])
    wanted: dict[Signal, dict[Windows, None]] = {signal: {} for signal in signals}
    for signal, windows in requests:
        wanted[signal][windows] = None
    for signal in reversed(signals):
        for windows in () if signal in given else wanted[signal]:
            for x, read in zip(signal.inputs, signal.taps(windows), strict=True):
                wanted[x][read] = None
    arrays: dict[Request, Any] = {}
    for signal in signals:
        for windows in wanted[signal]:
            if signal in given:
                arrays[signal, windows] = given[signal]
            else:
                inputs = [arrays[tap] for tap in zip(signal.inputs, signal.taps(windows), strict=True)]
                arrays[signal, windows] = signal.compute(step, windows, *inputs)
    return [arrays[request] for request in requests]


def cut(x: Any, axis: int, start: int, stop: int) -> Any:
    """The entries from `start` up to `stop` along `axis`, with zeros for those that `x` does not have."""
    size = x.shape[axis]
    low, high = min(max(start, 0), size), max(min(stop, size), 0)
    if low >= high:
        return jnp.zeros(changed(x.shape, axis, stop - start), x.dtype)
    if high - low < size:
        x = lax.slice_in_dim(x, low, high, axis=axis)
    if high - low < stop - start:
        sides = changed([(0, 0, 0)] * x.ndim, axis, (low - start, stop - high, 0))
        x = lax.pad(x, np.zeros((), x.dtype), sides)
    return x


def choose(condition: Any, axis: int, x: Any, otherwise: Any) -> Any:
    """`x` in the frames along `axis` where `condition` holds. It selects, so that NaN does not spread."""
    otherwise = lax.convert_element_type(otherwise, x.dtype)
    if otherwise.shape != x.shape:
        otherwise = jnp.broadcast_to(otherwise, x.shape)
    return lax.select(lax.broadcast_in_dim(condition, x.shape, (axis,)), x, otherwise)


def take(x: Any, frames: Any, axis: int) -> jax.Array:
    """The given frames of `x`, or the nearest that it has."""
    if x.shape[axis] == 1:
        return jnp.broadcast_to(x, changed(x.shape, axis, frames.shape[0]))
    return jnp.take(x, frames, axis=axis, mode="clip")
