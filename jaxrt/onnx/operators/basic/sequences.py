"""Sequences, which are lists whose length is known at trace time, and optionals."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.basic.layout import pieces
from jaxrt.onnx.table import Array, Known, Number, Raw, Shaped, operator
from jaxrt.onnx.values import as_array, axis_in, is_known


@operator("SequenceEmpty")
def _empty(*, dtype: int = 1) -> list[Any]:
    return []


@operator("SequenceConstruct")
def _construct(*items: Raw) -> list[Any]:
    return list(items)


@operator("SequenceLength")
def _length(sequence: Shaped) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def _at(sequence: Raw, position: Number) -> Any:
    return sequence[position]


@operator("SequenceInsert")
def _insert(sequence: Raw, item: Raw, position: Number | None = None) -> list[Any]:
    position = len(sequence) if position is None else position
    if abs(position) > len(sequence):
        raise IndexError(f"there is no position {position}")
    return [*sequence[:position], item, *sequence[position:]]


@operator("SequenceErase")
def _erase(sequence: Raw, position: Number = -1) -> list[Any]:
    (rest := list(sequence)).pop(position)
    return rest


@operator("SplitToSequence")
def _split(x: Array, split: Known | None = None, *, axis: int = 0, keepdims: Literal[0, 1] = 1) -> list[Any]:
    size = x.shape[axis := axis_in(axis, x.ndim)]
    if split is not None and split.ndim:
        return pieces(x, split.tolist(), axis)
    each = 1 if split is None else split.item()
    parts = pieces(x, [min(each, size - start) for start in range(0, size, each)], axis)
    return parts if keepdims or split is not None else [jnp.squeeze(part, axis) for part in parts]


@operator("ConcatFromSequence")
def _concatenate(sequence: Raw, *, axis: int, new_axis: Literal[0, 1] = 0) -> Array:
    xp, parts = (np, sequence) if all(map(is_known, sequence)) else (jnp, as_array(sequence))
    return xp.stack(parts, axis) if new_axis else xp.concatenate(parts, axis)


@operator("SequenceMap")
def _map(first: Raw, *others: Raw, outputs: int, body: Callable[..., list[Any]]) -> tuple[list[Any], ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in others]
    rows = [body(*row) for row in zip(first, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(outputs))


@operator("Optional")
def _optional(x: Raw = None, *, type: Any = None) -> Any:
    return x


@operator("OptionalHasElement")
def _has_element(x: Shaped = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def _element(x: Raw) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
