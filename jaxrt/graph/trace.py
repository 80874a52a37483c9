"""From JAX functions and jaxprs to graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Literal

from jaxrt.graph.ir import Graph, Operation, Value
from jaxrt.graph.source import origin_of

Function = Callable[[dict[str, Any], dict[str, Any], list[Any]], tuple[Mapping[str, Any], Sequence[Any]]]
"""A graph as a Python function: `(weights, state, inputs) -> (updates, outputs)`."""

_CALLS = {
    *("jit", "remat2", "closed_call", "eval_jaxpr", "composite"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


def trace(
    step: Function,
    weights: Mapping[str, Any],
    state: Mapping[str, Any],
    inputs: Sequence[Any],
    *,
    flat: bool = True,
) -> Graph:
    """Traces `step` on anything with a shape and a dtype, `Value`s included.

    Nested calls are inlined. If `flat` is false, those that change derivatives are kept.
    """
    written: list[str] = []

    def positional(weight_list: list[Any], state_list: list[Any], input_list: list[Any]) -> list[Any]:
        named = dict(zip(weights, weight_list, strict=True)), dict(zip(state, state_list, strict=True))
        updates, outputs = step(*named, input_list)
        written[:] = updates
        return [*updates.values(), *outputs]

    groups = (weights.values(), state.values(), inputs)
    whole = body(jax.make_jaxpr(positional)(*([struct(x) for x in group] for group in groups)), flat=flat)
    arguments = iter(whole.inputs)
    return Graph(
        weights={name: next(arguments) for name in weights},
        state={name: next(arguments) for name in state},
        inputs=tuple(arguments),
        operations=whole.operations,
        updates=dict(zip(written, whole.outputs, strict=False)),
        outputs=whole.outputs[len(written) :],
    )


def splice(
    fn: Callable[..., Any], *inputs: Value, origin: tuple[Any, ...] = ()
) -> tuple[list[Operation], tuple[Value, ...]]:
    """Traces `fn(*inputs)` into operations that read those very values, for a pass to insert."""
    jaxpr = jax.make_jaxpr(fn)(*map(struct, inputs))
    operations: list[Operation] = []
    outputs = _append(operations, jaxpr, inputs, origin, {}, flat=True)
    return operations, outputs


def body(jaxpr: Any, *, flat: bool = True) -> Graph:
    """A jaxpr, such as the body of a loop, as a graph that has only inputs and outputs."""
    if isinstance(jaxpr, Graph):  # A template has made it one already.
        return jaxpr
    inputs = tuple(Value(var.aval) for var in _opened(jaxpr)[0].invars)
    operations: list[Operation] = []
    outputs = _append(operations, jaxpr, inputs, (), {}, flat=flat)
    return Graph.of(inputs, operations, outputs)


def nested(params: Mapping[str, Any]) -> list[Any]:
    """The programs in the parameters of an operation, for `body`."""
    groups = (p if isinstance(p, tuple) else (p,) for p in params.values())
    return [
        inner for group in groups for inner in group if hasattr(inner, "eqns") or isinstance(inner, Graph)
    ]


def descendants(operation: Operation) -> Iterator[Operation]:
    """An operation, and all that are nested in it."""
    yield operation
    for inner in nested(operation.params):
        for child in body(inner).operations:
            yield from descendants(child)


def inline(graph: Graph) -> Graph:
    """The same graph without nested calls, and so without custom derivatives."""
    renamed: dict[Value, Value] = {}
    constants: dict[int, Value] = {}
    operations: list[Operation] = []
    for operation in graph.operations:
        inputs = tuple(renamed.get(value, value) for value in operation.inputs)
        inner = _callee(operation.kind, operation.params)
        if inner is None:
            operations.append(operation if inputs == operation.inputs else replace(operation, inputs=inputs))
        else:
            outputs = _append(operations, inner, inputs, operation.origin, constants, flat=True)
            renamed.update(zip(operation.outputs, outputs, strict=True))
    return replace(
        graph,
        operations=tuple(operations),
        updates={name: renamed.get(value, value) for name, value in graph.updates.items()},
        outputs=tuple(renamed.get(value, value) for value in graph.outputs),
    )


def struct(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, a `Value` or a struct, with its sharding if its type has one."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    aval = x.aval if isinstance(x, Value) else jax.typeof(x)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _callee(kind: str, params: Mapping[str, Any]) -> Any:
    """The body of a call that can be inlined without a loss, or `None`."""
    if kind == "remat2" and params["differentiated"]:
        return None  # Inlined, XLA would merge the recomputation away and keep the memory.
    if kind == "composite" and params["name"].startswith("xla."):
        return None  # XLA has a kernel for it.
    if kind == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        if any(isinstance(s, jax.sharding.NamedSharding) for s in shardings):
            return None
    # Each has one body, under a name that differs between versions of JAX.
    return nested(params)[0] if kind in _CALLS else None


def _append(
    operations: list[Operation],
    closed: Any,
    inputs: Sequence[Value],
    origin: tuple[Any, ...],
    constants: dict[int, Value],
    *,
    flat: bool,
) -> tuple[Value, ...]:
    """Adds a jaxpr's equations to `operations`, and returns its results."""
    jaxpr, consts = _opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = constants.setdefault(id(const), Value(var.aval, const))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        arguments = tuple(map(read, equation.invars))
        place = (*origin_of(equation), *origin)
        kind = equation.primitive.name
        inner = _callee(kind, equation.params) if flat or kind == "jit" else None
        if inner is None:
            outputs = tuple(Value(var.aval) for var in equation.outvars)
            details = equation.params, place, equation.ctx, bool(equation.effects)
            operations.append(Operation(equation.primitive, arguments, outputs, *details))
        else:
            outputs = _append(operations, inner, arguments, place, constants, flat=flat)
        values.update(zip(equation.outvars, outputs, strict=True))
    return tuple(map(read, jaxpr.outvars))
