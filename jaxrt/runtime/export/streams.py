"""A pulsed model in an artifact: its tables as JSON, and a few steps from which any other is put together."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.errors import InputError
from jaxrt.graph import Graph, trace
from jaxrt.pulse.pulsed import HOLD, Ending, Meaning, Pulsed, Schedule, Step, Table, Timing
from jaxrt.runtime.export.encoding import decode_dtype, encode_dtype
from jaxrt.runtime.export.module import Stored
from jaxrt.tensor.keys import is_key, unwrap_key, wrap_key

_SIZES = (1, 16)


def stored_steps(schedule: Schedule) -> list[Step]:
    running = [Step(size) for size in _SIZES if size == 1 or size * schedule.pulse <= schedule.limit]
    timeless = [Step(0), Step(0, flush=True)] if None in schedule.outputs else []
    return [*running, Step(1, flush=True), *timeless, *([HOLD] if None in schedule.inputs else [])]


def encode_stream(pulsed: Pulsed) -> dict[str, Any]:
    """The schedule, the pinned weights, the whole table of endings, and the types of what is held."""
    schedule = pulsed.schedule

    def ending(length: int) -> Any:
        try:
            return asdict(pulsed.ending(length))
        except InputError as error:
            return str(error)

    endings = [ending(length) for length in schedule.tabled]
    held = {name: [encode_dtype(x.dtype), list(x.shape)] for name, x in pulsed.held.items()}
    return {"schedule": asdict(schedule), "pinned": sorted(pulsed.pinned), "endings": endings, "held": held}


def decode_stream(
    symbol: str,
    facts: Mapping[str, Any],
    modules: Mapping[Step, Stored],
    states: Mapping[str, Any],
    weights: Mapping[str, Any],
    frames: Callable[[int], list[Any]],
) -> Pulsed:
    """`frames` gives the inputs for some length of time."""
    schedule = _decode_schedule(facts["schedule"])
    timeless = {f"held.{i}": x for i, x in enumerate(frames(1)) if not schedule.inputs[i]}
    if "held" in facts:
        held = {name: jax.ShapeDtypeStruct(s, decode_dtype(d)) for name, (d, s) in facts["held"].items()}
    else:  # Before version 3, every step took those inputs themselves.
        held = {name: jax.eval_shape(unwrap_key, x) for name, x in timeless.items()}

    def call(module: Stored, weights: Any, state: Any, inputs: Sequence[Any]) -> Any:
        inputs = list(inputs)
        for name, like in () if "held" in facts else timeless.items():
            array = wrap_key(state[name], like.dtype) if is_key(like) else state[name]
            inputs.insert(int(name.removeprefix("held.")), array)
        return module(weights, state, inputs)

    def keep(_: Any, state: Any, inputs: Sequence[Any]) -> Any:
        return dict(zip(held, map(unwrap_key, inputs), strict=True)), []

    def graph(step: Step) -> Graph:
        if step.holds:
            hold, names = (modules[HOLD], modules[HOLD].weights) if "held" in facts else (keep, [])
            return trace(hold, {n: weights[n] for n in names}, {**states, **held}, list(timeless.values()))
        fitting = (
            part
            for part in modules
            if (part.flush, part.holds) == (step.flush, False) and _divides(part.pulses, step.pulses)
        )
        part = max(fitting, key=lambda part: part.pulses)
        module, once = modules[part], functools.partial(call, modules[part])
        inputs = list(itertools.compress(frames(step.pulses * schedule.pulse), schedule.inputs))
        if step.flush:
            inputs.append(jax.ShapeDtypeStruct((int(module.facts["arguments"][-1][1][0]),), jnp.int32))

        def run(*arguments: Any) -> Any:
            if step.pulses > part.pulses:
                updates, outputs = _repeated(
                    schedule, once, module.facts["updates"], step.pulses // part.pulses, *arguments
                )
            else:
                updates, outputs = once(*arguments)
            for index, timing in enumerate(schedule.outputs):
                if timing and step.last is not None:
                    start = max(outputs[index].shape[timing.axis] - step.last, 0)
                    outputs[index] = lax.slice_in_dim(outputs[index], start, None, 1, timing.axis)
            return updates, outputs

        return trace(run, {name: weights[name] for name in module.weights}, {**states, **held}, inputs)

    endings = dict(enumerate(map(_decode_ending, facts["endings"])))
    return Pulsed(symbol, schedule, states, frozenset(facts["pinned"]), endings, Table(graph), held=held)


def _decode_schedule(facts: Mapping[str, Any]) -> Schedule:
    fields: dict[str, Any] = dict(facts, faults=tuple(facts["faults"]))
    for side in ("inputs", "outputs"):
        fields[side] = tuple(timing and Timing(**timing) for timing in fields[side])
    fields["caches"] = tuple((name, Timing(**timing)) for name, timing in fields["caches"])
    fields["optional"] = tuple(fields.get("optional", ()))
    fields["meanings"] = tuple(
        Meaning(n, tuple(shape), *rest) for n, shape, *rest in fields.get("meanings", ())
    )
    return Schedule(**fields)


def _decode_ending(row: Any) -> Ending | str:
    if isinstance(row, str):
        return row.partition(", ")[2]  # The stored message starts by naming its length.
    return Ending(tuple(row["lengths"]), tuple(row["outputs"]), row.get("tried", False))


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part and whole else part == whole


def _repeated(
    schedule: Schedule,
    step: Callable[..., Any],
    written: Sequence[str],
    times: int,
    weights: Any,
    state: Any,
    arrays: Sequence[Any],
) -> Any:
    timings = enumerate(filter(None, schedule.inputs))
    pieces = {i: jnp.stack(jnp.split(arrays[i], times, timing.axis)) for i, timing in timings}

    def once(changing: Any, piece: Any) -> Any:
        return step(weights, {**state, **changing}, [piece.get(i, x) for i, x in enumerate(arrays)])

    updates, stacked = lax.scan(once, {name: state[name] for name in written}, pieces)
    timed = zip(stacked, schedule.outputs, strict=False)
    outputs = [jnp.concatenate(list(ys), timing.axis) if timing else ys[-1] for ys, timing in timed]
    faults = [stacked[-1].any(0)] if schedule.faults else []
    return updates, [*outputs, *faults]
