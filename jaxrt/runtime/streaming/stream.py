"""Streams: sessions that take a sequence in chunks."""

from typing import Any

import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.pulse.pulsed import UNKEPT
from jaxrt.runtime.pure import ADDED
from jaxrt.runtime.session import BaseSession
from jaxrt.runtime.streaming.job import Job, crop, received
from jaxrt.runtime.streaming.runner import Streams, still_open
from jaxrt.runtime.streaming.stale import cleaned
from jaxrt.runtime.streaming.variant import LADDER


class Stream(BaseSession):
    """Whatever the chunks, the outputs of `push` and `flush`, joined, equal the model on the whole."""

    _runner: Streams

    @property
    def frames(self) -> int:
        """How many frames have been pushed, until the stream is flushed."""
        return received(self._now())

    def push(self, *chunks: Any, last: int | None = None) -> Any:
        """Takes any number of frames, and returns the output frames that are now final.

        For an input without a time axis, `None` means as before. With `last`, only that many of the
        newest output frames are returned, and the work that only the others need is skipped.
        """
        with self._lock:
            return self._runner.push(self._moment or self._now(), chunks, last, self._keep)

    def flush(self) -> Any:
        """Ends the stream, and returns the output frames that are still owed."""
        with self._lock:
            moment = still_open(self._intact())
            return self._runner.run(Job.flush(moment), moment, (), self._keep)

    def truncate(self, frames: int) -> None:
        """Rolls the stream back to its first `frames` frames. Its only state must be attention caches."""
        with self._lock:
            moment = still_open(self._intact())
            schedule, held = moment.stream.variant.schedule, received(moment)
            if not schedule.rewinds:
                raise Error(
                    "this stream has state that cannot be rolled back, such as a delay buffer or a "
                    "recurrence. freeze() it where you may want to return, and unfreeze() that."
                )
            if not isinstance(frames, int | np.integer) or not 0 <= frames <= held:
                raise InputError(f"the stream has {held} frames, so it cannot be cut back to {frames!r}.")
            pulses, rest = divmod(int(frames), schedule.pulse)
            if rest and pulses < moment.stream.pulses:
                raise InputError(
                    f"{frames} frames is inside a pulse of {schedule.pulse} that has already run. "
                    f"Truncate to {pulses * schedule.pulse}, and push the rest again."
                )
            inputs = {}
            for index, data in moment.inputs.items():
                if (timing := schedule.inputs[index]) is None:
                    inputs[index] = data
                elif rest:
                    inputs[index] = crop(data, timing.axis, 0, rest * timing.rate // schedule.pulse)
            packing, place = moment.packing, moment.stream._replace(pulses=pulses)
            leaves = packing.unpack(moment.buffers)
            leaves |= cleaned(leaves, schedule, packing.placement, pulses, moment.stream.pulses + LADDER[-1])
            leaves |= {ADDED + name: np.int32(count) for name, count in schedule.counters(pulses).items()}
            if UNKEPT in schedule.optional and pulses < moment.stream.pulses:
                leaves[ADDED + UNKEPT] = unkept = schedule.unkept(pulses)
                place = place._replace(kept_from=pulses + int(unkept))
            buffers = packing.pack(leaves)
            self._moment = moment._replace(buffers=buffers, inputs=inputs, stream=place)
