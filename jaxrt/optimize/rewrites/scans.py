"""Passes that leave a `scan` less to do on each round, or fewer rounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, Operation, Value, body, call, compute, prune, scan
from jaxrt.graph.compat import scan_options, scan_parts
from jaxrt.graph.kinds import is_pure
from jaxrt.optimize.machine.fusion import is_fusable
from jaxrt.optimize.machine.rules import MOST_ELEMENTS
from jaxrt.optimize.patterns.matrices import LARGE_MATRIX
from jaxrt.optimize.rewriter import Rewriter

_MOST_HOISTED = 1 << 25
"""Bytes. A scan may have been written to bound memory, so only this much is computed ahead of it."""
_MOST_LAYERS = 128


def hoist_from_scans(editor: Rewriter) -> None:
    """Computes before a loop what does not depend on its carry.

    The input products of a recurrent cell become one matrix product for all rounds, and work on the
    loop's constants, such as joining the kernels of its gates, is done once. A loop of one round,
    as in a stream, is taken apart altogether. So is a stack of large layers in a bundle, since the
    kernels cannot be called from a loop.
    """
    for operation in editor.find("scan") if editor.target.native else ():
        if operation.params["length"] and not operation.effects:
            is_flat = operation.params["length"] == 1 or (
                editor.target.closed and _is_stack(editor, operation)
            )
            (_inline if is_flat else _hoist)(editor, operation)


def _is_stack(editor: Rewriter, loop: Operation) -> bool:
    length, scanned = loop.params["length"], scan_parts(loop.params, loop.inputs)[2]
    return length <= _MOST_LAYERS and any(
        editor.is_static(x) and x.size >= length * LARGE_MATRIX for x in scanned
    )


def _inline(editor: Rewriter, loop: Operation) -> None:
    step, order = body(loop.params["jaxpr"]), -1 if loop.params["reverse"] else 1

    def every_round(*arguments: Any) -> list[Any]:
        given, carry, inputs = scan_parts(loop.params, arguments)
        rounds = []
        for i in range(loop.params["length"])[::order]:
            results = call(step, *given, *carry, *(lax.index_in_dim(x, i, keepdims=False) for x in inputs))
            carry = results[: len(carry)]
            rounds.append([lax.expand_dims(y, [0]) for y in results[len(carry) :]])
        return [*carry, *(lax.concatenate(ys, 0) for ys in zip(*rounds[::order], strict=True))]

    editor.replace(loop.outputs, every_round, *loop.inputs)


def _hoist(editor: Rewriter, loop: Operation) -> None:
    step = prune(body(loop.params["jaxpr"]))
    constants, carries, xs = scan_parts(loop.params, step.inputs)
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
    nbytes = loop.params["length"] * _size(value for op in batched for value in op.outputs)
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
        given, initial, inputs = scan_parts(loop.params, arguments)
        given = compute(step, dict(zip(constants, given, strict=True)), known)

        def run(others: list[Value], arrays: Sequence[Any], wanted: Sequence[Value]) -> list[Any]:
            return compute(step, dict(zip([*known, *others], [*given, *arrays], strict=True)), wanted)

        def round_(carry: Any, x: Any) -> Any:
            return run([*carries, *scanned], [*carry, *x], step.outputs)

        inputs = jax.vmap(lambda *x: run(xs, x, scanned))(*inputs) if scanned else []
        return scan(round_, initial, inputs, **scan_options(loop.params))

    editor.replace(loop.outputs, rewritten, *loop.inputs)


def merge_scans(editor: Rewriter) -> None:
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


def _merge(editor: Rewriter, scans: Sequence[Operation], step: Graph) -> None:
    first, count = scans[0], len(scans[0].inputs)

    def forwards(loop: Operation, x: jax.Array) -> jax.Array:
        return jnp.flip(x, 0) if loop.params["reverse"] else x

    def merged(*arguments: Any) -> list[Any]:
        given, initial, inputs = scan_parts(first.params, [arguments[i::count] for i in range(count)])
        constants = [jnp.stack(x) for x in given]
        xs = [jnp.stack(list(map(forwards, scans, x)), 1) for x in inputs]

        def round_(carry: Any, x: Any) -> Any:
            return jax.vmap(lambda *a: call(step, *a))(*constants, *carry, *x)

        options = scan_options(first.params) | {"reverse": False}
        results = scan(round_, [jnp.stack(x) for x in initial], xs, **options)
        carries, ys = results[: len(initial)], results[len(initial) :]
        return [
            [*(carry[i] for carry in carries), *(forwards(loop, y[:, i]) for y in ys)]
            for i, loop in enumerate(scans)
        ]

    outputs = [value for loop in scans for value in loop.outputs]
    editor.replace(outputs, merged, *(value for loop in scans for value in loop.inputs))


def _spelling(loop: Operation) -> tuple[Any, ...]:
    """Equal only for loops that compute the same function of their inputs. Unique if one nests."""
    step = body(loop.params["jaxpr"])
    made = (value for operation in step.operations for value in operation.outputs)
    numbers = {value: number for number, value in enumerate((*step.inputs, *made))}

    def spell(values: Iterable[Value]) -> tuple[Any, ...]:
        return tuple(
            (repr(x), numbers[x] if x in numbers else np.asarray(x.constant).tobytes()) for x in values
        )

    operations = (
        (op.kind, repr(op.params), spell(op.inputs)) if is_pure(op) else op for op in step.operations
    )
    counts = loop.params["length"], *map(len, scan_parts(loop.params, loop.inputs))
    return counts, spell(step.inputs), *operations, spell(step.outputs)


def _size(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)
