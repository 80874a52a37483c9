"""The pass that applies the rules of `table.py`, in a graph and in its loops, until none is left to apply."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Graph, Operation, Value, body, call, prune, splice
from jaxrt.graph.compat import expansion
from jaxrt.graph.trace import nested
from jaxrt.kernels import moves
from jaxrt.kernels.primitive import CALLS
from jaxrt.optimize.closing import (  # noqa: F401 (rules)
    complex_numbers,
    fourier,
    functions,
    indices,
    keys,
    layers,
    linear_algebra,
    plain,
)
from jaxrt.optimize.closing.closure import is_kernel, refusal
from jaxrt.optimize.closing.loops import REBUILT
from jaxrt.optimize.closing.spectra import without_unused_vectors
from jaxrt.optimize.closing.table import EXPANSIONS, PAIRED, Pair, is_complex, is_paired, part_dtype
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.tensor.keys import unwrap_key


def expand(editor: Rewriter) -> None:
    """Afterwards no operation computes on complex numbers or keys. Keys come and go as their uint32 data."""
    graph, walk = without_unused_vectors(editor.graph), _Walk()

    def entered(x: Value) -> Value:
        if not is_paired(x) or not x.size:
            return x
        shape, dtype = (*x.shape, 2), part_dtype(x.dtype)
        data = Value(jax.core.ShapedArray(shape, dtype))
        if editor.is_weight(x):
            data = editor.derive("pairs", _as_data, x, like=data)
        elif is_complex(x.dtype):
            (data,) = walk.emit(lambda z: moves.reinterpret(z, shape, dtype), [x])
        walk.new[x] = Pair(*walk.emit(lambda both: (both[..., 0], both[..., 1]), [data]))
        return x if is_complex(x.dtype) else data

    def left(x: Value) -> Value:
        def joined(pair: Pair) -> jax.Array:
            data = jnp.stack(pair, -1)
            return moves.reinterpret(data, x.shape, x.dtype) if is_complex(x.dtype) else data

        if is_complex(x.dtype) and not x.size:
            return _empty(x.shape, x.dtype)
        found: Value = walk.emit(joined, [walk.read(x)])[0] if is_paired(x) else walk.read(x)
        return found

    for weight in graph.weights.values():
        entered(weight)
    state, inputs = {name: entered(x) for name, x in graph.state.items()}, tuple(map(entered, graph.inputs))
    walk.visit(graph.operations)
    updates, outputs = {name: left(x) for name, x in graph.updates.items()}, tuple(map(left, graph.outputs))
    editor.graph = Graph(graph.weights, state, inputs, tuple(walk.operations), updates, outputs)


class _Walk:
    """The operations so far, and what stands for each value of the old ones: a value, or a pair of them."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.new: dict[Value, Any] = {}

    def read(self, x: Value) -> Any:
        if x in self.new:
            return self.new[x]
        if is_paired(x) and not x.size:
            return Pair(*[_empty(x.shape, part_dtype(x.dtype))] * 2)
        if is_paired(x) and x.constant is not None:
            aval = jax.core.ShapedArray(x.shape, part_dtype(x.dtype))
            data = _as_data(x.constant).astype(aval.dtype)
            return Pair(Value(aval, data[..., 0].copy()), Value(aval, data[..., 1].copy()))
        return _empty(x.shape, x.dtype) if _is_empty(x) else x

    def emit(self, fn: Callable[..., Any], inputs: Sequence[Any], origin: tuple[Any, ...] = ()) -> list[Any]:
        """What stands for each array that `fn(*inputs)` gives. An input is a value, or a pair."""
        flat, tree = jax.tree.flatten(list(inputs))
        operations, results = splice(lambda *x: fn(*jax.tree.unflatten(tree, x)), *flat, origin=origin)
        self.visit(operations)
        return list(map(self.read, results))

    def visit(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation.effects or not all(map(_is_empty, operation.outputs)):
                self._apply(operation)

    def _apply(self, operation: Operation) -> None:
        if whole := _rule(operation):
            spell, inputs = whole, list(operation.inputs)
        elif in_parts := _paired_rule(operation):
            spell, inputs = in_parts, list(map(self.read, operation.inputs))
        else:
            if _has_pairs(operation) and not is_kernel(operation):
                raise refusal(operation, operation)
            kept = tuple(x if is_paired(x) else self.read(x) for x in operation.inputs)
            self.operations.append(operation if kept == operation.inputs else replace(operation, inputs=kept))
            return
        with operation.context.manager if operation.context else contextlib.nullcontext():
            results = iter(jax.tree.leaves(self.emit(spell, inputs, operation.origin)))
        for x in operation.outputs:
            new = Pair(next(results), next(results)) if is_paired(x) else next(results)
            for part in jax.tree.leaves(new):
                if (part.shape, part.dtype) != (x.shape, part_dtype(x.dtype) if is_paired(x) else x.dtype):
                    raise TypeError(f"The rule for {operation} gave {part}.")
            if x.size:
                self.new[x] = new


def _rule(operation: Operation) -> Callable[..., Any] | None:
    if operation.primitive in CALLS:
        return partial(CALLS[operation.primitive], **operation.params)
    rules = (
        partial(spell, operation) for when, spell in EXPANSIONS.get(operation.kind, ()) if when(operation)
    )
    return next(rules, None) or expansion(operation.primitive, operation.params)


def _paired_rule(operation: Operation) -> Callable[..., Any] | None:
    has_pairs = _has_pairs(operation)
    if operation.kind in REBUILT:
        bodies = [_body(inner) for inner in nested(operation.params)]
        if has_pairs or any(_would_change(inner) for graph in bodies for inner in graph.operations):
            return partial(REBUILT[operation.kind], operation, _function)
    return partial(PAIRED[operation.kind], operation) if has_pairs and operation.kind in PAIRED else None


def _would_change(operation: Operation) -> bool:
    is_idle = not operation.effects and all(map(_is_empty, operation.outputs))
    return is_idle or _has_pairs(operation) or bool(_rule(operation) or _paired_rule(operation))


def _function(jaxpr: Any) -> Callable[..., list[Any]]:
    """A body, expanded, as a function that takes and gives arrays and pairs."""
    graph, walk = _body(jaxpr), _Walk()
    for x in filter(is_paired, graph.inputs):
        walk.new[x] = Pair(*(Value(jax.core.ShapedArray(x.shape, part_dtype(x.dtype))) for _ in Pair._fields))
    walk.visit(graph.operations)
    inputs = jax.tree.leaves([walk.new.get(x, x) for x in graph.inputs])
    outputs, tree = jax.tree.flatten(list(map(walk.read, graph.outputs)))
    flat = prune(Graph.of(inputs, walk.operations, outputs))
    return lambda *arguments: jax.tree.unflatten(tree, call(flat, *jax.tree.leaves(arguments)))


def _body(jaxpr: Any) -> Graph:
    return without_unused_vectors(prune(body(jaxpr)))


def _has_pairs(operation: Operation) -> bool:
    return any(is_paired(x) for x in (*operation.inputs, *operation.outputs))


def _is_empty(x: Value) -> bool:
    return isinstance(x.aval, jax.core.ShapedArray) and not x.size


def _empty(shape: Sequence[int], dtype: Any) -> Value:
    return Value(jax.core.ShapedArray(tuple(shape), dtype), np.zeros(shape, dtype))


def _as_data(x: Any) -> np.ndarray:
    """Complex numbers or keys, with their two parts along a last axis."""
    data = np.asarray(unwrap_key(x))
    return np.stack([data.real, data.imag], -1) if is_complex(data.dtype) else data
