"""Compiles a turn or a step into a routine: a program over a bundle's weights, state and working memory."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrt.graph import Graph, Value, evaluate, struct, trace
from jaxrt.kernels.program import LINE, Address, Slab, encode, plan_arena
from jaxrt.optimize import Target, optimize
from jaxrt.runtime.bundle.file import WeightArea
from jaxrt.runtime.compile.link import link
from jaxrt.runtime.compile.packing import Packing, nbytes, with_packed_state
from jaxrt.runtime.engine import Engine
from jaxrt.tensor.keys import is_key, unwrap_key, wrap_key

_WEIGHTS, _STATE, _WORK = range(3)


def plain(like: Any) -> jax.ShapeDtypeStruct:
    """The type in which an array crosses the C interface: for a key, its data."""
    found: jax.ShapeDtypeStruct = jax.eval_shape(unwrap_key, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return found


def laid_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """The offsets of some buffers one after another, and their end."""
    ends = np.cumsum([0, *(-(-size // LINE) * LINE for size in sizes)]).tolist()
    return ends[:-1], ends[-1]


def state_offsets(packing: Packing) -> tuple[list[int], int]:
    return laid_out([nbytes(plain(buffer)) for buffer in packing.buffers.values()])


@dataclass(frozen=True)
class Routine:
    """`inputs` and `outputs` have the offset of each in working memory, and its type."""

    program: np.ndarray
    inputs: Sequence[tuple[int, jax.ShapeDtypeStruct]]
    outputs: Sequence[tuple[int, jax.ShapeDtypeStruct]]


class RoutineMaker:
    """Makes the routines of one bundle, and gathers their `weights`."""

    def __init__(self, engine: Engine, kind: type[Target]) -> None:
        self.engine, self.weights = engine, WeightArea()
        self.most_read = 0
        """The most bytes of weights that one routine reads."""
        self._target = replace(kind(**asdict(engine.target)), native=True, closed=True)
        self._derived: list[jax.Array] = []  # While these are held, each is derived just once.

    def __call__(self, graph: Graph, packing: Packing) -> Routine:
        weights, target = self.engine.weights, self._target
        optimized = optimize(
            _without_keys(with_packed_state(graph, packing)), weights, target, weights.derived
        )
        graph = optimized.graph
        arrays = weights.derive(graph.weights, optimized.recipes)
        self._derived += arrays.values()
        self.most_read = max(self.most_read, sum(x.nbytes for x in graph.weights.values()))

        known = {
            x: Address(_WEIGHTS, self.weights.add(arrays[name], name)) for name, x in graph.weights.items()
        }
        offsets, state_bytes = state_offsets(packing)
        known |= {
            graph.state[name]: Address(_STATE, at) for name, at in zip(packing.buffers, offsets, strict=True)
        }
        places, end = laid_out([x.nbytes for x in (*graph.inputs, *graph.outputs)])
        known |= {x: Address(_WORK, at) for x, at in zip(graph.inputs, places, strict=False)}
        storages = {x: Slab(x.nbytes, address) for x, address in known.items()}

        def given(x: Value) -> Slab:
            if x in storages:
                return storages[x]
            return Slab(x.nbytes, Address(_WEIGHTS, self.weights.add(np.asarray(x.constant, x.dtype))))

        inputs, outputs = places[: len(graph.inputs)], places[len(graph.inputs) :]
        wanted = [
            (y, Slab(y.nbytes, Address(_WORK, at))) for y, at in zip(graph.outputs, outputs, strict=True)
        ]
        wanted += [(y, storages[graph.state[name]]) for name, y in graph.updates.items()]
        calls = link(graph, given, wanted)
        work_bytes = plan_arena(calls, Address(_WORK, end))
        return Routine(
            encode(calls, [(self.weights.nbytes, False), (state_bytes, True), (work_bytes, True)]),
            list(zip(inputs, map(struct, graph.inputs), strict=True)),
            list(zip(outputs, map(struct, graph.outputs), strict=True)),
        )


def _without_keys(graph: Graph) -> Graph:
    if not any(map(is_key, (*graph.state.values(), *graph.inputs, *graph.outputs))):
        return graph

    def typed(data: Any, like: Value) -> Any:
        return wrap_key(data, like.dtype) if is_key(like) else data

    def run(weights: Any, state: Any, inputs: list[Any]) -> Any:
        state = {name: typed(state[name], like) for name, like in graph.state.items()}
        return jax.tree.map(
            unwrap_key, evaluate(graph, weights, state, list(map(typed, inputs, graph.inputs)))
        )

    state = {name: plain(x) for name, x in graph.state.items()}
    return trace(run, graph.weights, state, list(map(plain, graph.inputs)), flat=False)
