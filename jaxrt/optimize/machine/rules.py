"""The table of rules, which says what the machine can run and how, and the walk that applies it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrt.graph import Graph, Operation, Value, body, prune
from jaxrt.graph.kinds import PRODUCTS, SCATTERS
from jaxrt.graph.trace import nested
from jaxrt.kernels.machine import Words
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.narrow import wrapped
from jaxrt.optimize.machine.tensors import Operand

# Past these sizes XLA, which fuses loops and has threads, is as fast as the machine or faster.
MOST_ELEMENTS = 1 << 13
MOST_COPIED = 1 << 18

MOST_WORDS = 1 << 30
"""An instruction addresses its buffers with 32 bits."""


Lower = Callable[..., Any]
"""`(emitter, operation, *tensors)` to a tensor, or a list. That of a product also takes one to add."""


Test = Callable[[Operation], bool]


@dataclass(frozen=True)
class Rule:
    """A rule is `able` to lower some operations of its kinds, and for some of those it `pays` to leave XLA.

    `gain` says roughly how much XLA would spend on the operation, beside one that it can fuse.
    """

    lower: Lower
    able: Test
    pays: Test
    gain: int


RULES: dict[str, Rule] = {}

_EXACT = {"scan", "while", "cond", "select_n", "sort", "top_k", *SCATTERS}
_EXACT |= {"gather", "dynamic_slice", "dynamic_update_slice"}
"""These, and the rules without gain, give results that their dtypes can hold."""


def always(operation: Operation) -> bool:
    return True


def never(operation: Operation) -> bool:
    return False


def rule(
    *kinds: str, able: Test = always, pays: Test = lambda op: fits(op.outputs), gain: int = 0
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, able, pays, gain)))
        return lower

    return register


def fits(values: Iterable[Value], most: int = MOST_ELEMENTS) -> bool:
    """Whether each value has at least one element, and at most `most`."""
    return all(0 < value.size <= most for value in values)


def is_supported(operation: Operation, words: Words) -> bool:
    """Whether the machine should take an operation and those in its bodies, at their dtypes and sizes."""
    return (
        _has_rule(operation, words.holds)
        and RULES[operation.kind].pays(operation)
        and all(is_supported(inner, words) for inner in inside(operation))
    )


def obstacle(operation: Operation, words: Words) -> Operation | None:
    """The operation, or one in its bodies, that the machine cannot run however long it may take."""
    if not _has_rule(operation, words.emulates):
        return operation
    return next(filter(None, (obstacle(inner, words) for inner in inside(operation))), None)


def inside(operation: Operation) -> Iterator[Operation]:
    """The operations in the bodies of a loop or of a branch."""
    for inner in nested(operation.params):
        yield from prune(body(inner)).operations


def _has_rule(operation: Operation, holds: Callable[[Any], bool]) -> bool:
    found, values = RULES.get(operation.kind), (*operation.inputs, *operation.outputs)
    return (
        found is not None
        and all(holds(getattr(x.aval, "dtype", None)) and x.size < MOST_WORDS for x in values)
        and found.able(operation)
    )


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
        is_exact = computed.kind in _EXACT or not RULES[computed.kind].gain
        for value, x in zip(
            operation.outputs, results if isinstance(results, list) else [results], strict=True
        ):
            tensors[value] = x if is_exact else wrapped(emitter, x, value.dtype)
    return list(map(read, wanted))


def lower_graph(emitter: Emitter, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
    """The outputs of a loop's body or of a branch."""
    return lower(emitter, graph.operations, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)


def _sums(
    operations: Sequence[Operation], wanted: Sequence[Value]
) -> dict[Operation, tuple[Operation, Value]]:
    """The additions that a product can do on its way, each with that product and the other addend."""
    uses = Counter((*wanted, *(value for operation in operations for value in operation.inputs)))
    # A product in 16 bits is rounded before anything is added to it.
    whole = (op for op in operations if op.kind in PRODUCTS and op.outputs[0].dtype.itemsize > 2)
    products = {op.outputs[0]: op for op in whole if uses[op.outputs[0]] == 1}
    return {
        operation: (products[product], addend)
        for operation in operations
        if operation.kind in ("add", "add_any")
        for product, addend in (operation.inputs, operation.inputs[::-1])
        if product in products and product.shape == operation.outputs[0].shape
    }
