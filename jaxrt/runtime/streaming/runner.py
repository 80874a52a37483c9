"""Runs a pulsed plan: the state of its streams, and what a push does to it."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.errors import InputError
from jaxrt.graph import Graph
from jaxrt.pulse.pulsed import HOLD, Step
from jaxrt.runtime.compile.memory import require_room
from jaxrt.runtime.compile.packing import Buffers, nbytes
from jaxrt.runtime.compile.program import Runnable
from jaxrt.runtime.compile.relay import Leg, copied, ignore, relay
from jaxrt.runtime.engine import PROGRAMS, Engine
from jaxrt.runtime.memo import Memo
from jaxrt.runtime.moment import ALL, EMPTY, Moment
from jaxrt.runtime.pure import ADDED, PureSteps
from jaxrt.runtime.state import FrozenSimpleState, SessionState, counter
from jaxrt.runtime.streaming.ahead import complete_alone, is_worth_skipping
from jaxrt.runtime.streaming.job import Job, Progress, received
from jaxrt.runtime.streaming.pulser import Pulser
from jaxrt.runtime.streaming.pure import PureStream
from jaxrt.runtime.streaming.resume import resumed
from jaxrt.runtime.streaming.timeless import Timeless, given, holding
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
        self.step: PureSteps = PureStream(engine, self.variant)
        self._jobs: Memo[Job] = Memo(_JOBS, _holds)
        self._starts: Memo[Moment] = Memo(2)
        self.example = self.first = self.variant(example)
        timeless = [index for index, timing in enumerate(self.example.schedule.inputs) if not timing]
        self._timeless = Timeless(self.signature, timeless) if timeless else None

    def with_engine(self, engine: Engine) -> "Streams":
        source = self._source
        if isinstance(source, Pulser) and source.relies_on_others(engine):
            source, engine = source.afresh(), engine.without_programs()
        return Streams(engine, source, self.symbol, self.example.sizes)

    def variant_for(self, sizes: Mapping[str, int]) -> Variant:
        """For sizes that a user names. The rest are the example's."""
        return self.variant({**self.example.sizes, **self.signature.check_sizes(sizes)})

    def compile(self, sizes: Mapping[str, int]) -> None:
        """New streams then start with these sizes, so that their first push need not change them."""
        variant = self.variant_for(sizes)
        if not variant.complete:
            variant.skips, self._jobs = is_worth_skipping(variant), Memo(_JOBS, _holds)
        complete_alone(self.start(variant))
        self.variant.keep(variant)
        self.first = variant

    def accept(self, moment: Moment, inputs: Sequence[Any]) -> tuple[list[Any], Shapes, Moment]:
        """See `Timeless.accept`."""
        return (
            self._timeless.accept(moment, inputs)
            if self._timeless
            else (*self.signature.accept(inputs), moment)
        )

    def graph(self, sizes: Mapping[str, int]) -> Graph:
        variant = self.variant_for(sizes)
        return variant.trace(Step(max(1, sizes.get(self.symbol, 0) // variant.schedule.pulse))).graph

    def push(
        self, moment: Moment, inputs: Sequence[Any], last: int | None, keep: Callable[[Moment], None]
    ) -> Any:
        """For `keep`, see `Turns.run`."""
        if self._timeless:
            chunk, shapes, told = self._timeless.accept(moment, inputs)
        else:
            (chunk, shapes), told = self.signature.accept(inputs), moment
        job = self.job(moment, shapes, last)
        if job.variant is not moment.stream.variant:
            moment = self.sized(moment, job.variant)
            told = moment._replace(inputs=told.inputs) if self._timeless else moment
        if told is not moment or not job.is_bare:
            return self.run(job, told, chunk, keep, holds=told is not moment)
        # One call is whole by itself, and a relay would add a tenth to a small model's frame.
        if not job.bare_run:
            job.bare_run = job.variant.runnable(job.stages[0].step)

        def advance(buffers: Buffers, shared: int) -> None:
            keep(job.after(moment, moment.inputs, buffers, shared))

        return job.bare_run.call(
            chunk, job.variant.structure.unflatten, moment.buffers, moment.shared, advance
        )

    def job(self, moment: Moment, shapes: Shapes, last: int | None) -> Job:
        """The job for a push. It is worked out once, except while a stream warms up or is nearly full."""
        variant, start, ended, _ = moment.stream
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
        self,
        job: Job,
        moment: Moment,
        chunk: Sequence[Any],
        keep: Callable[[Moment], None] = ignore,
        *,
        holds: bool = False,
    ) -> Any:
        """Runs a job in a lone stream. It `holds` the inputs without a time axis first, if they are new."""
        variant, frames = job.variant, job.frames(moment, chunk)
        runs = [variant.runnable(stage.step) for stage in job.stages]
        check_room(variant, runs)
        waiting, results = job.waiting(moment, frames), list[Any]()
        legs: list[Leg] = [(variant.runnable(HOLD).call, given(moment), ignore)] if holds else []
        legs += [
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
        leaves, inputs = moment.packing.unpack(moment.buffers), moment.inputs
        moment = moment._replace(
            packing=variant.packing, shared=ALL, stream=moment.stream._replace(variant=variant)
        )
        if mine.sizes == variant.sizes:
            return moment._replace(buffers=variant.packing.pack(leaves))
        structs = variant.frames(0)
        if any(array.shape != structs[index].shape for index, array in inputs.items()):
            inputs = EMPTY
        buffers = variant.packing.pack(variant.initial({name: leaves[name] for name in self.engine.tensors}))
        return holding(moment._replace(buffers=buffers, inputs=inputs))

    def start(self, variant: Variant | None = None) -> Moment:
        chosen = variant or self.first

        def make() -> Moment:
            sizes, packing = dict.fromkeys(self.signature.symbols, -1), chosen.packing
            return Moment(packing, packing.pack(chosen.initial()), ALL, 0, sizes, stream=Progress(chosen))

        # Kept, a large start would hold a second, empty cache for as long as the plan lives.
        is_large = sum(map(nbytes, (*chosen.pulsed.states.values(), *chosen.pulsed.held.values()))) > 1 << 20
        moment = make() if is_large else self._starts.get(chosen, make)
        if not chosen.complete:
            return moment
        # The first push would otherwise have to copy all that it writes.
        own = sum(1 << index for index, name in enumerate(chosen.packing.buffers) if name.startswith(ADDED))
        return moment._replace(buffers=jax.block_until_ready(copied(moment.buffers, own)), shared=ALL & ~own)

    def resume(self, state: SessionState | FrozenSimpleState, origin: str) -> Moment:
        sizes = {symbol: int(state.resolved_symbols.get(symbol, -1)) for symbol in self.signature.symbols}
        variant = self.variant({s: n if n >= 0 else self.example.sizes.get(s, 0) for s, n in sizes.items()})
        return resumed(variant, state, sizes, origin)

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
        variant = self.variant(sizes := self.signature.solve(shapes))
        return self._jobs.keep((shapes, last), Job(variant, sizes, variant.warm, 0, sizes[self.symbol], last))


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
