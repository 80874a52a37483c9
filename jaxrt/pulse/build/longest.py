"""The longest traces of a model, which have its tables.

NumPy makes a table in full for each trace. A model that has it make a square one is therefore not traced
at a large capacity, unless nothing else will do.
"""

import contextlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxrt.graph import Graph
from jaxrt.graph.sizes.family import Twin
from jaxrt.graph.trace import descendants
from jaxrt.pulse.build.named import numbers_beside_numpy
from jaxrt.pulse.build.traces import Difference, Reference, Rejection

LARGEST_SQUARE = 2**14
"""The most frames to the side of a table that is kept whole."""
_SIDES = (2048, 4608)
"""The least and the most frames to the side of a table that shows its pattern, such as a window of 4096."""
_BYTES = 2**27
"""Between those, what the tables of one trace may take."""


class Longest(NamedTuple):
    """A trace, which is `complete` if it is as long as a stream can be. `limit` is how long that is."""

    twin: Twin
    complete: bool
    limit: float


def table_bytes(graph: Graph) -> int:
    inputs = {x for operation in graph.operations for op in descendants(operation) for x in op.inputs}
    return sum(x.nbytes for x in inputs if x.constant is not None and x.ndim)


@dataclass
class Reach:
    """`tables` has the `table_bytes` of the model as it is written, at the three lengths of the reference."""

    reference: Reference
    capacity: int | None
    tables: list[int]
    _traced: dict[float, Longest] = field(default_factory=dict)

    @property
    def degree(self) -> int:
        """The power of the length that the tables grow with."""
        return sum(bool(np.diff(self.tables, order)[-1] > 0) for order in (1, 2))

    @cached_property
    def affordable(self) -> float:
        """The most pulses to trace a model at that has a capacity."""
        if self.degree < 2 or self._side <= _SIDES[1]:
            return math.inf
        pulses = math.isqrt(2 * _BYTES // int(np.diff(self.tables, 2)[0]))
        pulses = max(min(pulses, _SIDES[1] // self._rate), _SIDES[0] // self._rate, self.reference.pulses)
        return max(pulses, -(-self._widest_named() // self._rate))

    @property
    def longest(self) -> Longest:
        """The longest trace that is affordable. Without a capacity, that is the reference."""
        return self._at_most(self.affordable)

    def whole(self) -> Twin | None:
        """The trace at the capacity, unless it has a square table that is too large even for that."""
        if self.degree == 2 and self._side > LARGEST_SQUARE:
            return None
        found = self._at_most(math.inf)
        return found.twin if found.complete else self.reference.twin(int(found.limit))

    def forget(self) -> None:
        self._traced.clear()

    @cached_property
    def _rate(self) -> int:
        """The frames in a pulse, along the side of a square table."""
        family = self.reference.family
        growths = (family.growth(x) for op in family.operations() for x in op.inputs)
        return max((min(g.values()) for g in growths if len(g) > 1), default=self.reference.size)

    @property
    def _side(self) -> int:
        return (self.capacity or 0) // self.reference.size * self._rate

    def _widest_named(self) -> int:
        """The frames that would show a window of any width that the code names, and a stream could pass."""
        reference = self.reference
        with numbers_beside_numpy() as numbers:
            # These lengths are new, so the model's code does run.
            for pulses in (reference.pulses + 2, reference.pulses - 3):
                with contextlib.suppress(Rejection):
                    reference.traces.at(reference.length(pulses))
        widest = max((n for n in numbers if _SIDES[0] // 2 <= n < self._side), default=0)
        if widest > LARGEST_SQUARE:
            raise Rejection(
                None,
                f"NumPy makes a matrix with {reference.traces.symbol} on two axes, in code that names the "
                f"number {widest}. No trace is long enough to show whether the matrix changes there. Compute "
                f"it with jax.numpy, or pass a capacity that gives it at most {widest} rows.",
            )
        return widest + widest // 8

    def _at_most(self, pulses: float) -> Longest:
        if pulses not in self._traced:
            self._traced[pulses] = self._trace(pulses)
        return self._traced[pulses]

    def _trace(self, most: float) -> Longest:
        """The limit is the capacity, less a part of a pulse if the model cannot end on that."""
        reference, capacity = self.reference, self.capacity
        if capacity is None:
            return Longest(Twin(reference.family.graph), False, math.inf)
        pulses = max((capacity - reference.residue) // reference.size, 1)
        left_out = int(max(pulses - most, 0))
        is_ragged = capacity % reference.size != reference.residue
        if is_ragged and (twin := reference.twin_or_none(capacity - left_out * reference.size)):
            return Longest(twin, not left_out, capacity)
        limit, traced = min(reference.length(pulses), capacity), max(pulses - left_out, reference.pulses)
        try:
            return Longest(reference.twin(reference.length(traced)), not left_out, limit)
        except Rejection as rejection:
            reason = f"{rejection.reason.rstrip('.')}. Pass a smaller capacity."
            raise Rejection(None, reason) from rejection.__cause__
        except Difference:
            # JAX leaves out a slice that takes all of a table. Any other difference is found again later.
            if (twin := reference.twin_or_none(reference.length(traced - 1))) is None:
                raise
            return Longest(twin, False, limit)
