"""The table of rules, which says what the machine can run and how, and the walk that applies it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrt.graph import Graph, Operation, Value, body, prune
from jaxrt.graph.kinds import PRODUCTS
from jaxrt.graph.trace import nested
from jaxrt.kernels.machine import Words
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.tensors import Operand

# Past these sizes XLA, which fuses loops and has threads, is as fast as the machine or faster.
MOST_ELEMENTS = 1 << 13
MOST_COPIED = 1 << 18


Lower = Callable[..., Any]
"""`(emitter, operation, *tensors)` to a tensor, or a list. That of a product also takes one to add."""


@dataclass(frozen=True)
class Rule:
    """`gain` says roughly how much XLA would spend on the operation, beside one that it can fuse."""

    lower: Lower
    accepts: Callable[[Operation], bool]
    gain: int


RULES: dict[str, Rule] = {}


def rule(
    *kinds: str, accepts: Callable[[Operation], bool] = lambda op: fits(op.outputs), gain: int = 0
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, accepts, gain)))
        return lower

    return register


def fits(values: Iterable[Value], most: int = MOST_ELEMENTS) -> bool:
    """Whether each value has at least one element, and at most `most`."""
    return all(0 < value.size <= most for value in values)


def is_supported(operation: Operation, words: Words) -> bool:
    """Whether the machine has a rule for an operation and those in its bodies, at their dtypes and sizes."""
    found = RULES.get(operation.kind)
    bodies = (prune(body(inner)) for inner in nested(operation.params))
    return (
        found is not None
        and all(_is_held(value, words) for value in (*operation.inputs, *operation.outputs))
        and found.accepts(operation)
        and all(is_supported(inner, words) for graph in bodies for inner in graph.operations)
    )


def _is_held(value: Value, words: Words) -> bool:
    return words.holds(getattr(value.aval, "dtype", None)) and value.size < 1 << 30


def lower(
    emitter: Emitter, operations: Sequence[Operation], given: Mapping[Value, Operand], wanted: Sequence[Value]
) -> list[Operand]:
    """Emits supported operations, and returns the values that are `wanted`."""
    tensors = dict(given)

    def read(value: Value) -> Operand:
        return tensors[value] if value in tensors else emitter.constant(value.constant, value.dtype)

    sums = _sums(operations, wanted)
    absorbed = {product for product, _ in sums.values()}
    for operation in operations:
        if operation in absorbed:
            continue
        computed, *addends = sums.get(operation, (operation,))
        results = RULES[computed.kind].lower(emitter, computed, *map(read, (*computed.inputs, *addends)))
        for value, x in zip(
            operation.outputs, results if isinstance(results, list) else [results], strict=True
        ):
            tensors[value] = wrapped(emitter, x, value.dtype) if RULES[computed.kind].gain else x
    return list(map(read, wanted))


def wrapped(emitter: Emitter, x: Operand, dtype: np.dtype[Any]) -> Operand:
    """A result as its dtype has it: in a wider word, an int32 does not overflow by itself."""
    return emitter.map("integers.wrap", x) if dtype.kind == "i" and dtype != emitter.words.whole else x


def lower_graph(emitter: Emitter, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
    """The outputs of a loop's body or of a branch."""
    return lower(emitter, graph.operations, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)


def _sums(
    operations: Sequence[Operation], wanted: Sequence[Value]
) -> dict[Operation, tuple[Operation, Value]]:
    """The additions that a product can do on its way, each with that product and the other addend."""
    uses = Counter((*wanted, *(value for operation in operations for value in operation.inputs)))
    products = {op.outputs[0]: op for op in operations if op.kind in PRODUCTS and uses[op.outputs[0]] == 1}
    return {
        operation: (products[product], addend)
        for operation in operations
        if operation.kind in ("add", "add_any")
        for product, addend in (operation.inputs, operation.inputs[::-1])
        if product in products and product.shape == operation.outputs[0].shape
    }
