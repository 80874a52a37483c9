"""Finds what follows a symbol in a model, by comparing its traces at several sizes.

An axis whose size differs between the traces follows the symbol. Nothing else may differ, but for
the constants and the parameters that only spell out sizes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxrt.graph.axes import changed
from jaxrt.graph.ir import Graph, Operation, Value
from jaxrt.graph.kinds import PADDINGS, SIZES, is_trim
from jaxrt.graph.sizes.extension import Extension, extension
from jaxrt.graph.trace import body, nested

# The shapes of an operation's inputs and outputs imply these, but for a slice's start.
_IMPLIED = {*SIZES, "unroll"}
_PADDERS = ("slice", "concatenate", "pad")

Edge = tuple[Operation | None, int]
"""An input of an operation of the reference, or with `None` an output of the model."""


class MismatchError(Exception):
    """Two traces differ in more than their sizes. `operation` is where, if it is known."""

    def __init__(self, operation: Operation | None, difference: str) -> None:
        super().__init__(difference)
        self.operation = operation


@dataclass
class Twin:
    """Another trace of the same model, as seen from the reference trace."""

    graph: Graph
    values: dict[Value, Value] = field(default_factory=dict)
    operations: dict[Operation, Operation] = field(default_factory=dict)
    pads: dict[Edge, Operation] = field(default_factory=dict)
    """The pads at the end of an axis that only this trace has, by what reads them."""
    extensions: dict[Edge, Extension] = field(default_factory=dict)
    """Likewise the extensions. Each comes after the pad, if there is one."""
    resized: dict[Operation, Extension] = field(default_factory=dict)
    """The extensions that the reference has too, but by another number of frames."""

    def value(self, value: Value) -> Value:
        return self.values.get(value, value)

    def operation(self, operation: Operation) -> Operation:
        return self.operations.get(operation, operation)

    def read(self, edge: Edge) -> Value:
        reader, index = edge
        return self.graph.outputs[index] if reader is None else self.operation(reader).inputs[index]


class Family:
    """Traces at evenly spaced sizes, smallest first. The last is the reference, `graph`.

    Raises `MismatchError` unless they have the same operations, and every axis grows evenly.
    `prepare` is applied to the body of each loop and branch before it is compared.
    """

    def __init__(self, graphs: Sequence[Graph], prepare: Callable[[Graph], Graph] = lambda g: g) -> None:
        self.graph = graphs[-1]
        self.prepare = prepare
        self._bodies: dict[Operation, tuple[Graph, ...]] = {}
        self._growth: dict[Value, dict[int, int]] = {}
        self.twins: list[Twin] = []
        self.twins = [self._align(graph) for graph in graphs[:-1]]
        for operation in self.operations():
            for value in (*operation.inputs, *operation.outputs):
                self._measure(value, operation)
        for graph in (self.graph, *(inner for bodies in self._bodies.values() for inner in bodies)):
            for value in (*graph.inputs, *graph.outputs):
                self._measure(value, None)

    @cached_property
    def producers(self) -> Mapping[Value, Operation]:
        return {value: operation for operation in self.operations() for value in operation.outputs}

    def growth(self, value: Value) -> Mapping[int, int]:
        """The axes of `value` that follow the symbol, and how much each grows from one trace to the next."""
        return self._growth.get(value, {})

    def slope(self, measure: Callable[[Twin], float]) -> float | None:
        """How much a number read from a trace grows from one to the next, or `None` if it is uneven."""
        steps = np.diff([measure(twin) for twin in (*self.twins, Twin(self.graph))])
        return steps[0].item() if (steps == steps[0]).all() else None

    def varies(self, value: Value) -> bool:
        """Whether a constant has other data at other sizes."""
        return any(not same_data(value.constant, twin.value(value).constant) for twin in self.twins)

    def bodies(self, operation: Operation) -> tuple[Graph, ...]:
        """The graphs in the parameters of an operation of the reference. Their values are tracked too."""
        if operation not in self._bodies:
            self._bodies[operation] = tuple(self.prepare(body(inner)) for inner in nested(operation.params))
        return self._bodies[operation]

    def operations(self, graph: Graph | None = None) -> Iterator[Operation]:
        """Every operation of the reference, or of one body, with those nested in them."""
        for operation in (graph or self.graph).operations:
            yield operation
            for inner in self._bodies.get(operation, ()):
                yield from self.operations(inner)

    def match(self, graph: Graph, low: int, high: int) -> Twin:
        """Aligns a further trace, whose size is between `low` and `high` spacings above the reference's.

        Either trace may lack a crop, a pad or an extension at the end of a growing axis, since JAX and most
        models leave out one that does nothing. The constants for which `varies` holds are not compared.
        """
        twin = self._align(graph)
        for operation, other in reversed(twin.operations.items()):
            # A short sequence may be padded far beyond its length, so that it can be reflected.
            most = max(high, 0) if twin.pads and operation.kind in _PADDERS else high
            for value, theirs in zip(operation.inputs, other.inputs, strict=False):
                self._check(operation, value, theirs, low, most)
            if operation.kind == "slice" and other.params is not operation.params:
                self._check_start(operation, other)
        for value, theirs in zip(self.graph.outputs, graph.outputs, strict=True):
            self._check(None, value, theirs, low, high)
        return twin

    def _measure(self, value: Value, operation: Operation | None) -> None:
        if value in self._growth or all(twin.value(value).shape == value.shape for twin in self.twins):
            return
        steps = np.diff([*(twin.value(value).shape for twin in self.twins), value.shape], axis=0)
        if (steps != steps[0]).any() or (steps < 0).any():
            raise MismatchError(operation, "its size does not grow evenly")
        self._growth[value] = {axis: int(step) for axis, step in enumerate(steps[0]) if step}

    def _check(self, operation: Operation | None, value: Value, theirs: Value, low: int, high: int) -> None:
        growth = self.growth(value)
        if growth or value.shape != theirs.shape:
            for axis, (size, other) in enumerate(zip(value.shape, theirs.shape, strict=True)):
                if not low * growth.get(axis, 0) <= other - size <= high * growth.get(axis, 0):
                    raise MismatchError(operation, "its size does not grow evenly")
        elif value.constant is not None and not (
            same_data(value.constant, theirs.constant) or self.varies(value)
        ):
            raise MismatchError(operation, "a constant of it differs")

    def _check_start(self, operation: Operation, other: Operation) -> None:
        """A slice starts at a fixed distance from one end of its axis, the same end in every trace."""
        starts, theirs = operation.params["start_indices"], other.params["start_indices"]
        before = self.twins[0].operation(operation).params["start_indices"]
        for axis, start in enumerate(starts):
            moved = other.inputs[0].shape[axis] - operation.inputs[0].shape[axis]
            if theirs[axis] != start + (0 if before[axis] == start else moved):
                raise MismatchError(operation, "it starts elsewhere")

    def _align(self, graph: Graph) -> Twin:
        twin = Twin(graph)
        _Pairing(self, twin, self.graph, graph).run()
        names = {value: name for name, value in (*graph.weights.items(), *graph.state.items())}
        for name, value in (*self.graph.weights.items(), *self.graph.state.items()):
            if value in twin.values and names.get(twin.values[value]) != name:
                reader = self.graph.consumers().get(value, [None])[0]
                raise MismatchError(reader, f"it reads something other than `{name}`")
        return twin


class _Pairing:
    """Pairs the operations of two graphs from the outputs back, so that their order does not matter."""

    def __init__(self, family: Family, twin: Twin, ours: Graph, theirs: Graph) -> None:
        self._family, self._twin, self._ours, self._theirs = family, twin, ours, theirs
        self._mine, self._producers = ours.producers(), theirs.producers()
        self._stems: dict[Value, tuple[Value, Operation | None]] = {}

    def run(self) -> None:
        ours, theirs, twin = self._ours, self._theirs, self._twin
        if len(ours.outputs) != len(theirs.outputs) or len(ours.inputs) != len(theirs.inputs):
            raise MismatchError(None, "the number of inputs or outputs differs")
        twin.values.update(zip(ours.inputs, theirs.inputs, strict=True))
        for index, outputs in enumerate(zip(ours.outputs, theirs.outputs, strict=True)):
            self._values((None, index), *outputs)
        first = None
        for operation in reversed(ours.operations):
            paired = [(i, twin.values[v]) for i, v in enumerate(operation.outputs) if v in twin.values]
            if not paired or self._trim(operation, paired[0][1]) or self._extend(operation, paired[0][1]):
                continue
            counterpart = self._producers.get(paired[0][1])
            if counterpart is None or counterpart.primitive is not operation.primitive:
                raise self._odd_one(operation, counterpart)
            if not _same_form(operation, counterpart, paired):
                raise MismatchError(operation, "its parameters differ")
            if not _same_parameters(operation, counterpart):
                first = operation
            self._operations(operation, counterpart)
        if first is not None:
            raise MismatchError(first, "its parameters differ")

    def _odd_one(self, operation: Operation, counterpart: Operation | None) -> MismatchError:
        """Of two unlike operations in the same place, blames the one that the other trace has fewer of."""
        ours, theirs = (Counter(op.kind for op in graph.operations) for graph in (self._ours, self._theirs))
        if counterpart is None or ours[operation.kind] > theirs[operation.kind]:
            return MismatchError(operation, "it is there at some sizes only")
        if theirs[counterpart.kind] > ours[counterpart.kind]:
            return MismatchError(counterpart, "it is there at some sizes only")
        return MismatchError(operation, f"`{counterpart.kind}` takes its place")

    def _operations(self, operation: Operation, counterpart: Operation) -> None:
        family, twin = self._family, self._twin
        twin.operations[operation] = counterpart
        twin.values.update(zip(operation.outputs, counterpart.outputs, strict=True))
        for index, inputs in enumerate(zip(operation.inputs, counterpart.inputs, strict=True)):
            self._values((operation, index), *inputs)
        inners = zip(nested(operation.params), nested(counterpart.params), strict=True)
        for index, (own, inner) in enumerate(inners):
            if own is not inner:
                _Pairing(family, twin, family.bodies(operation)[index], family.prepare(body(inner))).run()

    def _values(self, edge: Edge, value: Value, other: Value) -> None:
        if self._family.growth(value) and (edge[0] or self._ours is self._family.graph):
            other = self._bare(edge, value, other)
        known = self._twin.values.setdefault(value, other)
        alike = value.dtype == other.dtype and value.ndim == other.ndim
        if not alike or (known is not other and not _same_constants(known, other)):
            raise MismatchError(edge[0] or self._producers.get(other), "it has other inputs")
        if value not in self._mine and other in self._producers:
            raise MismatchError(self._producers[other], "it is there at some sizes only")

    def _bare(self, edge: Edge, value: Value, other: Value) -> Value:
        """`other` without what only the twin does to its far end."""
        twin, axes = self._twin, self._family.growth(value)
        producers = self._producers
        while True:
            if _trims(other, producers, axes) > _trims(value, self._mine, axes):
                if producers[other].kind == "pad":
                    if edge in twin.pads:
                        return other
                    twin.pads[edge] = producers[other]
                other = producers[other].inputs[0]
                continue
            found = _more(other, producers, value, self._mine, axes)
            if found is None or edge in twin.pads or edge in twin.extensions:
                return other
            twin.extensions[edge] = found
            other, maker = self._stems.setdefault(other, found.stem())
            if maker is not None:
                producers[other] = maker

    def _trim(self, operation: Operation, result: Value) -> bool:
        """Pairs a crop or a pad that only the reference has, if this is one."""
        value = operation.outputs[0]
        axes = self._family.growth(value)
        if not axes or _trims(value, self._mine, axes) <= _trims(result, self._producers, axes):
            return False
        self._twin.operations[operation] = replace(operation, inputs=(result,), outputs=(result,))
        self._values((operation, 0), operation.inputs[0], result)
        return True

    def _extend(self, operation: Operation, result: Value) -> bool:
        """Pairs an extension that has another number of frames in the twin, maybe none, if this is one."""
        twin, axes = self._twin, self._family.growth(operation.outputs[0])
        ours = _extension(operation.outputs[0], self._mine, axes)
        if ours is None or any(map(self._family.growth, operation.inputs[ours.split :])):
            return False
        lacks = _more(operation.outputs[0], self._mine, result, self._producers, axes)
        theirs = None if lacks else _extension(result, self._producers, axes)
        if theirs is not None:
            if theirs.count == ours.count or not (theirs.agrees(ours) or ours.agrees(theirs)):
                return False
            parts, twin.resized[operation] = theirs.operation.inputs[: theirs.split], theirs
        elif lacks:
            joined = self._producers.get(result) if ours.split > 1 else None
            fits = joined and joined.kind == "concatenate" and joined.params == operation.params
            parts = joined.inputs if joined and fits else (result,)
        else:
            return False
        stem = operation.inputs[: ours.split]
        if len(parts) != len(stem):
            raise MismatchError(operation, "it has other inputs")
        inputs = (*parts, *operation.inputs[ours.split :])
        twin.operations[operation] = replace(operation, inputs=inputs, outputs=(result,))
        for index, values in enumerate(zip(stem, parts, strict=True)):
            self._values((operation, index), *values)
        for cut in ours.cuts:
            source = cut.inputs[0]
            if theirs is not None and theirs.source is not None:
                self._values((cut, 0), source, other := theirs.source)
            else:
                length = source.shape[ours.axis] + parts[-1].shape[ours.axis] - stem[-1].shape[ours.axis]
                other = Value(source.aval.update(shape=changed(source.shape, ours.axis, length)))
            twin.operations[cut] = replace(cut, inputs=(other,))
        return True


def same_data(a: Any, b: Any) -> bool:
    """Whether two constants are equal, NaN included."""
    if a is b or a is None or b is None:
        return a is b
    if hasattr(a, "dtype") and not isinstance(a.dtype, np.dtype):
        return bool(a.shape == b.shape and (a == b).all())  # NumPy cannot hold a PRNG key.
    a, b = np.asarray(a), np.asarray(b)
    return bool(a.shape == b.shape and a.tobytes() == b.tobytes())


def _same_constants(a: Value, b: Value) -> bool:
    return a.constant is not None and same_data(a.constant, b.constant)


def _trims(value: Value, producers: Mapping[Value, Operation], axes: Mapping[int, int]) -> int:
    """How many operations in a row, ending with `value`, only crop or pad the far end of `axes`."""
    count = 0
    while (operation := producers.get(value)) and is_trim(operation):
        sizes = enumerate(zip(operation.inputs[0].shape, value.shape, strict=True))
        if any(a != b and axis not in axes for axis, (a, b) in sizes):
            break
        count, value = count + 1, operation.inputs[0]
    return count


def _extension(
    value: Value, producers: Mapping[Value, Operation], axes: Mapping[int, int]
) -> Extension | None:
    return extension(value, producers, *axes) if len(axes) == 1 else None


def _more(
    value: Value,
    producers: Mapping[Value, Operation],
    other: Value,
    others: Mapping[Value, Operation],
    axes: Mapping[int, int],
) -> Extension | None:
    """The extension that makes `value`, if more of them in a row lead to it than to `other`."""

    def depth(x: Value, makers: Mapping[Value, Operation]) -> int:
        while _trims(x, makers, axes):
            x = makers[x].inputs[0]
        found = _extension(x, makers, axes)
        return 1 + depth(found.stem()[0], makers) if found else 0

    found = _extension(value, producers, axes)
    return found if found and depth(value, producers) > depth(other, others) else None


def _same_form(a: Operation, b: Operation, outputs: list[tuple[int, Value]]) -> bool:
    if (len(a.inputs), len(a.outputs), a.params.keys()) != (len(b.inputs), len(b.outputs), b.params.keys()):
        return False
    programs = len(nested(a.params)) == len(nested(b.params))
    return programs and all(b.outputs[index] is value for index, value in outputs)


def _same_parameters(a: Operation, b: Operation) -> bool:
    for key, ours in a.params.items():
        theirs = b.params[key]
        if key in PADDINGS:
            # The size of the result implies the padding at the far end.
            ours, theirs = ([(side[0], *side[2:]) for side in sides] for sides in (ours, theirs))
        elif key == "strides":
            ours, theirs = (strides or (1,) * a.inputs[0].ndim for strides in (ours, theirs))
        if key not in _IMPLIED and not _same_parameter(ours, theirs):
            return False
    return True


def _same_parameter(a: Any, b: Any) -> bool:
    if a is b or (hasattr(a, "eqns") and hasattr(b, "eqns")):
        return True
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same_parameter, a, b))
    if isinstance(a, np.ndarray | np.generic | float):
        return same_data(a, b)
    return bool(a == b)
