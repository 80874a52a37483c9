"""A stream's step as one pure graph, for `PulsedPlan.step`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.errors import InputError
from jaxrt.graph import evaluate
from jaxrt.graph import trace as trace_graph
from jaxrt.pulse.pulsed import LAPS, POSITION, Step
from jaxrt.runtime.capture.model import Trace
from jaxrt.runtime.capture.tracer import Tracer
from jaxrt.runtime.engine import Engine
from jaxrt.runtime.pure import ADDED, PureSteps
from jaxrt.runtime.state import SessionState
from jaxrt.runtime.streaming.derivatives import watched
from jaxrt.runtime.streaming.variant import Variants


class PureStream(PureSteps):
    """Takes a state that lacks optional leaves, and keeps its inputs without a time axis up to date."""

    def __init__(self, engine: Engine, variants: Variants) -> None:
        super().__init__(engine, functools.partial(_trace, variants))
        self._variants = variants

    def _entering(self, state: SessionState, arrays: Sequence[Any], sizes: Mapping[str, int]) -> SessionState:
        variant = self._variants(sizes)
        inputs = {index: x if index in variant.fed else arrays[index] for index, x in state.inputs.items()}
        return replace(state, inputs=inputs, states=variant.pulsed.completed(state.states))


def _trace(variants: Variants, sizes: Mapping[str, int]) -> Trace:
    variant = variants(sizes)
    pulses, rest = divmod(sizes[variant.symbol], variant.schedule.pulse)
    if rest or not pulses:
        raise InputError(
            f"step takes whole pulses of {variant.schedule.pulse}, not {sizes[variant.symbol]} frames."
        )
    trace, schedule, model = variant.trace(Step(pulses), whole=True), variant.schedule, variant.engine.model

    def step(weights: Any, state: Any, inputs: Any) -> Any:
        if isinstance(model, Tracer):
            weights, state, inputs = watched((weights, state, inputs), model.trace(model.example).graph)
        updates, outputs = evaluate(trace.graph, weights, state, inputs)
        # A pure function cannot raise, so what a stream would refuse comes out as NaN.
        last = schedule.counters(schedule.limit // schedule.pulse)
        broken = updates[ADDED + POSITION] > last[POSITION]
        if schedule.lap:
            laps = updates[ADDED + LAPS]
            broken = (laps > last[LAPS]) | (broken & (laps == last[LAPS]))
        broken |= state[ADDED + "ended"] | (state[ADDED + "fingerprint"] != variant.fingerprint)
        if schedule.faults:
            broken |= outputs.pop().any()
        return updates, [jnp.where(broken, _spoiled(y.dtype), y) for y in outputs]

    flags = {ADDED + "ended": np.False_, ADDED + "fingerprint": variant.fingerprint}
    graph = trace.graph
    return Trace(
        trace_graph(step, graph.weights, {**graph.state, **flags}, graph.inputs, flat=False), trace.structure
    )


def _spoiled(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.asarray(jnp.nan, dtype)
    return jnp.asarray(np.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else False, dtype)
