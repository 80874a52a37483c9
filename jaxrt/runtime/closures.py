"""Finds the arrays that a function closes over, so that they become weights and not constants."""

import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Graph, Value, substitute
from jaxrt.record import flax_nodes, join

PREFIX = "closure"
_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names}) - {"__main__"}
# An array that the search gives up on stays a constant of each program, which is only slower.
_MOST_OBJECTS = 200_000


def constants(graph: Graph) -> list[Value]:
    """The arrays that a trace captured, from a closure or because they were built while tracing."""
    used = (*(value for operation in graph.operations for value in operation.inputs), *graph.results)
    return [v for v in dict.fromkeys(used) if isinstance(v.constant, jax.Array) or np.ndim(v.constant) > 0]


def closed_over(fn: Any, graph: Graph) -> dict[str, Any]:
    """The constants of `graph` that `fn` can reach by name, such as `closure.table`."""
    found: dict[str, Any] = {}
    if left := constants(graph):
        for name, array in _reachable(fn):
            others = [value for value in left if not _is(value, array)]
            if len(others) < len(left):
                taken = (f"{name}_{n}" if n else name for n in range(len(found) + 1))
                found[next(free for free in taken if free not in found)] = array
            if not (left := others):
                break
    return found


def lift(graph: Graph, arrays: Mapping[str, Any]) -> Graph:
    """Replaces each constant that is one of `arrays` with a weight of that name."""
    weights: dict[str, Value] = {}
    replacements = {}
    for value in constants(graph) if arrays else ():
        for name, array in arrays.items():
            if _is(value, array):
                replacements[value] = weights.setdefault(name, Value(value.aval))
                break
    return substitute(replace(graph, weights={**graph.weights, **weights}), replacements)


def _is(value: Value, array: Any) -> bool:
    if value.constant is array:
        return True
    if isinstance(array, jax.Array) or isinstance(value.constant, jax.Array) or value.shape != array.shape:
        return False
    constant = np.asarray(value.constant)
    if array.dtype == constant.dtype:
        return bool(constant.ctypes.data == array.ctypes.data and constant.strides == array.strides)
    # JAX narrows 64-bit data into a new array, so that only the values can tell.
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype) == constant.dtype
    return bool(narrowed and array.astype(constant.dtype).tobytes() == constant.tobytes())


def _reachable(fn: Any) -> Iterator[tuple[str, Any]]:
    queue: deque[tuple[str, Any]] = deque([(PREFIX, fn)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, node = queue.popleft()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, jax.Array | np.ndarray):
            yield name, node
        else:
            queue.extend((join(name, key), child) for key, child in _children(node))


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, types.ModuleType | str | bytes):
        return
    if flax_nodes.is_variable(node):
        yield "", node.get_raw_value()
    elif isinstance(node, Mapping):
        yield from ((key, child) for key, child in node.items() if isinstance(key, str | int))
    elif isinstance(node, list | tuple):
        yield from enumerate(node)
    elif isinstance(node, functools.partial):
        yield from (("", node.func), ("", node.args), ("", node.keywords))
    elif isinstance(node, types.MethodType):
        yield from (("", node.__self__), ("", node.__func__))
    elif isinstance(node, types.FunctionType):
        yield from _captured(node)
    elif isinstance(node, type):
        for base in filter(_is_users, node.__mro__):
            yield from (("" if callable(child) else key, child) for key, child in vars(base).items())
    else:
        yield "", type(node)
        attributes = getattr(node, "__dict__", {})
        yield from (("" if key == "__wrapped__" else key, child) for key, child in attributes.items())


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # A name that is not assigned yet.
            continue
    yield from (("", function.__defaults__), ("", function.__kwdefaults__))
    if _is_users(function):
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            yield from ((n, function.__globals__[n]) for n in code.co_names if n in function.__globals__)


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES
