"""What a model adds to the end of a sequence at some lengths only, as when it fills up a last stride.

The reference has whole pulses, and so lacks it. It is learnt from traces that end inside a pulse, and
laid over the signals. Only a flush sees it, so it changes neither their delay nor their history.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxrt.graph import Operation, Value
from jaxrt.graph.sizes.extension import Extension, extension, steps_back
from jaxrt.graph.sizes.family import Edge, Twin
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.signals.signal import Extent, Known, Refusal, Signal, ancestry
from jaxrt.pulse.signals.views import continued, masked, view


class Mirror(NamedTuple):
    """The frames from `end` up to `total` are a reflection of those from `first` on."""

    first: int
    end: Extent
    total: Extent

    def outgrown(self, lengths: Sequence[int]) -> tuple[int, int] | None:
        """Its two lengths, if there are too few frames to reflect. The model then does something else."""
        end, total = lengths[self.end.index], lengths[self.total.index]
        return (end, total) if total - end >= end - self.first else None


class Ends:
    """The ends of the signals of one `Builder`."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._twins = builder, builder.reference.remainders
        self._pads = builder.pads
        self._reflected = set(self._reflections())
        self._laid: set[tuple[str, Any]] = set()
        self._keepers: dict[Signal, Signal] = {}
        self._shared: dict[Hashable, tuple[Edge, Known]] = {}
        self._quiet: set[Signal] = set()
        self.mirrors: list[Mirror] = []

    @classmethod
    def of(cls, builder: Builder) -> "Ends":
        if "ends" not in builder.shared:
            builder.shared["ends"] = cls(builder)
        ends: Ends = builder.shared["ends"]
        return ends

    def read(self, x: Known, edge: Edge) -> Known:
        """`x` as its reader sees it at any length."""
        if isinstance(x, Refusal) or not x.clocks:
            return x
        if not any(edge in twin.extensions for twin in self._twins):
            return self._ended(x, edge)
        # Readers of the very same frames share the state that keeps them.
        key = (x, *(_added(twin, edge) for twin in self._twins))
        if key not in self._shared:
            self._shared[key] = edge, self._ended(x, edge)
        first, ended = self._shared[key]
        self._laid |= {(kind, edge) for kind in ("pad", "extension") if (kind, first) in self._laid}
        self._builder.checks.append((edge[0], lambda twin: _added(twin, edge) == _added(twin, first)))
        return ended

    def made(self, x: Known, operation: Operation) -> Known:
        """An operation's result at any length, if it extends a sequence by more at some than at others."""
        found = [twin.resized[operation] for twin in self._twins if operation in twin.resized]
        if not found or isinstance(x, Refusal) or not _is_plain(x):
            return x
        axis = x.clock.axis
        own = self._extension(operation.outputs[0])
        assert own is not None

        def end(twin: Twin) -> int:
            return sum(part.shape[axis] for part in twin.operation(operation).inputs[: own.split])

        def total(twin: Twin) -> int:
            return twin.operation(operation).outputs[0].shape[axis]

        return self._extended(
            x, operation, [own, *found], own.count, end, total, lambda t: t.resized.get(operation)
        )

    def finished(self, outputs: Sequence[Known]) -> list[Known]:
        """The outputs of the model, of which one waits for whatever keeps the last frames."""
        outputs = [self.read(x, (None, index)) for index, x in enumerate(outputs)]
        needed = ancestry([x for x in outputs if isinstance(x, Signal)])
        keepers = [self._keepers[x] for x in needed if x in self._keepers]
        for index, x in enumerate(outputs):
            if keepers and isinstance(x, Signal) and x.clocks and not x.gap:
                outputs[index] = view(
                    x, lambda ws: [ws, *[()] * len(keepers)], lambda step, ws, y, *_: y, inputs=(x, *keepers)
                )
                break
        return outputs

    def is_quiet(self, x: Signal) -> bool:
        """As `Signal.quiet`, which an end does not change."""
        return x.quiet or x in self._quiet

    def unforeseen(self, twin: Twin) -> Iterator[Operation]:
        """The operations with which a trace adds frames where the stream adds none."""
        yield from (pad for edge, pad in twin.pads.items() if ("pad", edge) not in self._laid)
        for place, found in (*twin.extensions.items(), *twin.resized.items()):
            if ("extension", place) not in self._laid:
                yield found.operation

    def _extension(self, value: Value) -> Extension | None:
        return extension(value, self._builder.family.producers, *self._builder.family.growth(value))

    def _reflections(self) -> Iterator[Edge]:
        """Where a sequence is read to be reflected. One that is too short may first be padded with zeros."""
        family = self._builder.family
        for operation in family.operations():
            for part in operation.inputs if operation.kind == "concatenate" else ():
                turn = family.producers.get(part)
                cut = family.producers.get(turn.inputs[0]) if turn and turn.kind == "rev" else None
                if cut and cut.kind == "slice" and cut.inputs[0] in operation.inputs:
                    yield from ((cut, 0), (operation, operation.inputs.index(cut.inputs[0])))

    def _ended(self, x: Signal, edge: Edge) -> Known:
        found = [twin.extensions[edge] for twin in self._twins if edge in twin.extensions]
        if edge in self._pads:
            fill = self._pads[edge].inputs[1].constant
            if fill is None or x.gap or any(clock.fold > 1 for clock in x.clocks):
                return Refusal(
                    self._pads[edge], "it is there at some lengths only. Pad always, even by nothing."
                )
            x = self._padded(x, edge, fill)
        if not _is_plain(x):
            return x
        quiet = x.quiet
        if edge not in self._pads and (edge in self._reflected or any(e.mode == "reflect" for e in found)):
            x = self._padded(x, edge, np.zeros((), x.dtype))
        if found:
            axis = x.clock.axis
            end, total = partial(self._unextended, edge, axis), lambda twin: twin.read(edge).shape[axis]
            x = self._extended(x, edge, found, 0, end, total, lambda twin: twin.extensions.get(edge))
        if quiet:
            self._quiet.add(x)
        return x

    def _unextended(self, edge: Edge, axis: int, twin: Twin) -> int:
        """The length that an extension starts from, or would. A crop that follows is left out."""
        if edge in twin.extensions:
            return twin.extensions[edge].stem()[0].shape[axis]
        own = Twin(self._builder.family.graph).read(edge)
        return (twin.pads[edge].outputs[0] if edge in twin.pads else twin.value(own)).shape[axis]

    def _padded(self, x: Signal, edge: Edge, fill: Any) -> Signal:
        """Fills the frames between the end of `x` and the end of a pad that only some traces have."""

        def length(twin: Twin, axis: int) -> int:
            return (
                twin.pads[edge].inputs[0].shape[axis]
                if edge in twin.pads
                else self._unextended(edge, axis, twin)
            )

        def same_fill(twin: Twin) -> bool:
            return edge not in twin.pads or np.array_equal(twin.pads[edge].inputs[1].constant, fill)

        self._builder.checks.append((edge[0], same_fill))
        self._laid.add(("pad", edge))
        for axis in x.axes:
            end = self._builder.extent((edge, "unpadded", axis), partial(length, axis=axis))
            x = masked(x, axis, end, fill, before=False)
        return x

    def _extended(
        self,
        x: Signal,
        place: Edge | Operation,
        found: Sequence[Extension],
        skip: int,
        length: Callable[[Twin], int],
        total: Callable[[Twin], int],
        theirs: Callable[[Twin], Extension | None],
    ) -> Signal:
        """Lays out more frames after `length` than any trace adds. `x` has the first `skip` of them."""
        builder, clock = self._builder, x.clock
        longest, end = max(found, key=lambda e: e.count), builder.extent((place, "unextended"), length)
        # The total grows in blocks, of which less than one is added to the frames of the reference.
        sizes = [total(twin) - total(Twin(builder.family.graph)) for twin in self._twins]
        most = max(skip + math.gcd(clock.rate, *sizes), longest.count)

        def holds(twin: Twin) -> bool:
            other = theirs(twin)
            return other is None or (other.agrees(longest) and (other.count <= most or count == 1))

        count = int(steps_back(longest.mode, most - 1)) + 1 if longest.source else 1
        builder.checks.append((longest.operation, holds))
        self._laid.add(("extension", place))
        if longest.source is None:
            return masked(x, clock.axis, end, longest.fill, before=False)
        builder.shortest = max(builder.shortest, -(-count // clock.rate))
        if count > 1:
            self.mirrors.append(Mirror(longest.head, end, builder.extent((place, "extended"), total)))
            builder.shortest = max(builder.shortest, -((end.extra - longest.head - count) // clock.rate))
        result, keeper = continued(x, end, skip, count, partial(steps_back, longest.mode))
        self._keepers[result] = keeper
        return result


def _is_plain(x: Signal) -> bool:
    return x.live and len(x.clocks) == 1 and x.clock.fold == 1 and not (x.gap or x.clock.uniform)


def _added(twin: Twin, edge: Edge) -> Hashable:
    found = twin.extensions.get(edge)
    return twin.pads.get(edge), found.operation if found else twin.read(edge)
