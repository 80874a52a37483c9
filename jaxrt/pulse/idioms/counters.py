"""Rewrites a loop that indexes sequences with its counter as one that takes and returns them frame by frame.

`x[t]` inside `lax.fori_loop` becomes a gather before the loop, and `y.at[t].set(...)` a scatter after it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxrt.graph import Graph, Operation, Value, bind, body, evaluate, splice
from jaxrt.graph.compat import scan_counts
from jaxrt.pulse.idioms.graphs import Rewrite, leading_to

_READS = ("dynamic_slice", "gather")
_WRITES = ("scatter", "scatter-add")


@dataclass(frozen=True)
class _Loop:
    """The body of a `scan`, with its inputs by their part. `counters` are the carries that only add one."""

    graph: Graph
    constants: tuple[Value, ...]
    carries: dict[Value, Value]
    rows: tuple[Value, ...]
    counters: list[Value]


def by_frames(operation: Operation, live: set[Value]) -> Rewrite:
    """The operations and results that replace a `scan`, or `None`. `live` values depend on an input."""
    constants, carried = scan_counts(operation.params)
    if operation.params["reverse"]:
        return None
    graph = body(operation.params["jaxpr"])
    outer, made = dict(zip(graph.inputs, operation.inputs, strict=True)), graph.producers()
    carries = dict(zip(graph.inputs[constants : constants + carried], graph.outputs, strict=False))
    counters = [
        x for x, new in carries.items() if _counts(x, made.get(new)) and outer[x].constant is not None
    ]
    loop = _Loop(graph, graph.inputs[:constants], carries, graph.inputs[constants + carried :], counters)
    # What needs no true carry can be computed for all iterations at once.
    early = {*loop.constants, *counters, *(row for row in loop.rows if outer[row] not in live)}
    sequences, reads = {x for x in loop.constants if outer[x] in live}, []
    for inner in graph.operations:
        if all(x in early or x.constant is not None for x in inner.inputs):
            early.update(inner.outputs)
            if inner.kind in _READS and inner.inputs[0] in sequences:
                reads.append(inner.outputs[0])
    readers = graph.consumers()
    writes = {
        x: write
        for x, new in carries.items()
        if (write := made.get(new)) is not None and write.kind in _WRITES and write.inputs[0] is x
        if readers[x] == [write]
        and new not in readers
        and [*graph.outputs].count(new) == 1
        and x not in graph.outputs
        if write.inputs[1].ndim == 1 and write.inputs[1] in early
        # One scatter does not say which of two writes to a place wins, as a loop does.
        if write.kind == "scatter-add" or _is_counter(write, loop, outer, made)
    }
    if not reads and not writes:
        return None
    length = operation.params["length"]
    return splice(
        lambda *arrays: _run(loop, reads, writes, length, arrays), *operation.inputs, origin=operation.origin
    )


def _counts(carry: Value, update: Operation | None) -> bool:
    if update is None or update.kind != "add" or carry.ndim or update.inputs[0] is not carry:
        return False
    return update.inputs[1].constant is not None and bool(update.inputs[1].constant == 1)


def _is_counter(
    write: Operation, loop: _Loop, outer: Mapping[Value, Value], made: Mapping[Value, Operation]
) -> bool:
    """Whether a scatter sets single entries, at an index that is a counter, once wrapped as JAX wraps it."""
    index = write.inputs[1]
    while (producer := made.get(index)) and producer.kind in (
        "broadcast_in_dim",
        "convert_element_type",
        "select_n",
    ):
        if producer.kind == "select_n":
            test = made.get(producer.inputs[0])
            if not (
                test
                and test.kind == "lt"
                and test.inputs[0] is producer.inputs[1]
                and test.inputs[1].constant == 0
            ):
                return False
        index = producer.inputs[producer.kind == "select_n"]
    single = len(write.params["dimension_numbers"].inserted_window_dims) == write.inputs[1].size == 1
    return single and index in loop.counters and bool(outer[index].constant >= 0)


def _run(
    loop: _Loop, reads: list[Value], writes: dict[Value, Operation], length: int, arrays: Any
) -> list[Any]:
    given = dict(zip(loop.graph.inputs, arrays, strict=True))
    constants = {x: given[x] for x in loop.constants}
    rows = {x: given[x] for x in loop.rows} | {x: given[x] + lax.iota(x.dtype, length) for x in loop.counters}
    wanted = [*reads, *(write.inputs[1] for write in writes.values())]
    early: Any = jax.vmap(
        lambda *row: _compute(loop.graph, constants | dict(zip(rows, row, strict=True)), wanted)
    )
    hoisted = dict(zip(wanted, early(*rows.values()), strict=True))
    rows |= {x: hoisted[x] for x in reads}
    carried = [x for x in loop.carries if x not in writes and x not in loop.counters]
    stacked = [*(write.inputs[2] for write in writes.values()), *loop.graph.outputs[len(loop.carries) :]]

    def iterate(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        known = constants | dict(zip((*carried, *rows), (*carry, *row), strict=True))
        results = _compute(loop.graph, known, [*(loop.carries[x] for x in carried), *stacked])
        return results[: len(carried)], results[len(carried) :]

    last, ys = lax.scan(iterate, [given[x] for x in carried], list(rows.values()), length=length)
    finals = dict(zip(carried, last, strict=True)) | {x: given[x] + length for x in loop.counters}
    for (x, write), updates in zip(writes.items(), ys, strict=False):
        numbers = write.params["dimension_numbers"]
        numbers = numbers._replace(update_window_dims=tuple(axis + 1 for axis in numbers.update_window_dims))
        (finals[x],) = bind(
            write,
            given[x],
            hoisted[write.inputs[1]],
            updates,
            dimension_numbers=numbers,
            indices_are_sorted=False,
            unique_indices=False,
        )
    return [*(finals[x] for x in loop.carries), *ys[len(writes) :]]


def _compute(graph: Graph, known: Mapping[Value, Any], wanted: list[Value]) -> list[Any]:
    """Runs only the operations that lead from the `known` values to the `wanted` ones."""
    part = Graph({}, {}, tuple(known), leading_to(graph.operations, wanted, known), {}, tuple(wanted))
    return evaluate(part, {}, {}, list(known.values()))[1]
