"""Whole sequences through a stream, a chunk at a time."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrt.cli.io.outputs import Named, joined, named
from jaxrt.cli.plans.bundled import Bundled, Timings
from jaxrt.cli.plans.subject import arguments_for, sizes_of
from jaxrt.pulse.pulsed import Schedule
from jaxrt.runtime import PulsedPlan
from jaxrt.runtime.placement import to_host
from jaxrt.runtime.streaming.job import crop


class Streamed(NamedTuple):
    """`seconds` and `length`, in units of the time symbol, cover the pushes that compiled nothing."""

    outputs: Named
    seconds: list[float]
    """Of each push, from NumPy inputs to NumPy outputs."""
    length: int


def stream_in_chunks(
    pulsed: PulsedPlan, arrays: Sequence[Any], chunks: Sequence[int], names: Sequence[str] | None
) -> Streamed:
    """Pushes chunks of these lengths, over and over, and then flushes. `names` are the outputs'."""
    stream, pieces, seconds, timed = pulsed.session(), [], [], 0
    for frames, part in _pushes(pulsed.schedule, arrays, chunks, sizes_of(pulsed, arrays)[pulsed.symbol]):
        arguments = arguments_for(pulsed, part)
        compilations, start = pulsed.compilations, time.perf_counter()
        outputs = jax.tree.map(to_host, stream.push(*arguments))
        elapsed = time.perf_counter() - start
        if pulsed.compilations == compilations:
            seconds.append(elapsed)
            timed += frames
        pieces.append(named(outputs, names))
    return Streamed(joined(pulsed.schedule.outputs, [*pieces, named(stream.flush(), names)]), seconds, timed)


def stream_bundle(bundled: Bundled, arrays: Sequence[Any], chunk: int, length: int) -> Streamed:
    """Pushes `length` of the time symbol in equal chunks, and then flushes."""
    stream, pieces, seconds = bundled.session(), [], []
    for _, part in _pushes(bundled.schedule, arrays, [chunk], length):
        arguments, start = bundled.arguments(part), time.perf_counter()
        outputs = stream.push(*arguments)
        seconds.append(time.perf_counter() - start)
        pieces.append(named(outputs, bundled.outputs))
    pieces.append(named(stream.flush(), bundled.outputs))
    return Streamed(joined(bundled.schedule.outputs, pieces), seconds, length)


def rehearse(pulsed: PulsedPlan, arrays: Sequence[Any], chunk: int) -> None:
    """Makes ready just the programs that these chunks run, where `compile` would make every one."""
    schedule, length = pulsed.schedule, sizes_of(pulsed, arrays)[pulsed.symbol]
    delay = max((-(timing.offset // timing.rate) for timing in schedule.outputs if timing), default=0)
    # Once the delay has passed, the pushes repeat with this period, until a shorter one ends them.
    period = math.lcm(chunk, schedule.pulse)
    least = max(delay, 0) * schedule.pulse + period
    with pulsed.session() as stream:
        for _, part in _pushes(schedule, arrays, [chunk], min(length, least + (length - least) % period)):
            jax.block_until_ready(stream.push(*arguments_for(pulsed, part)))


def _pushes(
    schedule: Schedule | Timings, arrays: Sequence[Any], chunks: Sequence[int], length: int
) -> Iterator[tuple[int, Any]]:
    """The length and the flat inputs of each push, for the first `length` frames."""
    at = 0
    for chunk in itertools.cycle(chunks):
        end = min(at + chunk, length)
        # An input without a time axis comes once, and is then `None`.
        given = [x if timing or not at else None for x, timing in zip(arrays, schedule.inputs, strict=True)]
        part = [
            crop(x, t.axis, at * t.rate // schedule.pulse, end * t.rate // schedule.pulse) if t else x
            for x, t in zip(given, schedule.inputs, strict=True)
        ]
        yield end - at, part
        if (at := end) == length:
            return
