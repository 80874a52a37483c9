"""How a stream ends: its true lengths, from traces of the model that are checked against the stream."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from jaxrt.errors import Error
from jaxrt.graph import Graph
from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.ends import Ends
from jaxrt.pulse.build.traces import Difference, Reference, Rejection, unforeseen
from jaxrt.pulse.emit.remainders import Failure, Numbers, Survey
from jaxrt.pulse.pulsed import Ending, Timing
from jaxrt.pulse.signals.signal import Refusal

_MOST_TRACED = 16
"""Up to this many remainders, or this many lengths below the regular ones, the model is traced at each."""

Row = Ending | Refusal


@dataclass
class Endings:
    """`agrees(graph, length, ending)` runs a trace that differs from the reference beside the stream."""

    reference: Reference
    builder: Builder
    timings: Sequence[Timing | None]
    agrees: Callable[[Graph, int, Ending], bool]
    regular: int = 0
    """The length from which the model is taken to be what the reference says."""
    _known: dict[int, Row] = field(default_factory=dict)
    _survey: list[Numbers | int] = field(default_factory=list)
    _kinds: dict[int, dict[Hashable, list[int]]] = field(default_factory=dict)

    def at(self, length: int) -> Ending | str:
        """A row of `Pulsed.endings`."""
        size, residue = self.reference.size, self.reference.residue
        if length == 0:
            lengths = self._moved(self._measured(Twin(self.reference.family.graph)), 0).lengths
            return Ending(lengths, tuple(0 if timing else None for timing in self.timings))
        row = self._regular(length) if length >= self.regular else self._short(length)
        if isinstance(row, Ending):
            return row
        is_whole = length % size == residue or isinstance(self._regular(length), Ending)
        advice = "Push more frames first." if is_whole else f"Pad it to a multiple of {size}."
        return f"because of {row.subject}: {row.reason.rstrip('.')}. {advice}"

    def witness(self, length: int, *, run: bool) -> bool:
        """Checks the stream against the model at a length. Returns whether their operations are the same.

        If they are not and `run` is set, it is enough that their results are. Otherwise this raises.
        """
        row = self._traced(length) if run else self._measured(self._checked(length))
        if isinstance(row, Refusal):
            raise row.with_traceback(None)
        return row == self._regular(length)

    def untried(self, agrees: Callable[[Graph, int, Ending], bool]) -> "Endings":
        """A copy that knows nothing which a trial may have decided."""
        whole = self.reference.pulses * self.reference.size
        known = list(self._known.items())
        proved = {n: x for n, x in known if n >= whole or (isinstance(x, Ending) and not x.tried)}
        return replace(self, agrees=agrees, _known=proved)

    @cached_property
    def _rates(self) -> Numbers:
        return tuple(x.rate if x else 0 for x in (*self.builder.extents.values(), *self.timings))

    def _regular(self, length: int) -> Row:
        """What the reference and the traces just above it say of any length."""
        reference = self.reference
        size, whole, rest = reference.size, reference.length(reference.pulses), length % reference.size
        if rest == reference.residue and whole not in self._known:
            self._known[whole] = self._measured(Twin(reference.family.graph))
        like = reference.pulses * size + rest
        if size <= _MOST_TRACED or rest in (1, size - 1, reference.residue):
            row = self._traced(like)
        elif isinstance(found := self._surveyed()[(rest - reference.residue) % size], int):
            row = self._traced(reference.pulses * size + (reference.residue + found) % size)
        else:
            return self._moved(self._ending(found), length, reference.pulses + (rest < reference.residue))
        return row if isinstance(row, Refusal) else self._moved(row, length)

    def _surveyed(self) -> list[Numbers | int]:
        reference = self.reference

        def trace(rest: int) -> Numbers | Failure:
            length = reference.length(reference.pulses) + rest
            row = self._traced(reference.pulses * reference.size + length % reference.size)
            if isinstance(row, Ending):
                return _numbers(self._moved(row, length))
            if isinstance(row, Rejection) or row.operation not in reference.periods:
                return Failure(None, None)
            return Failure(row.operation, reference.periods[row.operation])

        if not self._survey:
            self._survey[:] = Survey(reference.size, self._rates, {*reference.periods.values()}, trace).run()
        return self._survey

    def _short(self, length: int) -> Row:
        """Bisects the lengths of its kind, until the model does the same on both sides of this one."""
        expected = self._regular(length)
        if self.regular <= _MOST_TRACED or length in self._known:
            return self._traced(length)
        if isinstance(expected, Refusal):
            return expected
        lengths = self._alike(expected)
        low, high = 0, len(lengths) - 1
        while length not in (lengths[low], lengths[high]):
            if (row := self._between(lengths[low], lengths[high], expected)) is not None:
                return row
            middle = self._likeliest_change(lengths, low, high)
            low, high = (middle, high) if lengths[middle] <= length else (low, middle)
        return self._traced(length)

    def _alike(self, expected: Ending) -> list[int]:
        """The short lengths at which the same reflections lack as many frames."""
        mirrors = Ends.of(self.builder).mirrors

        def kind(ending: Ending) -> Hashable:
            return tuple(mirror.outgrown(ending.lengths) for mirror in mirrors)

        if self.regular not in self._kinds:
            kinds: dict[Hashable, list[int]] = {}
            for length in range(1, self.regular):
                if isinstance(row := self._regular(length), Ending):
                    kinds.setdefault(kind(row), []).append(length)
            self._kinds[self.regular] = kinds
        return self._kinds[self.regular][kind(expected)]

    def _between(self, low: int, high: int, expected: Ending) -> Row | None:
        """The row between two lengths, if at both each number is either as expected or the same."""
        first, last = self._traced(low), self._traced(high)
        if isinstance(first, Refusal) or isinstance(last, Refusal):
            return last if _cause(first) == _cause(last) else None
        a, b, usual = (np.array(_numbers(x)) for x in (first, last, expected))
        as_expected = (a == self._expected(low)) & (b == self._expected(high))
        if first.tried != last.tried or not (as_expected | (a == b)).all():
            return None
        return self._ending(tuple(np.where(as_expected, usual, a).tolist()), first.tried)

    def _likeliest_change(self, lengths: Sequence[int], low: int, high: int) -> int:
        """A place between two others, next to where a layer of the largest stride gets another frame."""
        first, last = (self._expected(lengths[place]) for place in (low, high))
        moving = [index for index in np.argsort(self._rates) if first[index] != last[index]]
        if not moving:
            return (low + high) // 2
        halfway = (first[moving[0]] + last[moving[0]]) // 2
        after = bisect.bisect_right(lengths, halfway, low, high, key=lambda n: self._expected(n)[moving[0]])
        return max(after - 1, low + 1)

    def _expected(self, length: int) -> np.ndarray:
        row = self._regular(length)
        assert isinstance(row, Ending)
        return np.array(_numbers(row))

    def _traced(self, length: int) -> Row:
        if length not in self._known:
            try:
                self._known[length] = self._trace(length)
            except Refusal as refusal:
                self._known[length] = refusal.with_traceback(None)
            except Error:
                raise
            except Exception as error:
                self._known[length] = unforeseen(None, error)
        return self._known[length]

    def _trace(self, length: int) -> Ending:
        try:
            return self._measured(self._checked(length))
        except Difference:
            if length >= self.reference.pulses * self.reference.size:
                raise
            # JAX traces a short sequence differently for harmless reasons too, such as an axis of size 1.
            graph, expected = self.reference.traces.at(length), self._regular(length)
            if isinstance(expected, Refusal):
                raise
            ending = Ending(expected.lengths, self._sizes(graph), tried=True)
            if not self.agrees(graph, length, ending):
                raise
            return ending

    def _checked(self, length: int) -> Twin:
        twin = self.reference.twin(length)
        for extra in Ends.of(self.builder).unforeseen(twin):
            raise self.reference.difference(extra, "it is there at some sizes only", length)
        for operation, holds in self.builder.checks:
            if not holds(twin):
                raise self.reference.difference(operation, "it reads other numbers", length)
        pulses, rest = divmod(length, self.reference.size)
        is_padded = twin.pads and pulses < self.reference.pulses
        for key, extent in self.builder.extents.items():
            beyond = extent.measure(twin) - pulses * extent.rate - extent.extra
            is_long = beyond > (0 if rest == self.reference.residue else extent.rate)
            if beyond < 0 or (is_long and (key in self.builder.readers or not is_padded)):
                reader = self.builder.readers.get(key)
                raise self.reference.difference(reader, "a number in it does not grow evenly", length)
        return twin

    def _measured(self, twin: Twin) -> Ending:
        return Ending(
            tuple(extent.measure(twin) for extent in self.builder.extents.values()), self._sizes(twin.graph)
        )

    def _sizes(self, graph: Graph) -> tuple[int | None, ...]:
        return tuple(
            y.shape[timing.axis] if timing else None
            for y, timing in zip(graph.outputs, self.timings, strict=True)
        )

    def _ending(self, numbers: Numbers, tried: bool = False) -> Ending:
        count = len(self.builder.extents)
        sizes = zip(numbers[count:], self.timings, strict=True)
        return Ending(numbers[:count], tuple(size if timing else None for size, timing in sizes), tried)

    def _moved(self, ending: Ending, length: int, pulses: int | None = None) -> Ending:
        """An ending after `pulses`, by default those of the reference, moved to those of `length`."""
        by = length // self.reference.size - (pulses or self.reference.pulses)
        return self._ending(
            tuple(n + by * rate for n, rate in zip(_numbers(ending), self._rates, strict=True))
        )


def _numbers(ending: Ending) -> Numbers:
    return (*ending.lengths, *(size or 0 for size in ending.outputs))


def _cause(row: Row) -> object:
    return (type(row), row.subject) if isinstance(row, Refusal) else None
