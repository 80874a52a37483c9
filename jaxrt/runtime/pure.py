"""The pure form of a plan, for use under JAX's transformations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.errors import InputError
from jaxrt.graph import evaluate
from jaxrt.runtime.capture.model import Trace
from jaxrt.runtime.engine import PROGRAMS, Engine
from jaxrt.runtime.leaves import check_state, fitted
from jaxrt.runtime.memo import Memo
from jaxrt.runtime.state import FrozenSimpleState, SessionState

ADDED = "@"
"""In a graph and a packing, this prefix keeps the names of `states` apart from those of `tensors`."""


class PureSteps:
    """Evaluates the model as written: no packing, no donation, and no native kernels.

    It shares its compiled steps with `like`, which must differ from it only in its weights.
    """

    def __init__(
        self, engine: Engine, trace: Callable[[Mapping[str, int]], Trace], like: "PureSteps | None" = None
    ) -> None:
        self._engine, self._trace = engine, trace
        self._steps: Memo[Callable[..., Any]] = like._steps if like else Memo(PROGRAMS)

    @functools.cached_property
    def _weights(self) -> dict[str, jax.Array]:
        """Held from the first step on, since the plan may have to rebuild them from their packed form."""
        return dict(self._engine.weights)

    def __call__(
        self, state: SessionState, inputs: Sequence[Any], weights: Mapping[str, Any] | None
    ) -> tuple[SessionState, Any]:
        if not isinstance(state, SessionState | FrozenSimpleState):
            raise InputError(
                f"step takes a state first, such as plan.init(), and not a {type(state).__name__}."
            )
        if not isinstance(weights, Mapping | None):
            raise InputError(
                f"weights= maps names to arrays, as plan.weights does, and is no {type(weights).__name__}."
            )
        engine, signature = self._engine, self._engine.model.signature
        arrays, shapes = signature.accept(inputs)
        values = {**self._weights, **fitted(weights or {}, engine.weights.structs, "weight")}
        step = self._steps.get(shapes, lambda: self._jitted(signature.solve(shapes)))
        fields = dict(state.inputs), dict(state.resolved_symbols), dict(state.tensors), dict(state.states)
        result: tuple[SessionState, Any] = step(values, SessionState(*fields, state.turns).clone(), arrays)
        return result

    def _entering(self, state: SessionState, arrays: Sequence[Any], sizes: Mapping[str, int]) -> SessionState:
        """The state as a step on these inputs takes it."""
        return state

    def _jitted(self, sizes: Mapping[str, int]) -> Callable[..., Any]:
        trace, placement = self._trace(sizes), self._engine.placement

        def step(weights: Any, state: SessionState, inputs: list[Any]) -> tuple[SessionState, Any]:
            state = self._entering(state, inputs, sizes)
            leaves = {**state.tensors, **{ADDED + name: leaf for name, leaf in state.states.items()}}
            check_state(leaves, trace.graph.state, "the state")
            with placement.scope():
                graph, typed = trace.graph, placement.typed
                weights = {name: typed(weights[name], value.aval) for name, value in graph.weights.items()}
                leaves = {name: typed(leaves[name], value.aval) for name, value in graph.state.items()}
                inputs = [typed(x, value.aval) for x, value in zip(inputs, graph.inputs, strict=True)]
                updates, outputs = evaluate(graph, weights, leaves, inputs)
            leaves.update((name, _like(new, leaves[name])) for name, new in updates.items())
            after = SessionState(
                state.inputs,
                {symbol: jnp.int32(size) for symbol, size in sizes.items()},
                {name: leaves[name] for name in state.tensors},
                {name: leaves[ADDED + name] for name in state.states},
                state.turns + 1,
            )
            return after, trace.structure.unflatten(outputs)

        return jax.jit(step)


def _like(new: Any, old: Any) -> Any:
    return jnp.asarray(new, old.dtype) if jax.typeof(new).weak_type else new
