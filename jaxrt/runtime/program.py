"""A graph compiled for its devices, with as few buffers crossing the call as can be."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.errors import Error, InputError
from jaxrt.graph import Graph, evaluate
from jaxrt.graph.liveness import Liveness
from jaxrt.optimize import Target, optimize
from jaxrt.runtime.footprint import make_room
from jaxrt.runtime.lanes import with_pause
from jaxrt.runtime.model import Trace
from jaxrt.runtime.packing import Buffers, Layout, with_packed_state
from jaxrt.runtime.weights import Weights


class Program:
    """An executable that serves any weights of the same types. Large state that it writes is donated.

    With `target.lanes`, state, inputs and outputs have a leading axis of lanes, and a last input says
    which lanes advance.
    """

    def __init__(
        self, source: Trace, shardings: Sequence[Any], layout: Layout, weights: Weights, target: Target
    ) -> None:
        placement, graph, self.structure = layout.placement, source.graph, source.structure
        with placement.scope():
            graph = with_packed_state(with_pause(graph) if target.lanes else graph, layout)
            optimized = optimize(graph, weights, target, weights.derived)
        graph, self.recipes = optimized.graph, optimized.recipes
        self.first_weights = {name: weights.derive(name, self.recipes) for name in graph.weights}
        self.weight_layout = weight_layout = Layout(
            {name: placement.struct(array, array.sharding) for name, array in self.first_weights.items()},
            placement,
        )
        self.written = [index for index, name in enumerate(layout.buffers) if name in graph.updates]
        reusable = Liveness(graph).reusable - _written_afresh(graph)
        self.donated = [
            i for i, name in enumerate(layout.buffers) if name in reusable and i >= layout.first_large
        ]
        self.shardings = [*shardings, *[placement.whole] * (len(graph.inputs) - len(shardings))]
        names, count = list(layout.buffers), len(weight_layout.buffers)
        written = [names[index] for index in self.written]

        def turn(*arguments: Any) -> list[Any]:
            values = weight_layout.split(arguments[:count])

            def lane(*rest: Any) -> list[Any]:
                state = dict(zip(names, rest, strict=False))
                updates, outputs = evaluate(graph, values, state, rest[len(names) :])
                return [*(updates[name] for name in written), *outputs]

            results: list[Any] = (jax.vmap(lane) if target.lanes else lane)(*arguments[count:])
            return results

        inputs = map(placement.struct, graph.inputs, self.shardings)
        varying = [_with_lanes(struct, target.lanes) for struct in (*layout.buffers.values(), *inputs)]
        kept = [layout.buffers[name].sharding for name in written]
        jitted = jax.jit(
            turn,
            donate_argnums=[count + index for index in self.donated],
            out_shardings=[*kept, *[None] * len(graph.outputs)] if placement.mesh else placement.whole,
        )
        with placement.scope():
            self.executable = jitted.trace(*weight_layout.buffers.values(), *varying).lower().compile()
        make_room(sum(graph.state[names[index]].nbytes for index in self.donated))


class Runnable:
    """A program together with the values of its weights."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program = program
        arrays = {name: weights.derive(name, program.recipes) for name in program.weight_layout.leaves}
        program.first_weights = {}  # They were kept only so as not to be derived twice.
        self._weights = program.weight_layout.pack(arrays)
        self._executable, self._written = program.executable, program.written
        self._placement = program.weight_layout.placement
        self._donated = sum(1 << index for index in program.donated)
        self._on_mesh = self._placement.mesh is not None

    def __call__(self, buffers: Buffers, inputs: Sequence[Any], shared: int) -> tuple[Buffers, int, Any]:
        """The new buffers, which of them are still `shared` (see `Moment`), and the outputs."""
        if copied := shared & self._donated:
            buffers = tuple(jnp.copy(b) if copied >> index & 1 else b for index, b in enumerate(buffers))
            shared ^= copied
        try:
            results = self._executable(
                *self._weights, *buffers, *(self._placed(inputs) if self._on_mesh else inputs)
            )
        except (ValueError, RuntimeError) as error:
            results = self._retry(error, buffers, inputs)
        except TypeError:
            if any(isinstance(array, jax.core.Tracer) for array in inputs):
                raise InputError(
                    "a session cannot run under jit, vmap or grad. Use plan.step there."
                ) from None
            raise
        count = len(self._written)
        if count == len(buffers):
            return tuple(results[:count]), shared, results[count:]
        state = list(buffers)
        for index, result in zip(self._written, results, strict=False):
            state[index] = result
        return tuple(state), shared, results[count:]

    def _placed(self, inputs: Sequence[Any]) -> list[jax.Array]:
        return list(map(self._placement.put, inputs, self.program.shardings))

    def _retry(self, error: Exception, buffers: Buffers, inputs: Sequence[Any]) -> Any:
        """Moves inputs that lie on another device, which is too rare to check for before each call."""
        if any(buffer.is_deleted() for buffer in buffers):
            raise Error(f"the turn failed on the device: {error}\n{LOST}") from error
        pairs = zip(inputs, self.program.shardings, strict=True)
        if self._on_mesh or all(getattr(x, "sharding", wanted) == wanted for x, wanted in pairs):
            raise Error(f"the turn failed, and the session is as it was: {error}") from error
        return self._executable(*self._weights, *buffers, *self._placed(inputs))


LOST = "The session's state was lost in a turn that failed or was interrupted: reset() it, or restore one."


def _written_afresh(graph: Graph) -> set[str]:
    """The state that a foreign call writes beside its old value. To reuse that buffer, XLA would copy."""
    calls = (op for op in graph.operations if op.kind == "ffi_call" and not op.params["input_output_aliases"])
    written = {value for operation in calls for value in operation.outputs}
    return {name for name, value in graph.updates.items() if value in written}


def _with_lanes(struct: jax.ShapeDtypeStruct, lanes: int | None) -> jax.ShapeDtypeStruct:
    return struct.update(shape=(lanes, *struct.shape)) if lanes else struct
