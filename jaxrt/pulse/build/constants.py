"""Signals for the constants of a trace: plain ones, lengths, and tables that NumPy made for each length."""

import math
from functools import partial
from typing import Any

import numpy as np

from jaxrt.graph import Operation, Value
from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.longest import LARGEST_SQUARE
from jaxrt.pulse.signals.anchors import Anchored
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.diagonals import Diagonals
from jaxrt.pulse.signals.periodic import Period
from jaxrt.pulse.signals.signal import Clock, Extent, Refusal, Signal
from jaxrt.pulse.signals.tables import table


class Length(Refusal):
    """A number that follows the length, `extent + shift`. Only a few operations can use one."""

    def __init__(self, operation: Operation | None, symbol: str, extent: Extent, shift: float) -> None:
        super().__init__(operation, _needs_length(symbol))
        self.symbol, self.extent, self.shift = symbol, extent, shift

    def blame(self, reader: Operation) -> Refusal:
        return Refusal(reader, self.reason)


def _needs_length(symbol: str) -> str:
    return (
        f"it uses a number computed from {symbol}, which is not known until the stream ends. "
        "Use a constant, or the position of each frame (jnp.arange)."
    )


def fixed(data: Any, dtype: Any) -> Signal:
    """The signal for data that is the same at every length."""
    numeric = isinstance(dtype, np.dtype)
    bound = (lambda prover, windows: of_data(data)) if numeric else None
    return Signal(np.shape(data), dtype, (), (), lambda _: (), lambda step, windows: data, bound)


def constant(builder: Builder, value: Value, reader: Operation | None) -> Signal | Refusal:
    if builder.family.growth(value):
        return _growing(builder, value, reader)
    if not builder.family.varies(value):
        return fixed(value.constant, value.dtype)

    def number(twin: Twin) -> float:
        return float(np.asarray(twin.value(value).constant).item())

    real = value.size == 1 and np.dtype(value.dtype).kind in "iuf"
    slope = builder.family.slope(number) if real else None
    if slope is None or slope <= 0 or slope != int(slope):
        return Refusal(reader, _needs_length(builder.symbol), misfit=real)
    shift = number(Twin(builder.family.graph)) % 1
    builder.checks.append((reader, lambda twin: number(twin) % 1 == shift))
    builder.readers[value] = reader
    return Length(reader, builder.symbol, builder.extent(value, lambda twin: math.floor(number(twin))), shift)


def data_at(builder: Builder, value: Value, twin: Twin) -> np.ndarray:
    """A constant as another trace has it."""
    theirs = twin.value(value)
    if theirs.constant is not None:
        return np.asarray(theirs.constant)
    # A slice of the whole of a closed-over table is the table itself, and so a weight.
    names = [name for name, weight in twin.graph.weights.items() if weight is theirs]
    return np.asarray(builder.weights.get(names[0], ()) if names else ())


def _pattern(
    builder: Builder, value: Value, clocks: tuple[Clock, ...]
) -> Period | Diagonals | Anchored | None:
    """The pattern that a table has in the reference, and in the longest trace."""
    example, reach = np.asarray(value.constant), builder.reach
    if len(clocks) == 1:
        period = Period.find(example, clocks[0])
        return period if period and period.explains(data_at(builder, value, reach.longest.twin)) else None
    twin, complete, _ = reach.longest
    data = data_at(builder, value, twin)
    if data.ndim != example.ndim or len(clocks) > 2:
        return None
    if (band := Diagonals.find(data, clocks)) is not None:
        band = band if complete else band.continued(builder.capacity)
        return band and band.trimmed()
    return Anchored.find(data, clocks, builder.capacity) if builder.capacity and not complete else None


def _growing(builder: Builder, value: Value, reader: Operation | None) -> Signal | Refusal:
    """A table that follows a pattern streams for ever. Any other is fetched at the capacity."""
    clocks = tuple(builder.clock(value, axis) for axis in builder.family.growth(value))
    data, twins = partial(data_at, builder, value), [*builder.family.twins, Twin(builder.family.graph)]
    pattern = _pattern(builder, value, clocks)
    if pattern is not None and all(pattern.explains(data(twin)) for twin in twins):
        builder.checks.append((reader, lambda twin: pattern.explains(data(twin))))
        if not isinstance(pattern, Period):
            return pattern.signal()
        return pattern.signal(builder.extent(value, lambda twin: twin.value(value).shape[clocks[0].axis]))

    def is_part(part: np.ndarray, whole: np.ndarray) -> bool:
        corner = whole[tuple(slice(size) for size in part.shape)] if whole.ndim == part.ndim else None
        return corner is not None and np.array_equal(corner, part, equal_nan=part.dtype.kind in "fc")

    if not all(is_part(data(twin), data(twins[-1])) for twin in twins[:-1]):
        return Refusal(
            reader,
            f"it reads a table whose entries change with {builder.symbol}, which is not known until the "
            "stream ends. Compute each entry from its position alone.",
        )
    if builder.capacity is None:
        return Refusal(
            reader,
            f"it reads a table that was computed outside JAX for this value of {builder.symbol}. Pass "
            "capacity=, the most frames that a stream will have, or compute the table with jax.numpy.",
        )
    if (longest := builder.reach.whole()) is None:
        return Refusal(
            reader,
            "it reads a table that was computed outside JAX, which only a trace at the capacity has in "
            f"full. There, NumPy would make a matrix with {builder.symbol} on two axes. Compute that with "
            f"jax.numpy, or pass a capacity that gives it at most {LARGEST_SQUARE} rows.",
        )
    whole = data(longest)
    builder.checks.append((reader, lambda twin: is_part(data(twin), whole)))
    # Each layer of a model tends to build the same mask again.
    key = (whole.shape, whole.dtype, clocks, hash(whole.tobytes()))
    if key not in builder.shared or not is_part(builder.shared[key][0], whole):
        builder.shared[key] = whole, table(fixed(whole, value.dtype), clocks)
    signal: Signal = builder.shared[key][1]
    return signal
