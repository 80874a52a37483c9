"""A pulsed model in an artifact: its tables as JSON, and a few steps from which any other is put together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.errors import InputError
from jaxrt.graph import Graph, trace
from jaxrt.pulse.pulsed import Ending, Pulsed, Schedule, Step, Table, Timing
from jaxrt.runtime.export.module import Stored

_SIZES = (1, 16)


def stored_steps(schedule: Schedule) -> list[Step]:
    running = [Step(size) for size in _SIZES if size == 1 or size * schedule.pulse <= schedule.limit]
    timeless = [Step(0), Step(0, flush=True)] if None in schedule.outputs else []
    return [*running, Step(1, flush=True), *timeless]


def encode_stream(pulsed: Pulsed) -> dict[str, Any]:
    """The schedule, the pinned weights and the whole table of endings."""
    schedule = pulsed.schedule

    def ending(length: int) -> Any:
        try:
            return asdict(pulsed.ending(length))
        except InputError as error:
            return str(error)

    count = min(schedule.regular + 2 * schedule.pulse, schedule.limit + 1)
    endings = [ending(length) for length in range(count)]
    return {"schedule": asdict(schedule), "pinned": sorted(pulsed.pinned), "endings": endings}


def decode_stream(
    symbol: str,
    facts: Mapping[str, Any],
    modules: Mapping[Step, Stored],
    states: Mapping[str, Any],
    weights: Mapping[str, Any],
    frames: Callable[[int], list[Any]],
) -> Pulsed:
    """`frames` gives the inputs for some length of time."""
    fields: dict[str, Any] = dict(facts["schedule"], faults=tuple(facts["schedule"]["faults"]))
    for side in ("inputs", "outputs"):
        fields[side] = tuple(timing and Timing(**timing) for timing in fields[side])
    fields["optional"] = tuple(fields.get("optional", ()))
    fields["caches"] = tuple((name, Timing(**timing)) for name, timing in fields["caches"])
    schedule = Schedule(**fields)

    def graph(step: Step) -> Graph:
        fitting = (
            part for part in modules if part.flush == step.flush and _divides(part.pulses, step.pulses)
        )
        part = max(fitting, key=lambda part: part.pulses)
        module, inputs = modules[part], frames(step.pulses * schedule.pulse)
        if step.flush:
            inputs.append(jax.ShapeDtypeStruct((int(module.facts["arguments"][-1][1][0]),), jnp.int32))

        def run(*arguments: Any) -> Any:
            if step.pulses > part.pulses:
                updates, outputs = _repeated(schedule, module, step.pulses // part.pulses, *arguments)
            else:
                updates, outputs = module(*arguments)
            for index, timing in enumerate(schedule.outputs):
                if timing and step.last is not None:
                    start = max(outputs[index].shape[timing.axis] - step.last, 0)
                    outputs[index] = lax.slice_in_dim(outputs[index], start, None, 1, timing.axis)
            return updates, outputs

        return trace(run, {name: weights[name] for name in module.weights}, states, inputs)

    endings = dict(enumerate(map(_decode_ending, facts["endings"])))
    return Pulsed(symbol, schedule, states, frozenset(facts["pinned"]), endings, Table(graph))


def _decode_ending(row: Any) -> Ending | str:
    if isinstance(row, str):
        return row.partition(", ")[2]  # The stored message starts by naming its length.
    return Ending(tuple(row["lengths"]), tuple(row["outputs"]), row.get("tried", False))


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part and whole else part == whole


def _repeated(
    schedule: Schedule, module: Stored, times: int, weights: Any, state: Any, arrays: Sequence[Any]
) -> Any:
    pieces = {i: jnp.stack(jnp.split(arrays[i], times, t.axis)) for i, t in enumerate(schedule.inputs) if t}

    def once(state: Any, piece: Any) -> Any:
        updates, outputs = module(weights, state, [piece.get(i, x) for i, x in enumerate(arrays)])
        return {**state, **updates}, outputs

    state, stacked = lax.scan(once, state, pieces)
    timed = zip(stacked, schedule.outputs, strict=False)
    outputs = [jnp.concatenate(list(ys), timing.axis) if timing else ys[-1] for ys, timing in timed]
    faults = [stacked[-1].any(0)] if schedule.faults else []
    return {name: state[name] for name in module.facts["updates"]}, [*outputs, *faults]
