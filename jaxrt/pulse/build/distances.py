"""Builds a value again, with one of its axes numbered by distance: from an origin that moves with the length.

Counted from its start, a table of `2 * T - 1` distances changes with `T`. Counted from its middle it does
not. Frames are negative on one side of the origin, and windows of them stand still.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, Value
from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.constants import data_at, fixed
from jaxrt.pulse.build.site import RULES, Site
from jaxrt.pulse.idioms.axes import feeding
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import INF
from jaxrt.pulse.signals.signal import Clock, Refusal, Signal, Window, Windows, aligned
from jaxrt.pulse.signals.step import StepContext, choose

Measure = Callable[[Twin], int]
_LINEAR = {"add", "sub", "mul", "neg", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze"}


class Range(NamedTuple):
    """Only the distances from `least` to `most` are right. A model that needs others gets the `refusal`."""

    least: float
    most: float
    refusal: Refusal


@dataclass(frozen=True)
class Distances:
    """Frame `d` of each signal is entry `origin + sign * d` of its value. `site` is the shift that asks."""

    site: Site
    origin: Measure
    sign: int
    ranges: list[Range] = field(default_factory=list)
    _made: dict[Value, Signal] = field(default_factory=dict)
    _axes: dict[Value, int] = field(default_factory=dict)

    def of(self, value: Value, axis: int) -> Signal:
        if self._axes.setdefault(value, axis) != axis:
            raise self.unsteady()
        if value not in self._made:
            self._made[value] = made = self._build(value, axis)
            if made.live and len(made.clocks) == 1:
                raise self.unsteady()
        return self._made[value]

    def steady(self, measure: Callable[[Twin], Any]) -> Any:
        """A number that must be the same at every length, or `None` if it is not."""
        family = self.site.builder.family
        number = measure(Twin(family.graph))
        if number is None or any(measure(twin) != number for twin in family.twins):
            return None
        self.site.expect(lambda twin: measure(twin) == number)
        return number

    def unsteady(self) -> Refusal:
        time = self.site.time
        return self.site.refuse(
            f"what it shifts into place does not follow from the distance alone, but changes with {time}, "
            f"which is not known until the stream ends. Embed the distances {time}-1 down to 1-{time}, "
            "or cut them from around the middle of a table."
        )

    def _build(self, value: Value, axis: int) -> Signal:
        builder = self.site.builder
        known, operation = builder.known.get(value), builder.matcher.producer(value)
        if axis not in builder.family.growth(value):
            return self._table(value, axis, self._known(value), self._fixed(self.origin), self.sign)
        if isinstance(known, Signal) and (clock := known.along(axis)) and clock.uniform:
            return known
        if line := self.steady(lambda twin: self._count(value, axis, twin)):
            return self._counting(value, axis, *line)
        if value.constant is not None:
            return self._tabulated(value, axis)
        if operation is None or any(reader is operation for reader, _ in builder.pads):
            raise self.unsteady()
        if feeds := feeding(operation, axis):
            return self._alike(operation, feeds)
        if operation.kind in ("slice", "dynamic_slice"):
            return self._sliced(operation, axis)
        if operation.kind == "rev":
            return self._flipped(operation, axis)
        if operation.kind == "concatenate":
            return self._joined(operation, axis)
        raise self.unsteady()

    def _from(self, origin: Measure, turn: int = 1) -> "Distances":
        return Distances(self.site, origin, self.sign * turn, self.ranges)

    def _fixed(self, measure: Measure) -> int:
        if (number := self.steady(measure)) is None:
            raise self.unsteady()
        return int(number)

    def _known(self, value: Value) -> Signal:
        known = self.site.builder.known[value]
        if isinstance(known, Refusal):
            raise self.unsteady() if value.constant is not None else known
        if known.gap or known.tails:
            raise known.flaw()
        return known

    def _signal(self, value: Value, inputs: list[Signal], compute: Any, bound: Any) -> Signal:
        site = self.site
        joined = {axis: [x.along(axis) for x in inputs] for axis in site.rates(value)}
        clocks = [
            site.clock(axis, min((c.ready for c in own if c), default=None), value)
            for axis, own in joined.items()
        ]
        return site.signal(inputs, aligned(inputs), compute, clocks, value=value, view=True, bound=bound)

    def _window(self, value: Value, axis: int, windows: Windows) -> Window:
        return windows[list(self.site.rates(value)).index(axis)]

    def _alike(self, operation: Operation, feeds: list[int | None]) -> Signal:
        """An operation that treats every distance alike does not mind how they are numbered."""
        pairs = zip(operation.inputs, feeds, strict=True)
        inputs = [self._known(x) if axis is None else self.of(x, axis) for x, axis in pairs]
        builder = copy.copy(self.site.builder)
        builder.known = {**builder.known, **self._made}
        made = RULES[operation.kind](Site(builder, operation), *inputs)
        made = made if isinstance(made, Signal) else made and made[0]
        if not isinstance(made, Signal) or any(clock.fold > 1 for clock in made.clocks):
            raise self.unsteady()
        return made

    def _count(self, value: Value, axis: int, twin: Twin) -> tuple[int, int] | None:
        """The value at distance 0 and its step, if it counts evenly."""
        line = self._line(value, axis, twin)
        return line and (line[0] + line[1] * self.origin(twin), line[1] * self.sign)

    def _line(self, value: Value, axis: int | None, twin: Twin) -> tuple[int, int] | None:
        """The first entry along an axis and the step, if they are whole numbers and tell all entries."""
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in "if" or value.dtype.itemsize < 4:
            return None
        if value.constant is not None:
            data = data_at(self.site.builder, value, twin)
            if not data.size or data.size != (1 if axis is None else data.shape[axis]):
                return None
            first, steps = data.flat[0], np.diff(data.ravel()) if data.size > 1 else np.zeros(1)
            even = float(first).is_integer() and float(steps[0]).is_integer() and (steps == steps[0]).all()
            if even and value.dtype.kind == "f" and self.site.builder.family.varies(value):
                self.site.builder.readers.setdefault(value, self.site.operation)
            return (int(first), int(steps[0])) if even else None
        operation = self.site.builder.matcher.producer(value)
        if operation is None or operation.kind not in _LINEAR:
            is_iota = operation and operation.kind == "iota" and operation.params["dimension"] == axis
            return (0, 1) if is_iota else None
        feeds = [None] * len(operation.inputs) if axis is None else feeding(operation, axis)
        lines = [self._line(x, own, twin) for x, own in zip(operation.inputs, feeds or (), strict=False)]
        return _combined(operation.kind, *filter(None, lines)) if lines and all(lines) else None

    def _counting(self, value: Value, axis: int, first: int, rise: int) -> Signal:
        def frames(step: StepContext, windows: Windows) -> Any:
            counts = step.frames(self._window(value, axis, windows)) * np.int32(rise) + np.int32(first)
            return lax.broadcast_in_dim(counts.astype(value.dtype), made.shape_at(windows), (axis,))

        def bound(prover: Any, windows: Windows) -> bounds.Bound:
            _, start, stop = self._window(value, axis, windows)
            return bounds.between(*sorted((first + rise * start, first + rise * (stop - 1))))

        made = self._signal(value, [], frames, bound)
        return made

    def _table(self, value: Value, axis: int, source: Signal, origin: int, sign: int) -> Signal:
        """Reads an axis of fixed size. Beyond its ends, it repeats them."""
        if source.clocks:
            raise self.unsteady()

        def frames(step: StepContext, windows: Windows, array: Any) -> Any:
            entries = origin + sign * np.arange(windows[0].start, windows[0].stop)
            return jnp.take(array, np.clip(entries, 0, array.shape[axis] - 1), axis, mode="clip")

        # An axis of fixed size has no clock of its own, and the windows of any will do.
        clock = self.site.clock(axis, value=value) if self.site.rates(value) else Clock(axis, 1, 0, 0)
        return self.site.signal(
            [source], lambda _: [()], frames, [clock], value=value, view=True, bound=_hull
        )

    def _tabulated(self, value: Value, axis: int) -> Signal:
        """A table that NumPy made for each length is taken from the longest trace."""
        builder, site = self.site.builder, self.site
        if len(site.rates(value)) > 1:
            raise self.unsteady()

        def rows(twin: Twin) -> tuple[np.ndarray, int]:
            """The table in the order of distance, and the first distance."""
            data, origin = np.moveaxis(data_at(builder, value, twin), axis, 0), self.origin(twin)
            return (data, -origin) if self.sign > 0 else (data[::-1], origin - len(data) + 1)

        whole, least = rows(builder.reach.longest.twin)
        whole, most = whole.copy(), least + len(whole) - 1

        def agrees(twin: Twin) -> bool:
            data, first = rows(twin)
            start, stop = max(first, least), min(first + len(data), most + 1)
            return np.array_equal(data[start - first : stop - first], whole[start - least : stop - least])

        if not all(map(agrees, (*builder.family.twins, Twin(builder.family.graph)))):
            raise self.unsteady()
        site.expect(agrees)
        shorter, first = rows(builder.family.twins[0])
        refusal = site.refuse(
            f"it reads distances from a table that was computed outside JAX for this value of {site.time}. "
            + ("Confine the mask to a window" if builder.capacity else "Pass capacity=")
            + ", or compute the table with jax.numpy."
        )
        if not builder.reach.longest.complete:
            ends = (least if least < first else -INF, most if most >= first + len(shorter) else INF)
            self.ranges.append(Range(*ends, refusal))
        return self._table(value, axis, fixed(np.moveaxis(whole, 0, axis), value.dtype), -least, 1)

    def _sliced(self, operation: Operation, axis: int) -> Signal:
        x, (result,) = operation.inputs[0], operation.outputs

        def start(twin: Twin, axis: int = axis) -> int:
            if operation.kind == "slice":
                return int(twin.operation(operation).params["start_indices"][axis])
            if (line := self._line(operation.inputs[1 + axis], None, twin)) is None:
                raise self.unsteady()
            return min(max(line[0], 0), spare(twin, axis))

        def spare(twin: Twin, axis: int = axis) -> int:
            return _size(twin, operation, 0, axis) - twin.operation(operation).outputs[0].shape[axis]

        timed = {*self.site.rates(x), *self.site.rates(result)} - {axis}
        if set(operation.params.get("strides") or ()) - {1} or any(
            x.shape[a] != result.shape[a] for a in timed
        ):
            raise self.unsteady()
        starts = [0 if a == axis else self._fixed(partial(start, axis=a)) for a in range(x.ndim)]
        self._limit(operation, start, lambda twin: spare(twin) - start(twin))

        def frames(step: StepContext, windows: Windows, array: Any) -> Any:
            return lax.slice(array, starts, np.add(starts, made.shape_at(windows)).tolist())

        source = self._from(lambda twin: self.origin(twin) + start(twin)).of(x, axis)
        made = self._signal(result, [source], frames, _hull)
        return made

    def _flipped(self, operation: Operation, axis: int) -> Signal:
        (x,), others = operation.inputs, [a for a in operation.params["dimensions"] if a != axis]
        if set(others) & set(self.site.rates(x)):
            raise self.unsteady()
        source = self._from(lambda twin: _size(twin, operation, 0, axis) - 1 - self.origin(twin), -1).of(
            x, axis
        )
        return self._signal(x, [source], lambda step, windows, array: lax.rev(array, others), _hull)

    def _limit(self, operation: Operation, *margins: Measure) -> None:
        """Ends the stream where a slice has used up what lies on one side of it."""
        builder = self.site.builder
        for margin in margins:
            if (slope := builder.family.slope(margin)) is None:
                raise self.unsteady()
            if slope < 0:
                pulses = builder.pulses + margin(Twin(builder.family.graph)) // int(-slope)
                builder.limit(operation, builder.reference.length(pulses))

    def _joined(self, operation: Operation, axis: int) -> Signal:
        """The parts must meet at fixed distances, as the past and the future do."""

        def within(index: int) -> Measure:
            return lambda twin: self.origin(twin) - sum(_size(twin, operation, i, axis) for i in range(index))

        (result,), count = operation.outputs, len(operation.inputs)
        parts = [self._from(within(index)).of(x, axis) for index, x in enumerate(operation.inputs)]
        origins = [self._fixed(within(index)) for index in range(1, count)]

        def frames(step: StepContext, windows: Windows, joined: Any, *others: Any) -> Any:
            moves = step.frames(self._window(result, axis, windows)) * np.int32(self.sign)
            for origin, part in zip(origins, others, strict=True):
                joined = choose(moves >= -origin, axis, part, joined)
            return joined

        return self._signal(result, parts, frames, _hull)


def _size(twin: Twin, operation: Operation, index: int, axis: int) -> int:
    return twin.operation(operation).inputs[index].shape[axis]


def _hull(prover: Any, windows: Windows, *given: bounds.Bound) -> bounds.Bound:
    return bounds.hull(*given)


def _combined(kind: str, x: tuple[int, int], y: tuple[int, int] = (0, 0)) -> tuple[int, int] | None:
    if kind == "mul":
        return None if x[1] and y[1] else (x[0] * y[0], x[0] * y[1] + x[1] * y[0])
    if kind == "neg":
        return -x[0], -x[1]
    sign = -1 if kind == "sub" else 1
    return x[0] + sign * y[0], x[1] + sign * y[1]
