"""Runs a graph with JAX, on arrays or under a transformation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jax import lax
from jax.extend import source_info_util

from jaxrt.graph.edit import leading_to
from jaxrt.graph.ir import Graph, Operation, Value
from jaxrt.graph.source import credited_to


def bind(operation: Operation, *arguments: Any, **changes: Any) -> list[Any]:
    """Applies an operation to `arguments`, with `changes` to its parameters. Always returns a list."""
    primitive = operation.primitive
    params = primitive.get_bind_params({**operation.params, **changes})
    with ExitStack() as stack:
        if operation.origin:
            # The outermost call site is the one that is sure to have a frame of the user's.
            stack.enter_context(source_info_util.user_context(operation.origin[-1].traceback))
            stack.enter_context(credited_to(operation))
        if operation.context is not None:
            stack.enter_context(operation.context.manager)
        results = primitive.bind(*arguments, **params)
    return list(results) if primitive.multiple_results else [results]


def read(values: Mapping[Value, Any], value: Value) -> Any:
    """The data of `value`: its constant, or else its entry in `values`."""
    return values[value] if value.constant is None else value.constant


def evaluate(
    graph: Graph, weights: Mapping[str, Any], state: Mapping[str, Any], inputs: Sequence[Any]
) -> tuple[dict[str, Any], list[Any]]:
    """Returns the graph's updates and outputs. Names that it does not have are ignored."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    values.update((value, weights[name]) for name, value in graph.weights.items())
    values.update((value, state[name]) for name, value in graph.state.items())
    _run(graph.operations, values)
    updates = {name: read(values, value) for name, value in graph.updates.items()}
    return updates, [read(values, value) for value in graph.outputs]


def call(graph: Graph, *inputs: Any) -> list[Any]:
    """The outputs of a graph without weights or state."""
    return evaluate(graph, {}, {}, inputs)[1]


def compute(graph: Graph, known: Mapping[Value, Any], wanted: Sequence[Value]) -> list[Any]:
    """Runs only the operations that lead from the `known` values to the `wanted` ones."""
    _run(leading_to(graph.operations, wanted, known), values := dict(known))
    return [read(values, value) for value in wanted]


def scan(step: Callable[[Any, Any], list[Any]], carry: list[Any], xs: Any, **options: Any) -> list[Any]:
    """`lax.scan`, where `step(carry, x)` and the whole give one flat list, as in a graph."""

    def split(*arguments: Any) -> tuple[list[Any], list[Any]]:
        results = step(*arguments)
        return results[: len(carry)], results[len(carry) :]

    last, ys = lax.scan(split, carry, xs, **options)
    return [*last, *ys]


def _run(operations: Sequence[Operation], values: dict[Value, Any]) -> None:
    for operation in operations:
        results = bind(operation, *(read(values, value) for value in operation.inputs))
        values.update(zip(operation.outputs, results, strict=True))
