"""Traces the model at the lengths that the pass needs, and says what it means when they disagree."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxrt.errors import Error
from jaxrt.graph import Graph, Operation
from jaxrt.graph.sizes.family import Family, MismatchError, Twin
from jaxrt.pulse.idioms.normalize import normalize
from jaxrt.pulse.signals.signal import Refusal


class Rejection(Refusal):
    """The model itself raises at some length."""


class Difference(Refusal):
    """The model computes something else at some length than the reference trace suggests."""


@dataclass
class Traces:
    """The traces of one model. Those made while pulsing are kept until `forget`."""

    graph_at: Callable[[int], Graph]
    symbol: str
    _kept: dict[int, Graph] | None = field(default_factory=dict)

    def at(self, length: int) -> Graph:
        if self._kept is not None and length in self._kept:
            return self._kept[length]
        try:
            graph = normalize(self.graph_at(length), whole=True)
        except Error as error:
            cause = error.__cause__ or error
            what = str(cause).strip().split("\n")[0][:300]
            reason = f"it fails at {self.symbol}={length}, with {type(cause).__name__}: {what}"
            raise Rejection(None, reason, misfit=True) from error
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
        try:
            self.family = Family(graphs, normalize)
        except MismatchError as error:
            symbol = self.traces.symbol
            reason = (
                f"{error} between {symbol}={lengths[0]} and {symbol}={lengths[2]}. The operations of a "
                f"stream cannot change with its length: write a Python loop over {symbol} as lax.scan."
            )
            raise Difference(error.operation, reason, misfit=True) from None

    def length(self, pulses: int) -> int:
        return pulses * self.size + self.residue

    def twin(self, length: int) -> Twin:
        """The trace at another length, aligned with the reference. Raises `Rejection` or `Difference`."""
        pulses, rest = divmod(length, self.size)
        low = pulses - self.pulses
        try:
            return self.family.match(self.traces.at(length), low, low + (rest != self.residue))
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
