"""Runs a pulsed plan: the state of its streams, and what a push does to it."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.errors import CheckpointError, InputError
from jaxrt.graph import Graph
from jaxrt.pulse.pulsed import LAPS, POSITION, Step
from jaxrt.runtime.compile.memory import require_room
from jaxrt.runtime.compile.packing import Buffers
from jaxrt.runtime.compile.program import Runnable
from jaxrt.runtime.compile.relay import ignore, relay
from jaxrt.runtime.engine import PROGRAMS, Engine
from jaxrt.runtime.leaves import check_state
from jaxrt.runtime.memo import Memo
from jaxrt.runtime.moment import ALL, EMPTY, Moment
from jaxrt.runtime.pure import ADDED, PureSteps
from jaxrt.runtime.state import FrozenSimpleState, SessionState, counter
from jaxrt.runtime.streaming.job import Job, Progress, received
from jaxrt.runtime.streaming.pulser import Pulser
from jaxrt.runtime.streaming.pure import pure_trace
from jaxrt.runtime.streaming.variant import PulsedFor, Variant, Variants
from jaxrt.tensor import Shapes, format_sizes

_WHOLE = (int, np.integer)
_JOBS, _STAGES = 1024, 1 << 16
"""How many jobs a plan keeps, and how many stages in all."""


class Streams:
    """The `Runner` of a pulsed plan. A stream takes the sizes of its other symbols from its first push."""

    def __init__(self, engine: Engine, source: PulsedFor, symbol: str, example: Mapping[str, int]) -> None:
        self.engine, self.signature, self.symbol = engine, engine.model.signature, symbol
        self._source = source
        self.variant = Variants(engine, source, symbol)
        self.step = PureSteps(engine, functools.partial(pure_trace, self.variant))
        self._jobs: Memo[Job] = Memo(_JOBS, _holds)
        self._starts: Memo[Moment] = Memo(2)
        self.example = self.variant(example)

    def with_engine(self, engine: Engine) -> "Streams":
        source = self._source
        if isinstance(source, Pulser) and source.relies_on_others(engine):
            source, engine = source.afresh(), engine.without_programs()
        return Streams(engine, source, self.symbol, self.example.sizes)

    def variant_for(self, sizes: Mapping[str, int]) -> Variant:
        """For sizes that a user names. The rest are the example's."""
        return self.variant({**self.example.sizes, **self.signature.check_sizes(sizes)})

    def compile(self, sizes: Mapping[str, int]) -> None:
        defaults = {**self.example.sizes, self.symbol: self.example.schedule.pulse}
        structs = self.signature.at({**defaults, **self.signature.check_sizes(sizes)})
        job = self.job(self.start(), tuple(struct.shape for struct in structs), None)
        for stage in job.stages:
            job.variant.runnable(stage.step)

    def graph(self, sizes: Mapping[str, int]) -> Graph:
        variant = self.variant_for(sizes)
        return variant.trace(Step(max(1, sizes.get(self.symbol, 0) // variant.schedule.pulse))).graph

    def push(
        self, moment: Moment, inputs: Sequence[Any], last: int | None, keep: Callable[[Moment], None]
    ) -> Any:
        """For `keep`, see `Turns.run`."""
        chunk, shapes = self.signature.accept(inputs)
        job = self.job(moment, shapes, last)
        if job.variant is not moment.stream.variant:
            moment = self.sized(moment, job.variant)
        if not job.is_bare:
            return self.run(job, moment, chunk, keep)
        # One call is whole by itself, and a relay would add a tenth to a small model's frame.
        if not job.bare_run:
            job.bare_run = job.variant.runnable(job.stages[0].step)

        def advance(buffers: Buffers, shared: int) -> None:
            keep(job.after(moment, EMPTY, buffers, shared))

        return job.bare_run.call(
            chunk, job.variant.structure.unflatten, moment.buffers, moment.shared, advance
        )

    def job(self, moment: Moment, shapes: Shapes, last: int | None) -> Job:
        """The job for a push. It is worked out once, except while a stream warms up or is nearly full."""
        variant, start, ended = moment.stream
        if ended:
            still_open(moment)
        if last is not None:
            if not isinstance(last, _WHOLE) or last < 0:
                raise InputError(f"last is a number of frames, at least 0, and not {last!r}.")
            last = int(last)
        job, held = self._jobs.find((shapes, last)) or self._steady(shapes, last), 0
        if moment.inputs and (held := received(moment) - start * variant.schedule.pulse):
            job = job.holding(held)
        if job.variant.warm <= start <= job.latest:
            return job
        schedule = job.variant.schedule
        if received(moment) + job.length > schedule.limit:
            raise InputError(
                f"the stream has {received(moment)} frames, and {job.length} more would pass its limit of "
                f"{schedule.limit}: {schedule.limit_reason}"
            )
        return Job(job.variant, job.sizes, start, held, job.length, last)

    def run(
        self, job: Job, moment: Moment, chunk: Sequence[Any], keep: Callable[[Moment], None] = ignore
    ) -> Any:
        """Runs a job in a lone stream."""
        variant, frames = job.variant, job.frames(moment, chunk)
        runs = [variant.runnable(stage.step) for stage in job.stages]
        check_room(variant, runs)
        waiting, results = job.waiting(frames), list[Any]()
        legs = [
            (run.call, job.inputs(stage, frames), results.append)
            for run, stage in zip(runs, job.stages, strict=True)
        ]

        def advance(buffers: Buffers, shared: int) -> None:
            keep(job.after(moment, waiting, buffers, shared))

        def outputs() -> Any:
            whole = self.engine.placement.whole
            flat = [y if isinstance(y, jax.Array) else jax.device_put(y, whole) for y in job.outputs(results)]
            return variant.structure.unflatten(flat)

        # A step that can fail on its data must leave the old state whole.
        return relay(
            legs, outputs, moment.buffers, ALL if variant.schedule.faults else moment.shared, advance
        )

    def sized(self, moment: Moment, variant: Variant) -> Moment:
        """The stream with the other sizes of `variant`, which it can take on only while it is empty."""
        mine = moment.stream.variant
        if mine is variant:
            return moment
        if mine.sizes != variant.sizes and received(moment):
            raise InputError(
                f"this stream began with {format_sizes(mine.sizes)}, and the chunk has "
                f"{format_sizes(variant.sizes)}. Only {self.symbol} may vary within a stream."
            )
        leaves = moment.packing.unpack(moment.buffers)
        if mine.sizes != variant.sizes:
            leaves = {**variant.initial(), **{name: leaves[name] for name in self.engine.tensors}}
        place = moment.stream._replace(variant=variant)
        return moment._replace(
            packing=variant.packing, buffers=variant.packing.pack(leaves), shared=ALL, stream=place
        )

    def start(self, variant: Variant | None = None) -> Moment:
        chosen = variant or self.example

        def make() -> Moment:
            sizes, packing = dict.fromkeys(self.signature.symbols, -1), chosen.packing
            return Moment(packing, packing.pack(chosen.initial()), ALL, 0, sizes, stream=Progress(chosen))

        # Kept, a large start would hold a second, empty cache for as long as the plan lives.
        is_large = sum(leaf.nbytes for leaf in chosen.pulsed.states.values()) > 1 << 20
        return make() if is_large else self._starts.get(chosen, make)

    def resume(self, state: SessionState | FrozenSimpleState, origin: str) -> Moment:
        sizes = {symbol: int(state.resolved_symbols.get(symbol, -1)) for symbol in self.signature.symbols}
        variant = self.variant({s: n if n >= 0 else self.example.sizes.get(s, 0) for s, n in sizes.items()})
        states = dict(state.states)
        ended, fingerprint = states.pop("ended", None), states.pop("fingerprint", None)
        states = {name: variant.pulsed.states[name] for name in variant.schedule.optional} | states
        leaves = {**state.tensors, **{ADDED + name: leaf for name, leaf in states.items()}}
        check_state(leaves, variant.packing.leaves, origin)
        if ended is None or fingerprint is None or int(fingerprint) != variant.fingerprint:
            raise CheckpointError(
                f"{origin} is from a stream whose buffers mean something else: its model, pulse or capacity "
                "differs, or a JAX upgrade changed how the model is traced. Resume it with the plan and "
                "the versions that made it, or push its frames into a new stream."
            )
        pulses = int(states[POSITION]) + int(states.get(LAPS, 0)) * variant.schedule.lap
        leaves |= {ADDED + name: np.int32(n) for name, n in variant.schedule.counters(pulses).items()}
        place = Progress(variant, pulses, bool(ended))
        inputs = {
            index: np.array(data) if variant.schedule.inputs[index] else self.engine.placement.put(data)
            for index, data in state.inputs.items()
        }
        buffers = variant.packing.pack(leaves)
        return Moment(variant.packing, buffers, ALL, int(state.turns), sizes, inputs, stream=place)

    def show(self, moment: Moment) -> SessionState:
        leaves, place = moment.packing.unpack(moment.buffers), moment.stream
        states = {name: leaves[ADDED + name] for name in place.variant.pulsed.states}
        sizes = moment.sizes if place.variant is self.example else {**moment.sizes, **place.variant.sizes}
        return SessionState(
            dict(moment.inputs),
            {symbol: counter(size) for symbol, size in sizes.items()},
            {name: leaves[name] for name in self.engine.tensors},
            {**states, "ended": np.bool_(place.ended), "fingerprint": place.variant.fingerprint},
            counter(moment.turns),
        ).clone()

    def _steady(self, shapes: Shapes, last: int | None) -> Job:
        def make() -> Job:
            variant = self.variant(sizes := self.signature.solve(shapes))
            return Job(variant, sizes, variant.warm, 0, sizes[self.symbol], last)

        return self._jobs.get((shapes, last), make)


def _holds(job: Job) -> dict[Hashable, float]:
    return {job.variant: 1 / PROGRAMS, job: 1 / PROGRAMS if job.is_bare else len(job.stages) / _STAGES}


def check_room(variant: Variant, runs: Sequence[Runnable]) -> None:
    """Raises unless there is memory for the largest of some steps, and to gather and join their frames."""
    if len(runs) < 2:
        return
    largest = frames = 0
    for run in runs:
        compiled = run.program.compiled
        largest = max(largest, compiled.room)
        frames += sum(itertools.compress(compiled.output_bytes, variant.schedule.outputs))
    require_room(largest + 2 * frames, "this push", variant.engine.placement.platform)


def still_open(moment: Moment) -> Moment:
    if moment.stream.ended:
        raise InputError("this stream was flushed, and so has ended. reset() it, or start another.")
    return moment
