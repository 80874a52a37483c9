"""A pool of streams, each at its own position."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxrt.errors import InputError
from jaxrt.pulse.pulsed import HOLD, Step
from jaxrt.runtime.compile.packing import SMALL, nbytes
from jaxrt.runtime.compile.program import Runnable
from jaxrt.runtime.compile.relay import Leg, ignore
from jaxrt.runtime.memo import briefly
from jaxrt.runtime.moment import ALL, Moment
from jaxrt.runtime.placement import fetched
from jaxrt.runtime.pool import Pool, blamed, by_lane
from jaxrt.runtime.rows import Lane, Rows, Take, apart, together
from jaxrt.runtime.streaming.ahead import complete_together
from jaxrt.runtime.streaming.job import Job, received
from jaxrt.runtime.streaming.runner import Streams, check_room, still_open
from jaxrt.runtime.streaming.timeless import given
from jaxrt.runtime.streaming.variant import Variant

_Groups = dict[Job, dict[Lane, Sequence[Any]]]
_LONG = 16
"""A step of this many pulses costs more for the whole pool than moving a few lanes out and back."""


class StreamPool(Pool):
    """A pool of streams, which agree on every size but time. See `PulsedPlan.pool`."""

    @property
    def _streams(self) -> Streams:
        streams: Streams = self.plan._runner
        return streams

    def push(self, chunks: Mapping[Lane, Any], *, last: int | None = None) -> dict[Lane, Any]:
        """`Stream.push` for each of the given lanes; the others do not advance.

        A lane's chunk is a tuple of inputs, or its only input alone. Chunks of the same length share
        their calls. If any lane's chunk is refused, no lane advances.
        """
        return briefly(self._lock, functools.partial(self._push, chunks, last))

    def close(self, lane: Lane, *, flush: bool = True) -> Any:
        """Flushes a lane, frees it, and returns the frames that it still owed.

        If its stream cannot end where it is, that raises and the lane stays open; `flush=False` drops it.
        """
        while True:
            # The flush runs on a copy, while the other lanes carry on. A push to this one starts it anew.
            moment, outputs = (before := self._rows.moment(lane)), None
            if flush:
                # Copying a large cache out of the pool is wasted where no step is left to run.
                if (job := Job.flush(moment)).stages:
                    with self._lock:
                        if self._rows.moment(lane) is not before:
                            continue
                        moment = self._rows.alone(lane)
                outputs = jax.tree.map(fetched, self._streams.run(job, moment, ()))
            with self._lock:
                if self._rows.moment(lane) is before:
                    self._rows = self._rows.without(lane)
                    return outputs

    def _compile(self, sizes: Mapping[str, int]) -> Moment:
        streams = self._streams
        lanes = [moment for moment in self._rows.lanes.values() if received(moment)]
        streams.compile({**(lanes[0].stream.variant if lanes else streams.first).sizes, **sizes})
        start = streams.start()
        complete_together(start, self.size, functools.partial(_is_shared, start.stream.variant, 1.0))
        return start

    def _push(self, chunks: Mapping[Lane, Any], last: int | None) -> dict[Lane, Any]:
        rows, streams = self._rows, self._streams
        jobs: dict[Lane, tuple[Job, Sequence[Any]]] = {}
        told: dict[Lane, Moment] = {}
        for lane, inputs in by_lane(chunks):
            moment = rows.moment(lane)
            try:
                chunk, shapes, new = streams.accept(moment, inputs)
                job = streams.job(moment, shapes, last)
                if job.variant is not moment.stream.variant:
                    if jobs:
                        other = moment.stream.variant.sizes
                        raise InputError(f"its chunk has {job.variant.sizes}, and another's {other}.")
                    rows = self._resized(job.variant)
                    new = rows.lanes[lane]._replace(inputs=new.inputs)
                if new is not moment and given(new):
                    told[lane] = new
                jobs[lane] = job, chunk if job.is_bare else job.frames(new, chunk)
            except InputError as error:
                raise blamed(lane, error) from error.__cause__
        return self._run(rows, jobs, told) if jobs else {}

    def _admit(self, moment: Moment) -> tuple[Rows, Moment]:
        rows, moment = self._rows, still_open(moment)
        if not rows.lanes:
            return rows, moment
        if received(moment):
            rows = self._resized(moment.stream.variant)
        return rows, self._streams.sized(moment, next(iter(rows.lanes.values())).stream.variant)

    def _resized(self, variant: Variant) -> Rows:
        """The lanes with the sizes of `variant`, which only empty ones can take on."""
        rows = self._rows
        if all(moment.stream.variant is variant for moment in rows.lanes.values()):
            return rows
        return Rows.of(
            {lane: self._streams.sized(rows.alone(lane), variant) for lane in rows.lanes}, self.size
        )

    def _run(
        self, rows: Rows, jobs: Mapping[Lane, tuple[Job, Sequence[Any]]], told: Mapping[Lane, Moment]
    ) -> dict[Lane, Any]:
        """Runs each lane's job on its frames. Some were `told` new inputs without a time axis."""
        lanes, results = {**rows.lanes, **told}, {}
        groups: _Groups = defaultdict(dict)
        for lane, (job, frames) in jobs.items():
            groups[job][lane], moment = frames, lanes[lane]
            lanes[lane] = job.after(
                moment, moment.inputs if job.is_bare else job.waiting(moment, frames), (), 0
            )
        rows, variant, unflatten = (
            Rows(lanes, rows.buffers, rows.seating),
            job.variant,
            job.variant.structure.unflatten,
        )
        if job.is_bare and len(groups) == 1 and not told:  # There is nothing to cut or to join.

            def take(lane: Lane, outputs: list[Any]) -> None:
                results[lane] = unflatten(outputs)

            leg = together(variant.runnable(job.stages[0].step, self.size), groups[job], self.size, take)
            return self._advance(rows, [leg], results.copy)
        pieces: dict[Lane, list[Any]] = {lane: [] for lane in jobs}

        def finish() -> dict[Lane, Any]:
            for lane, (job, _) in jobs.items():
                try:
                    results[lane] = unflatten(job.outputs(pieces[lane]))
                except InputError as error:
                    raise blamed(lane, error) from None
            return results

        def collect(lane: Lane, outputs: list[Any]) -> None:
            pieces[lane].append(outputs)

        held = {lane: given(moment) for lane, moment in told.items()}
        legs, runs = self._legs(rows, variant, HOLD, held, ignore)[0] if told else [], list[Runnable]()
        for step, inputs in _rounds(groups):
            more, programs = self._legs(rows, variant, step, inputs, collect)
            legs += more
            runs += programs
        check_room(variant, runs)
        # A call that can fail on its data must be undone.
        return self._advance(rows, legs, finish, ALL if variant.schedule.faults else 0)

    def _legs(
        self, rows: Rows, variant: Variant, step: Step, inputs: Mapping[Lane, Sequence[Any]], take: Take
    ) -> tuple[list[Leg], list[Runnable]]:
        """The calls that run one step in some lanes, and the program of each."""
        if _is_shared(variant, len(inputs) / self.size, step):
            run = variant.runnable(step, self.size)
            return [together(run, inputs, self.size, take)], [run]
        run = variant.runnable(step)
        return [apart(rows.seating, run, arrays, lane, take) for lane, arrays in inputs.items()], [run] * len(
            inputs
        )


def _rounds(groups: _Groups) -> Iterator[tuple[Step, dict[Lane, Sequence[Any]]]]:
    """Each step of some jobs, with the inputs of the lanes that have it next."""
    queues = {job: list(job.stages[::-1]) for job in groups if job.stages}
    while queues:
        # The longest steps go first, so that lanes meet again on the short ones.
        step, inputs = max((queue[-1].step for queue in queues.values()), key=lambda x: x.pulses), {}
        for job in [job for job, queue in queues.items() if queue[-1].step == step]:
            stage = queues[job].pop() if len(queues[job]) > 1 else queues.pop(job)[0]
            inputs.update({lane: job.inputs(stage, frames) for lane, frames in groups[job].items()})
        yield step, inputs


def _is_shared(variant: Variant, share: float, step: Step) -> bool:
    """Whether to run a step in the whole pool, if that `share` of the lanes needs it."""
    if step.holds:
        timeless = [x for index, x in enumerate(variant.frames(0)) if index not in variant.fed]
        return sum(map(nbytes, (*timeless, *variant.pulsed.held.values()))) <= SMALL
    return not step.flush and (step.pulses < _LONG or share > 0.5)
