"""Rules for `scan` and `cond`, which become the loops and branches of the machine."""

import numpy as np

from jaxrt.graph import Operation, body, prune
from jaxrt.graph.compat import scan_counts
from jaxrt.kernels.machine import View
from jaxrt.optimize.fuse.builder import Builder, fresh
from jaxrt.optimize.fuse.rules import MOST_ELEMENTS, fits, is_supported, lower_graph, rule
from jaxrt.optimize.fuse.tensors import Tensor

_MOST_STACKED = 1 << 22
"""Stacked outputs may lie in the arena, which a thread keeps."""

_TINY_STEP, _MOST_TINY_ROUNDS = 512, 512
"""XLA compiles a loop over so few bytes into one function, whose rounds are quicker than the machine's."""


def _is_small(operation: Operation) -> bool:
    step = prune(body(operation.params["jaxpr"]))
    # Each round copies the carry and its outputs, where XLA can update a large carry in place.
    small = fits(step.outputs, MOST_ELEMENTS) and fits(operation.outputs, _MOST_STACKED)
    tiny = sum(value.nbytes for value in (*step.inputs, *step.outputs)) <= _TINY_STEP
    length = operation.params["length"]
    return (
        small
        and length > 0
        and not (tiny and length > _MOST_TINY_ROUNDS)
        and all(map(is_supported, step.operations))
    )


@rule("scan", accepts=_is_small, gain=32)
def _scan(builder: Builder, operation: Operation, *inputs: Tensor) -> list[Tensor]:
    length, (fixed, carried) = operation.params["length"], scan_counts(operation.params)
    step = prune(body(operation.params["jaxpr"]))
    constants, initial, scanned = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]

    def entry(x: View, index: View) -> View:
        x = x.flipped(0) if operation.params["reverse"] else x
        return builder.window(x, 0, index, 1).transposed(range(1, len(x.shape)))

    given, xs = [builder.view(x) for x in constants], [builder.view(x) for x in scanned]
    carries = [builder.write(fresh(x.shape), x) for x in initial]
    ys = [fresh(value.shape) for value in operation.outputs[carried:]]
    with builder.repeat(length) as index:
        results = lower_graph(builder, step, [*given, *carries, *(entry(x, index) for x in xs)])
        for y, result in zip(ys, results[carried:], strict=True):
            builder.write(entry(y, index), result)
        _assign(builder, carries, [builder.view(x) for x in results[:carried]])
    return [*carries, *ys]


def _assign(builder: Builder, carries: list[View], values: list[View]) -> None:
    """Overwrites the carries at once: a new value may be a view of any of them."""
    buffers = {carry.buffer for carry in carries}
    changes = [(carry, value) for carry, value in zip(carries, values, strict=True) if carry != value]
    safe = [builder.write(fresh(x.shape), x) if x.buffer.root in buffers else x for _, x in changes]
    for (carry, _), value in zip(changes, safe, strict=True):
        builder.write(carry, value)


def _has_small_branches(operation: Operation) -> bool:
    branches = (prune(body(branch)) for branch in operation.params["branches"])
    small = fits(operation.outputs, MOST_ELEMENTS) and operation.params.get("branches_platforms") is None
    return small and all(is_supported(inner) for branch in branches for inner in branch.operations)


@rule("cond", accepts=_has_small_branches, gain=16)
def _cond(builder: Builder, operation: Operation, index: Tensor, *inputs: Tensor) -> list[Tensor]:
    branches = operation.params["branches"]
    last = builder.constant(len(branches) - 1, np.int32)
    # XLA takes the last branch for any index that is out of range.
    negative = builder.map("integers.lt", index, builder.constant(0, np.int32))
    which = builder.map("select", negative, builder.map("integers.min", index, last), last)
    outputs = [fresh(value.shape) for value in operation.outputs]
    for number, branch in enumerate(branches):
        with builder.when(which, number):
            for out, result in zip(outputs, lower_graph(builder, prune(body(branch)), inputs), strict=True):
                builder.write(out, result)
    return [*outputs]
