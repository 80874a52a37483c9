"""Turns `lax.associative_scan`, whose operations change with the length, back into the loop that it stands for.

JAX halves the sequence until one pair is left, and combines that pair. Those operations are the
combining function for a single frame, so they become the body of a `scan`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.graph import Graph, Operation, Value, evaluate, splice, substitute

_JAX = Path(jax.__file__).parent


def sequential_scans(graph: Graph) -> Graph:
    """Adds a loop for each associative scan, and has the readers of its results read the loop's."""
    operations, replacements, at = list(graph.operations), {}, 0
    while at < len(operations):
        found = _recognise(operations, at) if _starts_one(operations[at]) else None
        if found is None:
            at += 1
            continue
        end, loop, renamed = found
        operations[at:end] = loop
        replacements.update(renamed)
        at += len(loop)
    return substitute(replace(graph, operations=tuple(operations)), replacements) if replacements else graph


def _halved(operation: Operation, start: int) -> int | None:
    """The axis along which an operation takes every other entry from `start` on."""
    strides = (operation.params["strides"] or ()) if operation.kind == "slice" else ()
    axis = strides.index(2) if 2 in strides else None
    return axis if axis is not None and operation.params["start_indices"][axis] == start else None


def _starts_one(operation: Operation) -> bool:
    if _halved(operation, 0) is None or not operation.origin or operation.origin[0].traceback is None:
        return False
    for frame in operation.origin[0].traceback.frames:
        if not Path(frame.file_name).is_relative_to(_JAX):
            return False
        if frame.function_name == "associative_scan":
            return True
    return False


def _recognise(
    operations: list[Operation], first: int
) -> tuple[int, list[Operation], dict[Value, Value]] | None:
    axis, count = _halved(operations[first], 0), 0
    while _halved(operations[first + count], 0) == axis:
        count += 1
    assert axis is not None
    elements = [operation.inputs[0] for operation in operations[first : first + count]]
    length = elements[0].shape[axis]

    def weaves(index: int) -> bool:
        """Whether this pad spreads out the odd results, to be added to the even ones."""
        operation = operations[index]
        return operation.kind == "pad" and tuple(operation.params["padding_config"][axis][::2]) == (1, 1)

    pads, pairs = [], []
    for index in range(first, len(operations) - 1):
        if weaves(index):
            pads.append(index)
            if sum(operations[pad].outputs[0].shape[axis] == length for pad in pads) == count:
                break
        elif (
            not pads
            and _halved(operations[index], 1) == axis
            and operations[index].outputs[0].shape[axis] == 1
        ):
            pairs.append(index)
    if len(pairs) != count or len(pads) < count or len(pads) % count:
        return None
    arguments = [operations[index].outputs[0] for index in range(pairs[0] - count, pairs[-1] + 1)]
    results = [operations[pad].inputs[0] for pad in pads[:count]]
    combine = _extracted(operations[pairs[-1] + 1 : pads[0]], arguments, results)
    inside = {value for operation in operations[first : pads[-1]] for value in operation.outputs}
    closure = combine.inputs[2 * count :]
    if inside.intersection(closure):
        return None

    def loop(*arrays: Any) -> list[Any]:
        def step(carry: Any, frame: list[Any]) -> tuple[Any, list[Any]]:
            started, total = carry
            joined = evaluate(combine, {}, {}, [*total, *frame, *arrays[count:]])[1]
            total = [lax.select(started, a, b) for a, b in zip(joined, frame, strict=True)]
            return (jnp.ones((), bool), total), total

        frames = [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1) for x in arrays[:count]]
        start = (jnp.zeros((), bool), [jnp.zeros(x.shape[1:], x.dtype) for x in frames])
        return [jnp.moveaxis(y.squeeze(axis + 1), 0, axis) for y in lax.scan(step, start, frames)[1]]

    made, outputs = splice(loop, *elements, *closure, origin=operations[first].origin)
    woven = [operations[pad + 1].outputs[0] for pad in pads[-count:]]
    return pads[-1] + 2, made, dict(zip(woven, outputs, strict=True))


def _extracted(operations: list[Operation], arguments: list[Value], results: list[Value]) -> Graph:
    """The function from `arguments`, and then whatever else it reads, to `results`."""
    needed, kept = dict.fromkeys(results), []
    for operation in reversed(operations):
        if any(value in needed for value in operation.outputs):
            kept.append(operation)
            needed.update(dict.fromkeys(operation.inputs))
    known = {*arguments, *(value for operation in kept for value in operation.outputs)}
    closure = [value for value in needed if value not in known and value.constant is None]
    return Graph({}, {}, (*arguments, *closure), tuple(reversed(kept)), {}, tuple(results))
