"""The editor as the passes here have it, which also knows the target and can derive weights."""

import functools
import hashlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Editor, Graph, Value, evaluate, prune, struct
from jaxrt.graph.edit import in_order
from jaxrt.graph.kinds import is_pure
from jaxrt.optimize.contract import Optimized, Recipe, Target


class Rewriter(Editor):
    """One pass over a graph."""

    def __init__(
        self, program: Optimized, weights: Mapping[str, Any], target: Target, held: Container[str] = ()
    ) -> None:
        super().__init__(program.graph)
        self.target = target
        self._data, self._held = weights, held
        self._recipes = dict(program.recipes)
        self._weights = dict(self.graph.weights)
        self._names = {value: name for name, value in self._weights.items()}
        self._given = self.graph

    @functools.cached_property
    def _static(self) -> set[Value]:
        static = set(self._names)
        for operation in self.graph.operations:
            if all(x in static or x.constant is not None for x in operation.inputs) and is_pure(operation):
                static.update(operation.outputs)
        return static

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
        return value.constant is not None or (self.is_static(value) and not self.history([value]).weights)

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
            inverse = restore if len(sources) == 1 and self.is_weight(sources[0]) else None
            self._static.add(self.weight(name, replace(self._recipe(make, sources), restore=inverse), result))
        return self._weights[name]

    def weight(self, name: str, recipe: Recipe, like: Any) -> Value:
        """The derived weight of this name, which is added if it is new."""
        if name not in self._weights:
            value = Value(jax.core.ShapedArray(like.shape, like.dtype))
            self._weights[name], self._names[value], self._recipes[name] = value, name, recipe
        return self._weights[name]

    def finish(self) -> Optimized:
        """The graph with every edit applied, and without what is then unused."""
        changed = self._replaced or self.graph is not self._given
        graph = prune(replace(self.edited(), weights=self._weights)) if changed else self.graph
        needed = list(graph.weights)
        for name in needed:
            needed.extend(self._recipes[name].sources if name in self._recipes else ())
        return Optimized(graph, {name: self._recipes[name] for name in needed if name in self._recipes})

    def _derived_name(self, tag: str, sources: Sequence[Value]) -> str:
        return f"{tag}({', '.join(map(self._spell, sources))})"

    def _named_data(self, name: str) -> Any:
        recipe = self._recipes.get(name)
        return self._data[name] if recipe is None else recipe.make(*map(self._named_data, recipe.sources))

    def history(self, values: Sequence[Value]) -> Graph:
        """The part of the graph that computes static values."""
        last = (self._producers[value] for value in values if value in self._producers)
        operations = in_order(last, self._producers)
        read = (*(value for operation in operations for value in operation.inputs), *values)
        weights = {self._names[value]: value for value in read if value in self._names}
        return Graph(weights, {}, (), operations, {}, tuple(values))

    def _recipe(self, make: Callable[..., Any], sources: Sequence[Value]) -> Recipe:
        history = self.history(sources)
        return Recipe(tuple(history.weights), functools.partial(_from_weights, make, history))

    def _spell(self, value: Value) -> str:
        """A name for a static value that is the same in every program, and for no other value."""
        if value in self._names:
            return self._names[value]
        history = self.history([value])
        spelled = {weight: name for name, weight in history.weights.items()}

        def spell(value: Value) -> str:
            return spelled.get(value) or _digest(repr(value).encode(), np.asarray(value.constant).tobytes())

        for operation in history.operations:
            text = repr((operation.kind, sorted(operation.params.items()), *map(spell, operation.inputs)))
            spelled.update((x, _digest(f"{text}{i}".encode())) for i, x in enumerate(operation.outputs))
        return f"{next(iter(history.weights), '')}#{spell(value)}"


Pass = Callable[[Rewriter], None]


def _from_weights(make: Callable[..., Any], history: Graph, *weights: Any) -> Any:
    return make(*evaluate(history, dict(zip(history.weights, weights, strict=True)), {}, ())[1])


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=10).hexdigest()
