"""The table of rules, which says what the machine can run and how, and the walk that applies it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrt.graph import Operation, Value
from jaxrt.optimize.fuse.builder import Builder
from jaxrt.optimize.fuse.tensors import Tensor

WORDS = tuple(map(np.dtype, ("float32", "int32", "uint32", "bool")))
"""The dtypes that the machine holds."""

# Past these sizes XLA, which fuses loops and has threads, is as fast as the machine or faster.
MOST_ELEMENTS = 1 << 13
MOST_COPIED = 1 << 18

Lower = Callable[..., Any]
"""`(builder, operation, *tensors)` to a tensor, or to a list of them."""


@dataclass(frozen=True)
class Rule:
    """`gain` says roughly how much XLA would spend on the operation, beside one that it can fuse."""

    lower: Lower
    accepts: Callable[[Operation], bool]
    gain: int


RULES: dict[str, Rule] = {}


def rule(*kinds: str, accepts: Callable[[Operation], bool], gain: int = 0) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, accepts, gain)))
        return lower

    return register


def fits(values: Iterable[Value], most: int = MOST_ELEMENTS) -> bool:
    """Whether each value has at least one element, and at most `most`."""
    return all(0 < value.size <= most for value in values)


def is_supported(operation: Operation) -> bool:
    """Whether the machine has a rule for an operation, at its dtypes and its size."""
    found = RULES.get(operation.kind)
    return (
        found is not None
        and all(map(is_words, (*operation.inputs, *operation.outputs)))
        and found.accepts(operation)
    )


def is_words(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype in WORDS and value.size < 1 << 30


def read(builder: Builder, tensors: dict[Value, Tensor], value: Value) -> Tensor:
    return tensors[value] if value.constant is None else builder.constant(value.constant, value.dtype)


def lower(builder: Builder, operations: Iterable[Operation], tensors: dict[Value, Tensor]) -> None:
    """Emits supported operations, and adds their outputs to `tensors`."""
    for operation in operations:
        inputs = [read(builder, tensors, value) for value in operation.inputs]
        results = RULES[operation.kind].lower(builder, operation, *inputs)
        tensors.update(
            zip(operation.outputs, results if isinstance(results, list) else [results], strict=True)
        )
