"""A pulsed model with every size but time fixed, and the steps that it is compiled into."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.errors import OutOfMemoryError
from jaxrt.graph import Graph, Value, prune, splice
from jaxrt.pulse.pulsed import Pulsed, Schedule, Step
from jaxrt.runtime.cache.programs import Blueprint
from jaxrt.runtime.cache.store import kept
from jaxrt.runtime.capture.model import Trace
from jaxrt.runtime.compile.footprint import blank, is_blank
from jaxrt.runtime.compile.packing import Packing
from jaxrt.runtime.compile.program import Runnable
from jaxrt.runtime.engine import PROGRAMS, Engine
from jaxrt.runtime.memo import Memo
from jaxrt.runtime.moment import EMPTY
from jaxrt.runtime.pure import ADDED

LADDER = (1, 4, 16, 32, 64, 128)
"""The sizes of steps, in pulses. Each is a program to compile, and large ones cost less per frame."""

PulsedFor = Callable[[Engine, Mapping[str, int]], tuple[Pulsed, Any]]
"""Gives the pulsed model and the structure of its outputs, for some sizes of the other symbols."""


class Variant:
    """`sizes` are those of the other symbols, and `structure` is that of the model's outputs."""

    def __init__(self, engine: Engine, pulsed: Pulsed, structure: Any, sizes: Mapping[str, int]) -> None:
        self.engine, self.pulsed, self.structure = engine, pulsed, structure
        self.symbol, self.sizes, self._name = pulsed.symbol, dict(sizes), pulsed.name
        self.schedule = schedule = pulsed.schedule
        self._key = repr((self.symbol, self.sizes, schedule))  # A string keeps its hash.
        self.fingerprint = fingerprint_leaf(schedule.pulse, schedule.fingerprint)
        self._added = {
            **pulsed.states,
            **{name: np.zeros(x.shape, x.dtype) for name, x in pulsed.held.items()},
        }
        self._blank = {name for name, x in self._added.items() if is_blank(x)}
        added = {ADDED + name: engine.placement.struct(leaf) for name, leaf in self._added.items()}
        self.packing = Packing({**engine.structs, **added}, engine.placement)
        self.fed = {index: timing for index, timing in enumerate(schedule.inputs) if timing}
        """The inputs that steps take: those with a time axis."""
        self.timed = [timing for timing in schedule.outputs if timing]
        self.warm = max((-(timing.offset // timing.rate) for timing in self.timed), default=0)
        """From this many pulses on, every frame that a step gives is real."""
        self.ladder: tuple[int, ...] = LADDER
        self.skips = True
        """Whether `last=` has steps of its own, which leave out the work for unwanted frames."""
        self.complete: dict[tuple[Step, int | None], Runnable] = {}
        """The programs that were compiled ahead of time, which the plan never drops."""
        self._empty: Memo[list[Any]] = Memo(1)

    def initial(self, known: Mapping[str, Any] = EMPTY) -> dict[str, Any]:
        """The leaves of an empty stream, but for the `known` ones.

        Its caches are made anew, so that the plan holds no spare ones.
        """
        added = {
            ADDED + name: blank(x, self.engine.placement.whole) if name in self._blank else x
            for name, x in self._added.items()
            if ADDED + name not in known
        }
        return {**self.engine.tensors, **added, **known}

    def runnable(self, step: Step, lanes: int | None = None) -> Runnable:
        engine, key = self.engine, (self._key, step)
        if known := self.complete.get((step, lanes)) or engine.runnables.find((key, lanes)):
            return known
        specs = enumerate(engine.model.signature.specs)
        shardings = [engine.placement.sharding(x.sharding) for i, x in specs if step.holds != (i in self.fed)]

        def build() -> Blueprint:
            return Blueprint(
                lambda: self.trace(step).graph, self.structure, self._name and f"{self._name} {step}"
            )

        return engine.runnable(key, build, shardings, self.packing, lanes)

    def trace(self, step: Step, *, whole: bool = False) -> Trace:
        """The step's graph, with the leaves of `packing` as its state; or else that of `Pulsed.whole`."""
        with self.engine.placement.scope():
            graph = self.pulsed.whole(step) if whole else self.pulsed.steps[step._replace(padded=False)]
        if step.padded:
            graph = _advancing_by_input(graph, self.schedule)
        tensors = {
            name: graph.weights.get(name) or Value(jax.typeof(leaf))
            for name, leaf in self.engine.tensors.items()
        }
        graph = replace(
            graph,
            weights={name: value for name, value in graph.weights.items() if name not in tensors},
            state={**tensors, **{ADDED + name: value for name, value in graph.state.items()}},
            updates={
                ADDED + name: value for name, value in graph.updates.items() if step.pulses or step.holds
            },
        )
        return Trace(prune(graph), self.structure)

    def frames(self, length: int) -> list[jax.ShapeDtypeStruct]:
        """The inputs for a chunk of `length`."""
        return self.engine.model.signature.at({**self.sizes, self.symbol: length})

    @property
    def nothing(self) -> list[Any]:
        """For each output with a time axis, an array without frames."""
        name, make = self._name, self._nothing
        return self._empty.get(None, lambda: kept(("nothing", name), make) if name else make())

    def _nothing(self) -> list[Any]:
        outputs = self.trace(Step(1)).graph.outputs
        return [
            timing and np.empty((*y.shape[: timing.axis], 0, *y.shape[timing.axis + 1 :]), y.dtype)
            for y, timing in zip(outputs, self.schedule.outputs, strict=False)
        ]


class Variants:
    """The variant for any sizes, made when it is first asked for."""

    def __init__(self, engine: Engine, source: PulsedFor, symbol: str) -> None:
        self._engine, self._source = engine, source
        self._others = [other for other in engine.model.signature.symbols if other != symbol]
        self._made: Memo[Variant] = Memo(PROGRAMS)
        self._kept: dict[tuple[int, ...], Variant] = {}

    def keep(self, variant: Variant) -> None:
        """Never drops this one."""
        self._kept[tuple(variant.sizes.values())] = variant

    def __call__(self, sizes: Mapping[str, int]) -> Variant:
        others = {symbol: sizes[symbol] for symbol in self._others}

        def make() -> Variant:
            try:
                return Variant(self._engine, *self._source(self._engine, others), others)
            except MemoryError as error:
                raise OutOfMemoryError(f"the stream's state does not fit ({error})") from None

        key = tuple(others.values())
        return self._kept.get(key) or self._made.get(key, make)


def fingerprint_leaf(pulse: int, fingerprint: str) -> np.uint32:
    return np.uint32(zlib.crc32(f"{pulse} {fingerprint}".encode()))


def _advancing_by_input(graph: Graph, schedule: Schedule) -> Graph:
    count, names = Value(jax.core.ShapedArray((), jnp.int32)), list(schedule.counters(0))

    def advanced(pulses: Any, *counters: Any) -> list[Any]:
        return list(schedule.advanced(dict(zip(names, counters, strict=True)), pulses).values())

    operations, counters = splice(advanced, count, *(graph.state[name] for name in names))
    return replace(
        graph,
        inputs=(*graph.inputs, count),
        operations=(*graph.operations, *operations),
        updates={**graph.updates, **dict(zip(names, counters, strict=True))},
    )
