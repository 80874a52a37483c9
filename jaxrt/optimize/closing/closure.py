"""The last pass: gives the machine all that is not yet a call of a kernel, or says what it cannot run."""

from collections.abc import Iterator
from dataclasses import replace

from jaxrt import kernels
from jaxrt.errors import Error
from jaxrt.graph import Graph, Matcher, Operation, Value, source
from jaxrt.graph.edit import in_order
from jaxrt.graph.kinds import is_reshape, uses_references
from jaxrt.kernels import loader, moves
from jaxrt.kernels.machine import NARROW, Words
from jaxrt.optimize.contract import Target
from jaxrt.optimize.machine.calls import compile_region
from jaxrt.optimize.machine.fusion import MOST_WIDENED, usable_machines
from jaxrt.optimize.machine.regions import grouped
from jaxrt.optimize.machine.rules import MOST_COPIED, MOST_WORDS, RULES, obstacle
from jaxrt.optimize.rewriter import Rewriter


class LackingError(Error):
    """The engine lacks an operation."""


def is_free(operation: Operation) -> bool:
    """Whether an operation leaves the bytes of its operand as they are."""
    if operation.kind == "bitcast_convert_type":
        return operation.inputs[0].shape == operation.outputs[0].shape
    return is_reshape(operation)


def is_kernel(operation: Operation) -> bool:
    return operation.kind == "ffi_call" and operation.params["target_name"] == loader.TARGET


def require_kernels(graph: Graph, target: Target) -> None:
    """Refuses what no pass can close."""
    if not (target.native and kernels.available(NARROW.family) and kernels.available(moves.FAMILY)):
        raise Error(f"A bundle needs the native kernels, on one CPU. The CPU runs on {kernels.status()}.")
    for operation in filter(uses_references, graph.operations):
        raise refusal(operation, operation)


def close(editor: Rewriter) -> None:
    """Each call reads through the free operations for itself, so that none of them ever costs a copy."""
    graph, machines = editor.graph, usable_machines(editor.target)
    free = {operation.outputs[0]: operation for operation in graph.operations if is_free(operation)}

    def views(value: Value) -> Iterator[Operation]:
        if value in free:
            yield from views(free[value].inputs[0])
            yield free[value]

    def root(value: Value) -> Value:
        return next((view.inputs[0] for view in views(value)), value)

    work = {replace(op, inputs=tuple(map(root, op.inputs))): op for op in graph.operations if not is_free(op)}

    def possible(part: Matcher, words: Words) -> set[Operation]:
        return {op for op in part.graph.operations if not op.effects and not obstacle(work[op], words)}

    matcher = Matcher(Graph.of((), work, map(root, graph.results)))
    packable, operations = _packable(graph), list[Operation]()
    for region in grouped(list(work), machines, possible):
        members = [work[operation] for operation in region.operations]
        if region.words is None:
            for operation in members:
                if not is_kernel(operation):
                    raise refusal(obstacle(operation, machines[-1]) or operation, operation)
            operations += members
            continue
        inside = set(region.operations)
        made = (value for operation in members for value in operation.outputs)
        wanted = [x for x in made if matcher.is_result(x) or not inside.issuperset(matcher.readers(x))]
        steps = (step for op in members for step in (*(view for x in op.inputs for view in views(x)), op))
        operations += compile_region(
            editor, region.words, list(dict.fromkeys(steps)), wanted, packable, closed=True
        )
    # Each free operation goes just before its first reader.
    producers = {x: operation for operation in operations for x in operation.outputs} | free
    editor.graph = replace(graph, operations=in_order([*operations, *free.values()], producers))


def _packable(graph: Graph) -> dict[Value, str]:
    """The weights that are arranged at plan time. All but the smallest of the narrow ones stay narrow."""
    weights = graph.weights.items()
    return {
        x: name for name, x in weights if x.size <= (MOST_COPIED if x.dtype.itemsize > 2 else MOST_WIDENED)
    }


def refusal(operation: Operation, outer: Operation) -> LackingError:
    """The error for an operation that the engine lacks. It is `outer`, or lies in that one's bodies."""
    values = (*operation.inputs, *operation.outputs)
    place = source(operation) or source(outer)
    lacks, way = "the engine lacks it", "Write it with other operations, or compute it outside the model"
    if uses_references(operation):
        lacks, way = "the engine has no `jax.Ref`", "Pass arrays in and out"
    elif operation.effects or operation.kind.endswith("callback") or operation.kind == "ffi_call":
        lacks, way = "a bundle cannot call code outside itself", "Take the call out of the model"
    elif operation.kind in ("eigh", "svd"):
        lacks, way = "the engine's vectors could differ from JAX's in their signs", "Use the values alone"
    elif any(x.size >= MOST_WORDS for x in values):
        lacks, way = f"the engine takes arrays of under {MOST_WORDS:,} elements", "Use smaller sizes"
    elif operation.kind in RULES or operation.kind.startswith("random_"):
        lacks += f" in this form, for {', '.join(map(repr, dict.fromkeys(values)))}"
    return LackingError(
        f"cannot bundle `{operation.kind}`{place and f' at {place}'}: {lacks}. "
        f"{way}. A live plan can run it, with JAX."
    )
