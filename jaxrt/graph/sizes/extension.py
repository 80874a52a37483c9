"""Recognises a sequence that is made longer from its own last frames, however that is spelled.

The frames are numbered, and the numbers are moved as the operations would move the frames.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from jaxrt.graph.axes import changed
from jaxrt.graph.ir import Operation, Value

Mode = Literal["constant", "edge", "symmetric", "reflect"]
"""As in `jnp.pad`."""

_LONGEST = 2**13


@dataclass(frozen=True)
class Extension:
    """A concatenation whose parts from `split` on are the `count` frames that `jnp.pad` would add."""

    operation: Operation
    split: int
    mode: Mode
    fill: Any = None
    source: Value | None = None
    """What the frames are taken from: the part before them, or a value that it ends with."""
    cuts: tuple[Operation, ...] = ()
    """The slices that take them."""
    head: int = 0
    """How many frames were themselves put in front of the sequence."""

    @property
    def axis(self) -> int:
        return int(self.operation.params["dimension"])

    @property
    def count(self) -> int:
        return sum(part.shape[self.axis] for part in self.operation.inputs[self.split :])

    def agrees(self, other: "Extension") -> bool:
        """Whether both add the same frames, as far as this one goes."""
        if self.count == 1 and {self.mode, other.mode} == {"edge", "symmetric"}:
            return True
        return self.mode == other.mode and (self.fill is None or self.fill.tobytes() == other.fill.tobytes())

    def stem(self) -> tuple[Value, Operation | None]:
        """The sequence before it is extended, and a concatenation that makes it, if it needs one."""
        parts, (whole,) = self.operation.inputs[: self.split], self.operation.outputs
        if len(parts) == 1:
            return parts[0], None
        stem = Value(
            whole.aval.update(shape=changed(whole.shape, self.axis, whole.shape[self.axis] - self.count))
        )
        return stem, replace(self.operation, inputs=parts, outputs=(stem,))


def steps_back(mode: Mode, frames: Any) -> Any:
    """How far before the last real frame the added `frames`, counted from 0, are taken."""
    return frames * int(mode != "edge") + int(mode == "reflect")


def extension(value: Value, producers: Mapping[Value, Operation], axis: int) -> Extension | None:
    """How `value` extends a shorter sequence along `axis`, if it does."""
    operation = producers.get(value)
    if operation is None or operation.kind != "concatenate" or operation.params["dimension"] != axis:
        return None
    for split in range(1, len(operation.inputs)):
        if sum(part.shape[axis] for part in operation.inputs[split:]) > _LONGEST:
            continue
        if found := _filled(operation, split):
            return found
        sources = [operation.inputs[split - 1]]
        while inner := _ends_with(producers.get(sources[-1]), axis):
            sources.append(inner)
        for source in sources:
            if found := _copied(operation, split, source, producers):
                return replace(found, head=value.shape[axis] - found.count - sources[-1].shape[axis])
    return None


def _filled(operation: Operation, split: int) -> Extension | None:
    tail = operation.inputs[split:]
    if not all(part.constant is not None and part.size and isinstance(part.dtype, np.dtype) for part in tail):
        return None
    entries = np.concatenate([np.asarray(part.constant, part.dtype).ravel() for part in tail])
    is_even = entries.tobytes() == entries[:1].tobytes() * len(entries)
    return Extension(operation, split, "constant", entries[0]) if is_even else None


def _ends_with(operation: Operation | None, axis: int) -> Value | None:
    """The input that is left as it is at the end of an operation's result."""
    if operation is not None and operation.kind == "concatenate" and operation.params["dimension"] == axis:
        return operation.inputs[-1]
    if operation is not None and operation.kind == "pad":
        sides = operation.params["padding_config"]
        if sides[axis][0] >= 0 and not np.any(changed(sides, axis, (0, *sides[axis][1:]))):
            return operation.inputs[0]
    return None


def _copied(
    operation: Operation, split: int, source: Value, producers: Mapping[Value, Operation]
) -> Extension | None:
    axis, cuts, kinds = operation.params["dimension"], dict[Operation, None](), set()
    frame = changed(source.shape, axis, 1)

    def numbered(back: np.ndarray) -> Any:
        """Each entry says how many frames before the last it lies, and where in its frame."""
        size = math.prod(frame)
        return back.reshape(changed((1,) * source.ndim, axis, -1)) * size + np.arange(size).reshape(frame)

    def numbers(value: Value, depth: int = 8) -> Any:
        maker, length = producers.get(value), source.shape[axis]
        if value is source:
            return numbered(np.arange(length)[::-1]) if length <= _LONGEST else None
        if maker is None or maker.kind not in _MOVES or not depth:
            return None
        kinds.add(maker.kind)
        if maker.kind == "slice" and maker.inputs[0] is source:
            runs = _runs(maker.params)
            if len(taken := range(length)[runs[axis]]) > _LONGEST:
                return None
            cuts[maker] = None
            return numbered(length - 1 - np.array(taken, int))[changed(runs, axis, slice(None))]
        arrays = []
        for x in maker.inputs:
            if (array := numbers(x, depth - 1)) is None:
                return None
            arrays.append(array)
        return _MOVES[maker.kind](maker.params, value.shape, *arrays)

    parts = []
    for part in operation.inputs[split:]:
        if (array := numbers(part)) is None:
            return None
        parts.append(array)
    tail = np.concatenate(parts, axis)
    # A single frame may be either, and then a reversal says which a longer tail would be.
    modes: tuple[Mode, ...] = (
        ("symmetric", "reflect", "edge") if "rev" in kinds else ("edge", "symmetric", "reflect")
    )
    for mode in modes:
        if np.array_equal(tail, numbered(steps_back(mode, np.arange(tail.shape[axis])))):
            return Extension(operation, split, mode, None, source, tuple(cuts))
    return None


def _runs(params: Mapping[str, Any]) -> tuple[slice, ...]:
    starts = params["start_indices"]
    return tuple(map(slice, starts, params["limit_indices"], params["strides"] or (1,) * len(starts)))


def _broadcast(params: Mapping[str, Any], shape: tuple[int, ...], x: Any) -> Any:
    places = params["broadcast_dimensions"]
    spread = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    return np.broadcast_to(np.moveaxis(spread, range(x.ndim), places), shape)


_MOVES: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, shape, *xs: np.concatenate(xs, params["dimension"]),
    "copy": lambda params, shape, x: x,
    "reshape": lambda params, shape, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape),
    "rev": lambda params, shape, x: np.flip(x, params["dimensions"]),
    "slice": lambda params, shape, x: x[_runs(params)],
    "squeeze": lambda params, shape, x: x.reshape(shape),
    "stack": lambda params, shape, *xs: np.stack(xs, params["axis"]),
    "transpose": lambda params, shape, x: x.transpose(params["permutation"]),
}
"""Each takes the parameters of an operation, the shape of its result, and its inputs."""
