"""Passes that leave a `scan` less to do on each round, or fewer rounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, Operation, Value, body, evaluate, has_effects, prune
from jaxrt.graph.compat import scan_counts
from jaxrt.optimize.editor import Editor, is_pure
from jaxrt.optimize.fuse import MOST_ELEMENTS, is_fusable

_MOST_HOISTED = 1 << 25
"""Bytes. A scan may have been written to bound memory, so only this much is computed ahead of it."""


def hoist_from_scans(editor: Editor) -> None:
    """Computes before a loop what does not depend on its carry.

    The input products of a recurrent cell become one matrix product for all rounds, and work on the
    loop's constants, such as joining the kernels of its gates, is done once. A loop of one round,
    as in a stream, is taken apart altogether.
    """
    for operation in editor.graph.operations if editor.target.native else ():
        if operation.kind == "scan" and operation.params["length"] and not has_effects(operation):
            (_inline if operation.params["length"] == 1 else _hoist)(editor, operation)


def _inline(editor: Editor, scan: Operation) -> None:
    def only_round(*arguments: Any) -> list[Any]:
        given, initial, inputs = _split(scan, arguments)
        results = evaluate(body(scan.params["jaxpr"]), {}, {}, [*given, *initial, *(x[0] for x in inputs)])[1]
        return [*results[: len(initial)], *(lax.expand_dims(y, [0]) for y in results[len(initial) :])]

    editor.replace(scan.outputs, only_round, *scan.inputs)


def _hoist(editor: Editor, scan: Operation) -> None:
    step = prune(body(scan.params["jaxpr"]))
    constants, carries, xs = _split(scan, step.inputs)
    fixed, ahead = set(constants), set(xs)
    once, batched = [], []
    for operation in filter(is_pure, step.operations):
        inputs = {value for value in operation.inputs if value.constant is None}
        if inputs <= fixed and _size(operation.outputs) <= _size(operation.inputs):
            once.append(operation)
            fixed.update(operation.outputs)
        elif inputs <= fixed | ahead and inputs & ahead:
            batched.append(operation)
            ahead.update(operation.outputs)
    has_product = any(op.kind == "dot_general" and not ahead.issuperset(op.inputs) for op in batched)
    nbytes = scan.params["length"] * _size(value for op in batched for value in op.outputs)
    if not (carries and has_product and nbytes <= _MOST_HOISTED):
        batched = []
    if not once and not batched:
        return

    moved = {*once, *batched}
    rest = [operation for operation in step.operations if operation not in moved]
    read = dict.fromkeys((*(value for op in rest for value in op.inputs), *step.outputs))
    made = {*xs, *(value for op in batched for value in op.outputs)}
    known = [*constants, *(value for op in once for value in op.outputs)]
    scanned = [value for value in read if value in made]

    def rewritten(*arguments: Any) -> list[Any]:
        given, initial, inputs = _split(scan, arguments)
        given = _run(once, constants, known, given)
        if scanned:
            inputs = jax.vmap(lambda *x: _run(batched, [*known, *xs], scanned, [*given, *x]))(*inputs)

        def round_(carry: Any, x: Any) -> Any:
            return _run(rest, [*known, *carries, *scanned], step.outputs, [*given, *carry, *x])

        return _scan(scan, round_, initial, inputs if scanned else [], scan.params["reverse"])

    editor.replace(scan.outputs, rewritten, *scan.inputs)


def merge_scans(editor: Editor) -> None:
    """Runs small, independent loops with the same body, such as the two directions of an RNN, as one."""
    groups: dict[Any, list[Operation]] = {}
    # Loops that have equally many loops before them cannot depend on each other.
    depths: dict[Value, int] = {}
    for operation in editor.graph.operations:
        depth = max((depths.get(value, 0) for value in operation.inputs), default=0)
        if operation.kind == "scan" and operation.params["length"] > 1:
            depth += 1
            if is_fusable(operation, editor.target):
                groups.setdefault((depth, _spelling(operation)), []).append(operation)
        depths.update(dict.fromkeys(operation.outputs, depth))
    for scans in groups.values():
        step = body(scans[0].params["jaxpr"])
        values = (*scans[0].inputs, *scans[0].outputs, *(x for op in step.operations for x in op.outputs))
        if len(scans) > 1 and len(scans) * max(value.size for value in values) <= MOST_ELEMENTS:
            _merge(editor, scans, step)


def _merge(editor: Editor, scans: Sequence[Operation], step: Graph) -> None:
    first, count = scans[0], len(scans[0].inputs)

    def forwards(scan: Operation, x: jax.Array) -> jax.Array:
        return jnp.flip(x, 0) if scan.params["reverse"] else x

    def merged(*arguments: Any) -> list[Any]:
        given, initial, inputs = _split(first, [arguments[i::count] for i in range(count)])
        constants = [jnp.stack(x) for x in given]
        xs = [jnp.stack(list(map(forwards, scans, x)), 1) for x in inputs]

        def round_(carry: Any, x: Any) -> Any:
            return jax.vmap(lambda *a: evaluate(step, {}, {}, a)[1])(*constants, *carry, *x)

        results = _scan(first, round_, [jnp.stack(x) for x in initial], xs, False)
        carries, ys = results[: len(initial)], results[len(initial) :]
        return [
            [*(carry[i] for carry in carries), *(forwards(scan, y[:, i]) for y in ys)]
            for i, scan in enumerate(scans)
        ]

    outputs = [value for scan in scans for value in scan.outputs]
    editor.replace(outputs, merged, *(value for scan in scans for value in scan.inputs))


def _spelling(scan: Operation) -> tuple[Any, ...]:
    """Equal only for loops that compute the same function of their inputs. Unique if one nests."""
    step = body(scan.params["jaxpr"])
    made = (value for operation in step.operations for value in operation.outputs)
    numbers = {value: number for number, value in enumerate((*step.inputs, *made))}

    def spell(values: Iterable[Value]) -> tuple[Any, ...]:
        return tuple(
            (repr(x), numbers[x] if x in numbers else np.asarray(x.constant).tobytes()) for x in values
        )

    operations = (
        (op.kind, repr(op.params), spell(op.inputs)) if is_pure(op) else op for op in step.operations
    )
    counts = scan.params["length"], scan_counts(scan.params)
    return counts, spell(step.inputs), *operations, spell(step.outputs)


def _split(scan: Operation, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carries and scanned inputs."""
    fixed, carried = scan_counts(scan.params)
    return list(inputs[:fixed]), list(inputs[fixed : fixed + carried]), list(inputs[fixed + carried :])


def _scan(like: Operation, round_: Any, initial: list[Any], xs: list[Any], reverse: bool) -> list[Any]:
    """A scan with flat results, whose `round_(carry, x)` has flat results too."""

    def step(carry: Any, x: Any) -> Any:
        results = round_(carry, x)
        return results[: len(initial)], results[len(initial) :]

    carry, ys = lax.scan(step, initial, xs, like.params["length"], reverse, like.params["unroll"])
    return [*carry, *ys]


def _run(
    operations: Sequence[Operation],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    arguments: Sequence[Any],
) -> list[Any]:
    return evaluate(Graph({}, {}, tuple(inputs), tuple(operations), {}, tuple(outputs)), {}, {}, arguments)[1]


def _size(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)
