"""A pool of streams, each at its own position."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrt.errors import InputError
from jaxrt.runtime.moment import EMPTY, Moment
from jaxrt.runtime.pool import Lane, Pool, blamed, by_lane
from jaxrt.runtime.program import Runnable
from jaxrt.runtime.streaming.job import Job, Place, received
from jaxrt.runtime.streaming.runner import Chunk, Streams, is_direct, still_open
from jaxrt.runtime.streaming.variant import Step, Variant

_LONG = 16
"""A step of this many pulses costs more for the whole pool than moving a few lanes out and back."""


class _Call(NamedTuple):
    """A step for some lanes, together or each `alone`. `due` has the rest of each one's `Job.steps`."""

    step: Step
    run: Runnable
    alone: bool
    due: Mapping[Lane, tuple[list[Any], int, int]]


class StreamPool(Pool):
    """A pool of streams, which agree on every size but time. See `PulsedPlan.pool`."""

    @property
    def _streams(self) -> Streams:
        streams: Streams = self.plan._streams
        return streams

    def push(self, chunks: Mapping[Lane, Any], *, last: int | None = None) -> dict[Lane, Any]:
        """`Stream.push` for each of the given lanes; the others do not advance.

        A lane's chunk is a tuple of inputs, or its only input alone. Chunks of the same length share
        their calls. If any lane's chunk is refused, no lane advances.
        """
        with self._lock:
            given: dict[Lane, tuple[list[Any], Chunk]] = {}
            known: dict[Any, Chunk] = {}
            direct = True
            for lane, inputs in by_lane(chunks):
                arrays, shapes = self._inputs(lane, inputs)
                try:
                    chunk = known.get(shapes) or known.setdefault(shapes, self._streams.chunk(shapes))
                except InputError as error:
                    raise blamed(lane, error) from error.__cause__
                given[lane] = arrays, chunk
                direct = direct and is_direct(self._lanes[lane], chunk, last)
            if direct and len(known) == 1:
                return self._one_step(given, chunk)
            return self._jobs(given, last) if given else {}

    def close(self, lane: Lane, *, flush: bool = True) -> Any:
        """Flushes a lane, frees it, and returns the frames that it still owed.

        If its stream cannot end where it is, that raises and the lane stays open; `flush=False` drops it.
        """
        with self._lock:
            moment, outputs = self._moment(lane), None
            if flush:
                # Copying a large cache out of the pool is wasted where no step is left to run.
                if next((job := Job.flush(moment)).steps(), None):
                    job = Job.flush(self._alone(lane))
                outputs = jax.tree.map(np.asarray, self._streams.finish(job, moment.sizes)[1])
            del self._lanes[lane]
            return outputs

    def _admit(self, moment: Moment) -> Moment:
        if not self._lanes:
            return still_open(moment)
        if received(moment):
            self._resize(moment.stream.variant)
        return self._streams.sized(still_open(moment), next(iter(self._lanes.values())).stream.variant)

    def _resize(self, variant: Variant) -> None:
        """Gives every lane the sizes of `variant`, which only empty ones can take on."""
        if any(moment.stream.variant is not variant for moment in self._lanes.values()):
            moments = {lane: self._streams.sized(self._alone(lane), variant) for lane in self._lanes}
            self._lanes = {}
            for lane, moment in moments.items():
                self._seat(lane, moment)

    def _one_step(self, given: Mapping[Lane, tuple[list[Any], Chunk]], chunk: Chunk) -> dict[Lane, Any]:
        variant, step, results = chunk.variant, chunk.step, {}
        assert step is not None
        outputs = self._call(variant.runnable(step, self.size), {lane: x for lane, (x, _) in given.items()})
        for lane in given:
            old = self._lanes[lane]
            place = Place(variant, old.stream.pulses + step.pulses)
            self._lanes[lane] = Moment(old.layout, (), 0, old.turns + 1, chunk.sizes, EMPTY, EMPTY, place)
            results[lane] = variant.structure.unflatten([output[lane.row] for output in outputs])
        return results

    def _jobs(self, given: Mapping[Lane, tuple[list[Any], Chunk]], last: int | None) -> dict[Lane, Any]:
        variant = next(iter(given.values()))[1].variant
        jobs: dict[Lane, Job] = {}
        for lane, (arrays, chunk) in given.items():
            try:
                if chunk.variant is not variant:
                    raise InputError(f"its chunk has {chunk.variant.sizes}, and another's {variant.sizes}.")
                if not jobs:
                    self._resize(variant)
                jobs[lane] = self._streams.job(self._lanes[lane], arrays, chunk, last)
            except InputError as error:
                raise blamed(lane, error) from None
        # Everything is compiled first, so that a failure or an interrupt there loses nothing.
        calls = list(self._calls(variant, jobs))
        # A call that can fail on its data must be undone. After any other failure the lanes may be out of
        # step with their buffers, which are then dropped.
        risky = bool(variant.schedule.faults)
        before, lanes = jax.tree.map(jax.numpy.copy, self._buffers) if risky else None, dict(self._lanes)
        try:
            for call in calls:
                self._run(call, jobs)
        except BaseException:
            if before is None:
                for buffer in self._buffers:
                    buffer.delete()
            self._buffers, self._lanes = before or self._buffers, lanes
            raise
        for lane, job in jobs.items():
            self._lanes[lane] = job.after(given[lane][1].sizes)
        return {lane: variant.structure.unflatten(job.outputs()) for lane, job in jobs.items()}

    def _calls(self, variant: Variant, jobs: Mapping[Lane, Job]) -> Iterator[_Call]:
        queues = {lane: list(job.steps())[::-1] for lane, job in jobs.items()}
        while waiting := [lane for lane, queue in queues.items() if queue]:
            # The longest steps go first, so that lanes meet again on the short ones.
            step: Step = max((queues[lane][-1][0] for lane in waiting), key=lambda step: step.pulses)
            due = {lane: queues[lane].pop()[1:] for lane in waiting if queues[lane][-1][0] == step}
            alone = step.pulses >= _LONG and 2 * len(due) <= self.size
            yield _Call(step, variant.runnable(step, None if alone else self.size), alone, due)

    def _run(self, call: _Call, jobs: Mapping[Lane, Job]) -> None:
        inputs = {lane: arrays for lane, (arrays, _, _) in call.due.items()}
        if call.alone:
            results = {lane: self._step_alone(call.run, lane, inputs[lane]) for lane in inputs}
        else:
            outputs = self._call(call.run, inputs)
            results = {lane: [output[lane.row] for output in outputs] for lane in inputs}
        for lane, (_, first, used) in call.due.items():
            try:
                jobs[lane].record(call.step, first, used, results[lane])
            except InputError as error:
                raise blamed(lane, error) from None

    def _step_alone(self, run: Runnable, lane: Lane, inputs: list[Any]) -> list[Any]:
        moment = self._alone(lane)
        buffers, _, outputs = run(moment.buffers, inputs, 0)
        self._seat(lane, moment._replace(buffers=buffers))
        return [np.asarray(output) for output in outputs]
