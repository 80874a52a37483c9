"""Traces the model at the lengths that the pass needs, and says what it means when they disagree."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jaxrt.errors import Error
from jaxrt.graph import Graph, Operation, source
from jaxrt.graph.sizes.family import Family, MismatchError, Twin
from jaxrt.pulse.idioms.fold import folds_time, with_folds
from jaxrt.pulse.idioms.normalize import normalize
from jaxrt.pulse.idioms.unread import pads_unevenly, without_unread
from jaxrt.pulse.signals.signal import Refusal

_IDIOMS = ((folds_time, with_folds), (pads_unevenly, without_unread))
"""Rewrites whose need shows only in several traces. A model that streams without them is left alone."""


class Rejection(Refusal):
    """The model itself raises at some length."""


class Difference(Refusal):
    """The model computes something else at some length than the reference trace suggests."""


def unforeseen(operation: Operation | None, error: Exception) -> Refusal:
    """The refusal for an error that the pass did not expect, which is kept as its cause."""
    if isinstance(error, MemoryError):  # It says nothing about the operation.
        raise error
    refusal = Refusal(
        operation,
        f"jaxrt fails on this use of it, with {_summary(error)}. "
        "Write it with other operations, and please report the error.",
    )
    refusal.__cause__ = error
    return refusal


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().split("\n")[0][:300].rstrip(".")


@dataclass
class Traces:
    """The traces of one model. Those made while pulsing are kept until `forget`."""

    graph_at: Callable[[int], Graph]
    symbol: str
    _kept: dict[int, Graph] | None = field(default_factory=dict)

    def at(self, length: int) -> Graph:
        if self._kept is not None and length in self._kept:
            return self._kept[length]
        failure = f"it fails at {self.symbol}={length}"
        try:
            graph = self.graph_at(length)
        except Error as error:
            raise Rejection(
                None, f"{failure}, with {_summary(error.__cause__ or error)}", misfit=True
            ) from error
        for operation in graph.operations:
            # Some versions of JAX leave this check to the compiler.
            if operation.kind == "reshape" and operation.inputs[0].size != operation.outputs[0].size:
                shapes = f"{operation.inputs[0]} to {operation.outputs[0]}"
                raise Rejection(operation, f"{failure}, where it would reshape {shapes}", misfit=True)
        try:
            graph = normalize(graph, whole=True)
        except Exception as error:
            raise unforeseen(None, error) from error
        if self._kept is not None:
            self._kept[length] = graph
        return graph

    def strides(self) -> set[int]:
        """The products of the strides that the traces so far have, in the order that they come in."""
        products = set()
        for graph in list((self._kept or {}).values())[:1]:
            product = 1
            for operation in graph.operations:
                stride = max(
                    operation.params.get("window_strides") or operation.params.get("strides") or (1,)
                )
                product *= int(stride)
                products |= {int(stride), product}
        return {product for product in products if 1 < product <= 2**14}

    def unrolls(self) -> bool:
        """Whether longer traces have many more operations, as a Python loop over time gives."""
        counts = [len(graph.operations) for _, graph in sorted((self._kept or {}).items())]
        return len(counts) > 2 and all(a < b for a, b in itertools.pairwise(counts))

    def forget(self) -> None:
        self._kept = None


@dataclass
class Reference:
    """Three traces one pulse apart, of which the longest has `pulses` pulses and `residue` more frames."""

    traces: Traces
    size: int
    pulses: int
    residue: int = 0

    def __post_init__(self) -> None:
        lengths = [self.length(self.pulses - back) for back in (2, 1, 0)]
        graphs = [self.traces.at(length) for length in reversed(lengths)][::-1]
        self._twins: dict[int, Twin] = {}
        self._rewrites = []
        for is_needed, rewrite in _IDIOMS:
            if is_needed(graphs):
                self._rewrites.append(rewrite)
                graphs = list(map(rewrite, graphs))
        try:
            self.family = Family(graphs, normalize)
        except MismatchError as error:
            raise _changes(error, graphs, lengths, self.traces.symbol) from None

    def length(self, pulses: int) -> int:
        return pulses * self.size + self.residue

    @cached_property
    def periods(self) -> dict[Operation, int]:
        """For each operation, the total stride up to it: the shortest pulse that would do so far."""
        family, periods = self.family, dict[Operation, int]()
        for operation in family.operations():
            values = (*operation.inputs, *operation.outputs)
            rates = [rate for value in values for rate in family.growth(value).values()]
            earlier = (periods.get(family.producers[x], 1) for x in operation.inputs if x in family.producers)
            periods[operation] = math.lcm(self.size // math.gcd(self.size, *rates), *earlier)
        return periods

    @cached_property
    def remainders(self) -> list[Twin]:
        """Traces that end inside a pulse, among which each layer gets a frame more than in the reference."""
        rests = {1, self.size - 1, *self.periods.values()} - {0, self.size, self.residue}
        lengths = (self.pulses * self.size + rest for rest in sorted(rests))
        self._twins.update((length, twin) for length in lengths if (twin := self.twin_or_none(length)))
        return list(self._twins.values())

    def twin(self, length: int) -> Twin:
        """The trace at another length, aligned with the reference. Raises `Rejection` or `Difference`."""
        if length in self._twins:
            return self._twins[length]
        pulses, rest = divmod(length, self.size)
        low = pulses - self.pulses
        graph = self.traces.at(length)
        for rewrite in self._rewrites:
            graph = rewrite(graph)
        try:
            return self.family.match(graph, low, low + (rest != self.residue))
        except MismatchError as error:
            raise self.difference(error.operation, str(error), length) from None

    def twin_or_none(self, length: int) -> Twin | None:
        try:
            return self.twin(length)
        except (Difference, Rejection):
            return None

    def difference(self, operation: Operation | None, what: str, length: int) -> Difference:
        symbol = self.traces.symbol
        return Difference(
            operation,
            f"{what} when {symbol} is {length} and not {self.length(self.pulses)}. A stream does not know "
            f"its length until it ends, so the model must not branch on {symbol}, or compute with it.",
        )


def _changes(
    error: MismatchError, graphs: Sequence[Graph], lengths: Sequence[int], symbol: str
) -> Difference:
    """Names the first operation in which neighbouring traces differ, and a loop if they show one."""
    operation, what = error.operation, str(error)
    spellings = [[(op.kind, source(op)) for op in graph.operations] for graph in graphs]
    for (a, b), (ours, theirs) in zip(itertools.pairwise(graphs), itertools.pairwise(spellings), strict=True):
        if ours != theirs:
            index = next(i for i, (x, y) in enumerate(itertools.zip_longest(ours, theirs)) if x != y)
            extra = (a if len(ours) > len(theirs) else b).operations[index]
            if operation not in graphs[-1].operations[:index]:
                is_moved = Counter(ours) == Counter(theirs)
                operation, what = (
                    extra,
                    "it changes its place" if is_moved else "it is there at some sizes only",
                )
            break
    counts = [Counter(spelling) for spelling in spellings]
    repeated = [key for key in spellings[-1] if 0 < counts[0][key] < counts[1][key] < counts[2][key]]
    between = f"between {symbol}={lengths[0]} and {symbol}={lengths[-1]}"
    if repeated:
        times = [count[repeated[0]] for count in counts]
        return Difference(
            graphs[-1].operations[spellings[-1].index(repeated[0])],
            f"it goes from running {times[0]} to {times[-1]} times {between}. The operations of a stream "
            f"cannot change with its length: write a Python loop over {symbol} as lax.scan.",
            misfit=True,
        )
    advice = f"Each pulse must add as many frames to each value, and nothing else may follow {symbol}."
    return Difference(operation, f"{what} {between}. {advice}", misfit=True)
