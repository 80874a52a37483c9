"""Rules for `scan`, `while` and `cond`, which become the loops and branches of the machine."""

from collections.abc import Sequence

import numpy as np

from jaxrt.graph import Graph, Operation, Value, body, prune
from jaxrt.graph.compat import scan_parts
from jaxrt.graph.kinds import PRODUCTS, SCATTERS
from jaxrt.kernels.machine import View
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.rules import MOST_ELEMENTS, fits, lower_graph, never, rule
from jaxrt.optimize.machine.tensors import Operand

_MOST_STACKED = 1 << 22
"""Stacked outputs may lie in the arena, which a thread keeps."""

_TINY_ROUND = 1024
"""XLA compiles a loop whose round moves fewer bytes into one function, which is quicker than the machine."""
_MOST_TINY_ROUNDS = 512
"""Up to here, that gains less than it costs to part the machine's other work in two."""


def is_tiny_loop(operation: Operation, work: int = 0) -> bool:
    """Whether XLA would run a loop faster, and its rounds hold more than `work` operations in all."""
    if operation.kind != "scan":
        return False
    step = prune(body(operation.params["jaxpr"]))
    # XLA fuses all but the products.
    operands = (x for op in step.operations if op.kind in PRODUCTS for x in (*op.inputs, *op.outputs))
    moved = sum(x.nbytes for x in (*step.inputs, *step.outputs, *operands))
    return moved < _TINY_ROUND and bool(operation.params["length"] * len(step.operations) > work)


def _is_small(operation: Operation) -> bool:
    step, length = prune(body(operation.params["jaxpr"])), operation.params["length"]
    # Each round copies the carry and its outputs, where XLA can update a large carry in place.
    small = fits(step.outputs, MOST_ELEMENTS) and fits(operation.outputs, _MOST_STACKED)
    return small and length > 0 and not (length > _MOST_TINY_ROUNDS and is_tiny_loop(operation))


@rule("scan", pays=_is_small, gain=32)
def _scan(emitter: Emitter, operation: Operation, *inputs: Operand) -> list[Operand]:
    length, step = operation.params["length"], prune(body(operation.params["jaxpr"]))
    constants, initial, scanned = scan_parts(operation.params, inputs)

    def entry(x: View, index: View) -> View:
        x = x.flipped(0) if operation.params["reverse"] else x
        return emitter.window(x, 0, index, 1).transposed(range(1, len(x.shape)))

    given, xs = [emitter.view(x) for x in constants], [emitter.view(x) for x in scanned]
    carries = [emitter.write(fresh(x.shape), x) for x in initial]
    ys = [fresh(value.shape) for value in operation.outputs[len(carries) :]]
    _update_in_place(emitter, step, scan_parts(operation.params, step.inputs)[1])
    with emitter.repeat(length) as index:
        results = lower_graph(emitter, step, [*given, *carries, *(entry(x, index) for x in xs)])
        for y, result in zip(ys, results[len(carries) :], strict=True):
            emitter.write(entry(y, index), result)
        _assign(emitter, carries, [emitter.view(x) for x in results[: len(carries)]])
    return [*carries, *ys]


def _has_one_test(operation: Operation) -> bool:
    return not body(operation.params["cond_jaxpr"]).outputs[0].ndim


@rule("while", able=_has_one_test, pays=never, gain=32)
def _while(emitter: Emitter, operation: Operation, *inputs: Operand) -> list[Operand]:
    test, step = (prune(body(operation.params[name])) for name in ("cond_jaxpr", "body_jaxpr"))
    tested, fixed = operation.params["cond_nconsts"], operation.params["body_nconsts"]
    given = [emitter.view(x) for x in inputs[: tested + fixed]]
    carries = [emitter.write(fresh(x.shape), x) for x in inputs[tested + fixed :]]
    going = emitter.write(fresh(()), emitter.constant(1, np.int32))
    _update_in_place(emitter, step, step.inputs[fixed:])
    with emitter.as_long_as(going):
        with emitter.when(going, 1):  # Its end forgets the copies that the test makes of the carries.
            emitter.write(going, *lower_graph(emitter, test, [*given[:tested], *carries]))
        with emitter.when(going, 1):
            results = lower_graph(emitter, step, [*given[tested:], *carries])
            _assign(emitter, carries, [emitter.view(x) for x in results])
    return [*carries]


def _update_in_place(emitter: Emitter, step: Graph, carries: Sequence[Value]) -> None:
    """Lets the updates of a large carry overwrite it, if all that reads it before them is lookups."""
    readers = step.consumers()
    owned = [x for x in carries if x.size > MOST_ELEMENTS]
    for x in owned:
        if x in step.outputs or x not in readers or any(x in op.inputs[1:] for op in readers[x]):
            continue
        *before, last = readers[x]
        is_looked_up = all(operation.kind in ("dynamic_slice", "gather") for operation in before)
        if is_looked_up and last.kind in ("dynamic_update_slice", *SCATTERS):
            emitter.overwritten.add(x)
            owned += last.outputs


def _assign(emitter: Emitter, carries: list[View], values: list[View]) -> None:
    """Overwrites the carries at once: a new value may be a view of any of them."""
    buffers = {carry.buffer for carry in carries}
    changes = [(carry, value) for carry, value in zip(carries, values, strict=True) if carry != value]
    safe = [emitter.write(fresh(x.shape), x) if x.buffer.root in buffers else x for _, x in changes]
    for (carry, _), value in zip(changes, safe, strict=True):
        emitter.write(carry, value)


@rule("cond", able=lambda operation: operation.params.get("branches_platforms") is None, gain=16)
def _cond(emitter: Emitter, operation: Operation, index: Operand, *inputs: Operand) -> list[Operand]:
    branches = operation.params["branches"]
    last = emitter.constant(len(branches) - 1, np.int32)
    # XLA takes the last branch for any index that is out of range.
    negative = emitter.map("integers.lt", index, emitter.constant(0, np.int32))
    which = emitter.map("select", negative, emitter.map("integers.min", index, last), last)
    outputs = [fresh(value.shape) for value in operation.outputs]
    for number, branch in enumerate(branches):
        with emitter.when(which, number):
            for out, result in zip(outputs, lower_graph(emitter, prune(body(branch)), inputs), strict=True):
                emitter.write(out, result)
    return [*outputs]
