"""Compiles all that a stream can come to need, and runs it once, so that no later call is held up."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrt.errors import InputError
from jaxrt.graph.describe import describe
from jaxrt.pulse.pulsed import HOLD, Step
from jaxrt.runtime.compile.memory import AMPLE
from jaxrt.runtime.compile.packing import Buffers
from jaxrt.runtime.compile.relay import copied, ignore
from jaxrt.runtime.moment import ALL, Moment
from jaxrt.runtime.rows import Lane, Rows, stacking, together
from jaxrt.runtime.streaming.job import Job
from jaxrt.runtime.streaming.variant import LADDER, Variant
from jaxrt.tensor.keys import is_key

_WORTH_SKIPPING = 0.1
"""The share of a step's work that `last=` must save to earn programs of its own."""


def every_step(variant: Variant) -> dict[Step, list[Any]]:
    """Each step that a push or a flush can take, with inputs for it."""
    schedule, sizes = variant.schedule, variant.sizes
    lengths = [0, *(size * schedule.pulse for size in LADDER if size * schedule.pulse <= schedule.limit)]
    jobs = [Job(variant, sizes, 0, 0, length, last) for length in lengths for last in (None, 0, 1)]
    for length in schedule.tabled:
        with contextlib.suppress(InputError):
            jobs.append(Job.ending_at(variant, sizes, length))
    found = {stage.step: (job, stage) for job in jobs for stage in job.stages}

    def inputs(pulses: int, timed: bool) -> list[Any]:
        structs = enumerate(variant.frames(pulses * schedule.pulse))
        return [_zeros(struct) for index, struct in structs if timed == (index in variant.fed)]

    steps = {step: list(job.inputs(stage, inputs(step.pulses, True))) for step, (job, stage) in found.items()}
    return steps | ({HOLD: inputs(0, False)} if None in schedule.inputs else {})


def is_worth_skipping(variant: Variant) -> bool:
    full, bare = (describe(variant.trace(Step(LADDER[1], last)).graph).flops for last in (None, 0))
    return bare < (1 - _WORTH_SKIPPING) * full


def complete_alone(start: Moment) -> None:
    """For lone streams. `start` is an empty one."""
    variant = start.stream.variant
    state = [copied(start.buffers, ALL)]
    for step, inputs in every_step(variant).items():
        run = variant.complete[step, None] = variant.runnable(step)
        _rehearse(run.call, run.program.compiled.room, inputs, state)
    gc.collect()  # Compiling leaves so much garbage that a full collection would soon fall on a push.


def complete_together(start: Moment, size: int, shares: Callable[[Step], bool]) -> None:
    """For a pool of `size` lanes, which runs a step in all of them at once if it `shares` it."""
    variant, lane = start.stream.variant, Lane(0)
    state = [copied(Rows.of({lane: start}, size).buffers, ALL)]
    for step, inputs in every_step(variant).items():
        if shares(step):
            run = variant.complete[step, size] = variant.runnable(step, size)
            for array in inputs:
                stacking(size, array, variant.engine.placement.whole)
            call, stacked, _ = together(run, {lane: inputs}, size, ignore)
            _rehearse(call, run.program.compiled.room, stacked, state)
    gc.collect()


def _rehearse(call: Callable[..., Any], room: int, inputs: Any, state: list[Buffers]) -> None:
    """A program's first call sets up much that later ones reuse. Beside a huge call, that is nothing."""
    if room < AMPLE:
        call(inputs, jax.block_until_ready, state.pop(), 0, lambda buffers, _: state.append(buffers))


def _zeros(struct: jax.ShapeDtypeStruct) -> Any:
    if is_key(struct):
        return jax.random.split(jax.random.key(0, dtype=struct.dtype), struct.shape)
    return np.zeros(struct.shape, struct.dtype)
