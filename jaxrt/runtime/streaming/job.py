"""One push or flush: how its frames are cut into steps, and how their outputs are joined.

It is all arithmetic on the host, and is the same for a lone stream and for a lane of a pool.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrt.errors import InputError
from jaxrt.pulse.pulsed import POSITION, UNKEPT, Ending, Step, Timing
from jaxrt.runtime.compile.packing import Buffers
from jaxrt.runtime.compile.program import Runnable
from jaxrt.runtime.moment import EMPTY, Moment, moment_of
from jaxrt.runtime.placement import fetched
from jaxrt.runtime.streaming.variant import Variant


class Progress(NamedTuple):
    """How far a stream has come. The frames of an unfinished pulse wait in `Moment.inputs`."""

    variant: Variant
    pulses: int = 0
    ended: bool = False
    kept_from: int = 0
    """The pulse from which it has the last frames that ending inside a pulse takes. See `UNKEPT`."""


progress_of: Callable[[tuple[Variant, int, bool, int]], Progress] = functools.partial(tuple.__new__, Progress)
"""As `moment_of`."""


class Stage(NamedTuple):
    """One step of a job. It comes after `done` of the job's pulses, and `used` of its own are real."""

    step: Step
    done: int
    used: int


class Job:
    """The steps that take a stream at pulse `start` through `length` more frames, or to its `ending`.

    `held` frames were waiting for a whole pulse. A job holds no data, so streams and lanes can share it.
    """

    def __init__(
        self,
        variant: Variant,
        sizes: Mapping[str, int],
        start: int,
        held: int,
        length: int,
        last: int | None = None,
        ending: Ending | None = None,
    ) -> None:
        self.variant, self.sizes, self.length = variant, sizes, length
        self._start, self._last, self.ending = start, last, ending
        schedule = variant.schedule
        self._pulses, rest = divmod(held + length, schedule.pulse)
        self.stages = tuple(self._cut())
        reach = max((done + step.pulses for step, done, _ in self.stages), default=0)
        self.latest = (schedule.limit - max(held + length, reach * schedule.pulse)) // schedule.pulse
        """A job that starts once the stream is warm is also the job for every later start, up to this."""
        self.is_bare = (
            self.stages == (Stage(Step(self._pulses), 0, self._pulses),)
            and not (held or rest or schedule.faults)
            and self._pulses > 0
            and start >= variant.warm
            and (last is None or all(timing.rate * self._pulses <= last for timing in variant.timed))
        )
        """Whether one step takes the chunk as it is, and gives the outputs as they are wanted."""
        self.bare_run: Runnable | None = None
        self._siblings: dict[int, Job] = {}
        if self._leaves_an_output_empty():
            _ = variant.nothing  # It takes a trace, which must not be left to fail after the steps.

    @classmethod
    def flush(cls, moment: Moment) -> "Job":
        variant, length = moment.stream.variant, received(moment)
        schedule = variant.schedule
        if len(variant.timed) < len(schedule.outputs) and not moment.inputs and None in schedule.inputs:
            raise InputError("the stream has never been given its inputs. Push before you flush.")
        if length % schedule.pulse and (short := moment.stream.kept_from - moment.stream.pulses) > 0:
            raise InputError(
                "this stream was truncated, or saved by an earlier jaxrt, and so lacks the frames with which "
                f"the model fills a last stride. Push {short * schedule.pulse} more frames first, or pad it "
                f"to a multiple of {schedule.pulse}."
            )
        return cls.ending_at(variant, moment.sizes, length)

    @classmethod
    def ending_at(cls, variant: Variant, sizes: Mapping[str, int], length: int) -> "Job":
        schedule = variant.schedule
        timeless, start = len(variant.timed) < len(schedule.outputs), length // schedule.pulse
        try:
            ending = variant.pulsed.ending(length)
        except InputError:
            if length or timeless:
                raise
            ending = Ending((), (0,) * len(schedule.outputs))  # No frames in, so none out.
        if lapped := start - schedule.counters(start)[POSITION]:
            ending = replace(ending, lengths=variant.pulsed.ending(length - lapped * schedule.pulse).lengths)
        needed = [
            -((timing.offset - total) // timing.rate)
            for timing, total in zip(schedule.outputs, ending.outputs, strict=True)
            if timing and total
        ]
        needed.append(-(-length // schedule.pulse) if timeless else 0)
        return cls(variant, sizes, start, 0, max(0, max(needed) - start) * schedule.pulse, ending=ending)

    def holding(self, held: int) -> "Job":
        """The same job for a stream in which some frames wait."""
        # Only the count of whole pulses matters, so the most frames that give it stand for all.
        pulse = self.variant.schedule.pulse
        most = min(held + pulse - (held + self.length) % pulse, pulse) - 1
        if most not in self._siblings:
            self._siblings[most] = Job(self.variant, self.sizes, self._start, most, self.length, self._last)
        return self._siblings[most]

    def frames(self, moment: Moment, chunk: Sequence[Any]) -> Sequence[Any]:
        """What was waiting of each input with a time axis, and then the chunk's, which a flush lacks."""
        fed, waiting = self.variant.fed, moment.inputs
        if self.ending:
            empty = self.variant.frames(0)
            return [waiting[i] if i in waiting else np.zeros(empty[i].shape, empty[i].dtype) for i in fed]
        if any(isinstance(array, jax.core.Tracer) for array in chunk):
            raise InputError("a stream cannot run under jit, vmap or grad. Use plan.step there.")
        return [
            np.concatenate([waiting[index], array], timing.axis) if index in waiting else array
            for array, (index, timing) in zip(chunk, fed.items(), strict=True)
        ]

    def inputs(self, stage: Stage, frames: Sequence[Any]) -> Sequence[Any]:
        """What the program of one stage takes."""
        inputs = [
            self._window(x, timing, stage)
            for x, timing in zip(frames, self.variant.fed.values(), strict=True)
        ]
        if self.ending:
            inputs.append(np.array(self.ending.lengths, np.int32))
        if stage.step.padded:
            inputs.append(np.int32(stage.used))
        return inputs

    def outputs(self, results: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """The flat outputs, from the results of all stages. Raises if one of those reports a fault."""
        schedule = self.variant.schedule
        for stage, result in zip(self.stages, results, strict=True):
            if schedule.faults and stage.step.pulses and (happened := fetched(result[-1])).any():
                raise InputError(schedule.faults[happened.argmax()])
        return [
            self._joined(index, timing, [result[index] for result in results])
            if timing
            else results[-1][index]
            for index, timing in enumerate(schedule.outputs)
        ]

    def waiting(self, moment: Moment, frames: Sequence[Any]) -> Mapping[int, Any]:
        """What stays in the stream for its next job: the rest of a pulse, and the inputs without time."""
        fed = self.variant.fed
        waiting = {index: array for index, array in moment.inputs.items() if index not in fed}
        for array, (index, timing) in zip(frames, fed.items(), strict=True):
            if not self.ending and (count := array.shape[timing.axis]) > self._pulses * timing.rate:
                waiting[index] = np.array(crop(array, timing.axis, self._pulses * timing.rate, count))
        return waiting

    def after(self, moment: Moment, waiting: Mapping[int, Any], buffers: Buffers, shared: int) -> Moment:
        """Where a stream stands once the job is done."""
        _, pulses, _, kept_from = moment.stream
        place = progress_of((self.variant, pulses + self._pulses, self.ending is not None, kept_from))
        return moment_of(
            (moment.packing, buffers, shared, moment.turns + 1, self.sizes, waiting, EMPTY, place)
        )

    def _joined(self, index: int, timing: Timing, outputs: Sequence[Any]) -> Any:
        pieces = []
        for (step, done, used), output in zip(self.stages, outputs, strict=True):
            first = (self._start + done) * timing.rate + timing.offset
            begin = first + step.pulses * timing.rate - output.shape[timing.axis]
            stop = first + used * timing.rate
            if self.ending:
                stop = min(stop, self.ending.outputs[index] or 0)
            if stop > max(begin, 0):
                pieces.append(crop(output, timing.axis, max(-begin, 0), stop - begin))
        if not pieces:
            return self.variant.nothing[index]
        whole = np.concatenate([*map(fetched, pieces)], timing.axis) if pieces[1:] else pieces[0]
        count = whole.shape[timing.axis]
        return whole if self._last is None else crop(whole, timing.axis, max(count - self._last, 0), count)

    def _leaves_an_output_empty(self) -> bool:
        for index, timing in enumerate(self.variant.schedule.outputs):
            if timing:
                begin = self._start * timing.rate + timing.offset
                stop = begin + self._pulses * timing.rate
                if self.ending:
                    stop = min(stop, self.ending.outputs[index] or 0)
                if stop <= max(begin, 0) or self._last == 0:
                    return True
        return False

    def _cut(self) -> Iterator[Stage]:
        variant, flush, left = self.variant, self.ending is not None, self._pulses
        schedule = variant.schedule
        timeless = len(variant.timed) < len(schedule.outputs)
        if not left and timeless:
            yield Stage(Step(0, None, flush), 0, 0)
        # Where rolling back is free, one large step with some filler beats several small ones.
        pads = schedule.rewinds and not (flush or timeless or schedule.faults or UNKEPT in schedule.optional)
        room = schedule.limit // schedule.pulse - self._start
        rate = min((timing.rate for timing in variant.timed), default=1)
        skips = self._last is not None and variant.skips
        wanted = min(left, -(-(self._last or 0) // rate)) if skips else left
        # Only the last frame alone has steps of its own, so that all steps can be compiled ahead of time.
        is_one = skips and self._last == 1
        while left:
            # With `last`, the pulses whose outputs are unwanted go first, and skip that work.
            span = (
                left - wanted if pads and left > wanted and not (is_one and left in variant.ladder) else left
            )
            size = max(size for size in variant.ladder if size <= span)
            if pads and size < span:
                size = next((larger for larger in variant.ladder if span <= larger <= room), size)
            used = min(size, span)
            last = None
            if size > 1 and skips and left - used >= wanted:
                last = 0
            elif size > 1 and is_one and left == size == used:
                last = 1
            yield Stage(Step(size, last, flush, pads and size > 1 and not last), self._pulses - left, used)
            left, room = left - used, room - used

    def _window(self, array: Any, timing: Timing, stage: Stage) -> Any:
        (step, done, used), axis, rate = stage, timing.axis, timing.rate
        count = array.shape[axis]
        window = crop(array, axis, min(done * rate, count), min((done + used) * rate, count))
        if missing := step.pulses * rate - window.shape[axis]:
            padding = [(0, missing if index == axis else 0) for index in range(array.ndim)]
            # Filler that stays in a cache must be data that the model turns into finite numbers.
            window = np.pad(window, padding) if self.ending else np.pad(window, padding, "edge")
        return window


def received(moment: Moment) -> int:
    """How much of the time symbol a stream has been given."""
    schedule = moment.stream.variant.schedule
    length: int = moment.stream.pulses * schedule.pulse
    for index, array in moment.inputs.items():
        if timing := schedule.inputs[index]:
            return length + int(array.shape[timing.axis] * schedule.pulse // timing.rate)
    return length


def crop(array: Any, axis: int, start: int, stop: int) -> Any:
    """A range of frames. It is cut on the host, since on a device each length would be compiled."""
    if start == 0 and stop == array.shape[axis]:
        return array
    return fetched(array)[(slice(None),) * axis + (slice(start, stop),)]
