"""What a pass works with: questions about a graph, and edits that are applied together at the end."""

import functools
import hashlib
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Graph, Operation, Value, evaluate, has_effects, prune, splice, struct, substitute
from jaxrt.optimize.contract import Optimized, Recipe, Target


class Editor:
    """One pass over a graph. Questions are answered about the graph as it was before any edit."""

    def __init__(
        self, program: Optimized, weights: Mapping[str, Any], target: Target, held: Container[str] = ()
    ) -> None:
        self.graph = program.graph
        self.target = target
        self._data, self._held = weights, held
        self._recipes = dict(program.recipes)
        self._weights = dict(self.graph.weights)
        self._names = {value: name for name, value in self._weights.items()}
        self._results = set(self.graph.results)
        self._inserted: dict[Operation, list[Operation]] = {}
        self._emitted: list[Operation] = []
        self._shared: dict[Hashable, tuple[Value, ...]] = {}
        self._templates: dict[Hashable, Graph] = {}
        self._replaced: dict[Value, Value] = {}

    # Most passes find nothing to do in most graphs, so the tables are built on first use.
    @functools.cached_property
    def _producers(self) -> dict[Value, Operation]:
        return self.graph.producers()

    @functools.cached_property
    def _consumers(self) -> dict[Value, list[Operation]]:
        return self.graph.consumers()

    @functools.cached_property
    def _positions(self) -> dict[Operation, int]:
        return {operation: i for i, operation in enumerate(self.graph.operations)}

    @functools.cached_property
    def _static(self) -> set[Value]:
        static = set(self._names)
        for operation in self.graph.operations:
            if all(x in static or x.constant is not None for x in operation.inputs) and is_pure(operation):
                static.update(operation.outputs)
        return static

    def position(self, operation: Operation | None) -> int:
        """An operation's place in the graph's order. `None`, the producer of an argument, comes first."""
        return -1 if operation is None else self._positions[operation]

    def producer(self, value: Value, *kinds: str) -> Operation | None:
        """The operation that makes `value`, if there is one and it is of one of `kinds` (default: any)."""
        operation = self._producers.get(value)
        return operation if operation and (not kinds or operation.kind in kinds) else None

    def readers(self, value: Value) -> Sequence[Operation]:
        return self._consumers.get(value, ())

    def only_reader(self, value: Value, *kinds: str) -> Operation | None:
        """The one operation that needs `value`, if it is of one of `kinds` and `value` is not a result."""
        readers = self.readers(value)
        if len(readers) != 1 or self.is_result(value):
            return None
        return readers[0] if not kinds or readers[0].kind in kinds else None

    def is_result(self, value: Value) -> bool:
        return value in self._results

    def is_replaced(self, value: Value) -> bool:
        """Whether an edit has replaced `value`. Reading what it was made from would undo that."""
        return value in self._replaced

    def is_weight(self, value: Value) -> bool:
        return value in self._names

    def is_static(self, value: Value) -> bool:
        """Whether `value` depends only on weights and constants, and so is known at plan time."""
        return value.constant is not None or value in self._static

    def is_constant(self, value: Value) -> bool:
        """Whether `value` is static and depends on no weight, so that it can never change."""
        return value.constant is not None or (self.is_static(value) and not self._history([value]).weights)

    def holds(self, tag: str, *sources: Value) -> bool:
        """Whether the plan has already derived this weight, for another program."""
        return self._derived_name(tag, sources) in self._held

    def data(self, value: Value) -> Any:
        """What a static value holds now. A choice based on it must be checked again by a recipe."""
        recipe = self._recipe(lambda x: x, [value])
        return recipe.make(*map(self._named_data, recipe.sources))

    def derive(
        self,
        tag: str,
        make: Callable[..., Any],
        *sources: Value,
        like: Any = None,
        restore: Callable[[Any], Any] | None = None,
    ) -> Value:
        """A new weight, `make(*sources)`, computed at plan time from static values.

        `tag` must tell `make` from any other function, with whatever it closes over. `like` is the
        result's shape and dtype, for a `make` that JAX cannot trace. `restore` is the exact inverse
        of a `make` that has one source.
        """
        name = self._derived_name(tag, sources)
        if name not in self._weights:
            result = jax.eval_shape(make, *map(struct, sources)) if like is None else like
            value = Value(jax.core.ShapedArray(result.shape, result.dtype))
            self._weights[name], self._names[value] = value, name
            self._static.add(value)
            inverse = restore if len(sources) == 1 and self.is_weight(sources[0]) else None
            self._recipes[name] = replace(self._recipe(make, sources), restore=inverse)
        return self._weights[name]

    def emit(self, fn: Callable[..., Any], *inputs: Value, key: Hashable = None) -> tuple[Value, ...]:
        """New values, `fn(*inputs)`, for later edits to read. Equal inputs with an equal `key` share them."""
        shared = (fn if key is None else key, inputs)
        if shared not in self._shared:
            operations, self._shared[shared] = splice(fn, *inputs)
            self._emitted += operations
        return self._shared[shared]

    def replace(
        self, old: Value | Sequence[Value], fn: Callable[..., Any], *inputs: Value, key: Hashable = None
    ) -> None:
        """Makes the readers of `old`, one computed value or several, read `fn(*inputs)` instead.

        What is then unused is dropped. An input may be a value that another edit replaces.
        Edits with an equal `key` and equal input types must have the same `fn`, which is then traced once.
        """
        olds = [old] if isinstance(old, Value) else list(old)
        site = self._producers[olds[0]]
        if key is None:
            operations, news = splice(fn, *inputs, origin=site.origin)
        else:
            types = tuple(x.aval for x in inputs)
            if (key, types) not in self._templates:
                blanks = tuple(map(Value, types))
                made, results = splice(fn, *blanks)
                self._templates[key, types] = Graph({}, {}, blanks, tuple(made), {}, results)
            operations, news = _copied(self._templates[key, types], inputs, site.origin)
        self._inserted.setdefault(site, []).extend(operations)
        for before, after in zip(olds, news, strict=True):
            self.alias(before, after)

    def rewire(self, operation: Operation, inputs: tuple[Value, ...], **changes: Any) -> None:
        """Gives an operation other inputs and parameters, with which it has the same results."""
        outputs = tuple(Value(value.aval) for value in operation.outputs)
        new = replace(operation, inputs=inputs, outputs=outputs, params={**operation.params, **changes})
        self._inserted.setdefault(operation, []).append(new)
        self._replaced.update(zip(operation.outputs, outputs, strict=True))

    def alias(self, old: Value, new: Value) -> None:
        """Makes the readers of `old` read `new`."""
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(f"A pass replaced {old} with {new}.")
        self._replaced[old] = new

    def finish(self) -> Optimized:
        """The graph with every edit applied."""
        graph = self.graph
        if self._replaced:
            operations = (new for old in graph.operations for new in (*self._inserted.get(old, ()), old))
            graph = replace(graph, weights=self._weights, operations=(*operations, *self._emitted))
            graph = substitute(graph, self._replaced)
            graph = prune(replace(graph, operations=_in_order(graph.operations, graph.producers())))
        needed = list(graph.weights)
        for name in needed:
            needed.extend(self._recipes[name].sources if name in self._recipes else ())
        return Optimized(graph, {name: self._recipes[name] for name in needed if name in self._recipes})

    def _derived_name(self, tag: str, sources: Sequence[Value]) -> str:
        return f"{tag}({', '.join(map(self._spell, sources))})"

    def _named_data(self, name: str) -> Any:
        recipe = self._recipes.get(name)
        return self._data[name] if recipe is None else recipe.make(*map(self._named_data, recipe.sources))

    def _history(self, values: Sequence[Value]) -> Graph:
        """The part of the graph that computes static values."""
        last = (self._producers[value] for value in values if value in self._producers)
        operations = _in_order(last, self._producers)
        read = (*(value for operation in operations for value in operation.inputs), *values)
        weights = {self._names[value]: value for value in read if value in self._names}
        return Graph(weights, {}, (), operations, {}, tuple(values))

    def _recipe(self, make: Callable[..., Any], sources: Sequence[Value]) -> Recipe:
        history = self._history(sources)
        return Recipe(tuple(history.weights), functools.partial(_from_weights, make, history))

    def _spell(self, value: Value) -> str:
        """A name for a static value that is the same in every program, and for no other value."""
        if value in self._names:
            return self._names[value]
        history = self._history([value])
        spelled = {weight: name for name, weight in history.weights.items()}

        def spell(value: Value) -> str:
            return spelled.get(value) or _digest(repr(value).encode(), np.asarray(value.constant).tobytes())

        for operation in history.operations:
            text = repr((operation.kind, sorted(operation.params.items()), *map(spell, operation.inputs)))
            spelled.update((x, _digest(f"{text}{i}".encode())) for i, x in enumerate(operation.outputs))
        return f"{next(iter(history.weights), '')}#{spell(value)}"


def is_pure(operation: Operation) -> bool:
    """Whether an operation is plain arithmetic, which can be moved, shared or run ahead of time."""
    if operation.kind.endswith("callback") or operation.kind in ("ffi_call", "rng_uniform"):
        return False
    # Nested programs and Python functions cannot be told apart by how they print.
    if any(hasattr(x, "eqns") or callable(x) for x in jax.tree.leaves(list(operation.params.values()))):
        return False
    plain = all(isinstance(x.dtype, np.dtype) for x in (*operation.inputs, *operation.outputs))
    return plain and not has_effects(operation)


def _from_weights(make: Callable[..., Any], history: Graph, *weights: Any) -> Any:
    return make(*evaluate(history, dict(zip(history.weights, weights, strict=True)), {}, ())[1])


def _copied(
    template: Graph, inputs: Sequence[Value], origin: tuple[Any, ...]
) -> tuple[list[Operation], tuple[Value, ...]]:
    """What `splice` would give for the function that `template` was traced from."""
    values = dict(zip(template.inputs, inputs, strict=True))
    operations = []
    for operation in template.operations:
        values.update((x, Value(x.aval)) for x in operation.outputs)
        reads, writes = (tuple(values.get(x, x) for x in xs) for xs in (operation.inputs, operation.outputs))
        operations.append(replace(operation, inputs=reads, outputs=writes, origin=origin))
    return operations, tuple(values.get(x, x) for x in template.outputs)


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=10).hexdigest()


def _in_order(wanted: Iterable[Operation], producers: Mapping[Value, Operation]) -> tuple[Operation, ...]:
    """The `wanted` operations in their own order, each after all that it depends on."""
    placed: dict[Operation, None] = {}
    entered: set[Operation] = set()
    stack = [(operation, False) for operation in wanted][::-1]
    while stack:
        operation, ready = stack.pop()
        if ready:
            placed[operation] = None
        elif operation not in entered:
            entered.add(operation)
            stack.append((operation, True))
            stack.extend((producers[x], False) for x in reversed(operation.inputs) if x in producers)
        elif operation not in placed:
            raise ValueError(f"A pass made {operation} depend on itself.")
    return tuple(placed)
