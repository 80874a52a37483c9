"""The contract that every test model goes through: whatever the chunks, a stream equals the whole call."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrt
from jaxrt.graph import evaluate, trace
from jaxrt.pulse import Step, Table
from jaxrt.pulse.convert import pulse

WIDTH = 4


def weight(*shape, seed=0):
    """A fixed array with no zeros, since zero biases hide padding mistakes."""
    rng = np.random.default_rng([seed, *shape])
    return (rng.normal(0, 0.4, shape) + 0.1).astype(np.float32)


@dataclass(frozen=True)
class Model:
    """A function of arrays with time on `axis`. `delay` is the most look-ahead that it may have."""

    fn: Any
    specs: tuple[str, ...] = (f"f32[2,T,{WIDTH}]",)
    pulse: int = 1
    capacity: int | None = None
    delay: int = 0
    lengths: tuple[int, ...] = (23,)
    axis: int = 1

    def plan(self):
        return jaxrt.Plan(self.fn, *self.specs).pulse("T", self.pulse, capacity=self.capacity)

    def inputs(self, length):
        rng, arrays = np.random.default_rng(length), []
        for spec in self.specs:
            dtype, dims = spec.rstrip("]").split("[")
            shape = [length if dim == "T" else int(dim) for dim in dims.split(",")]
            if dtype == "f32":
                arrays.append(rng.standard_normal(shape, np.float32))
            elif dtype == "i32":
                arrays.append(rng.integers(1, 10, shape, np.int32))
            else:
                arrays.append((rng.random(shape) < 0.7) | (np.arange(length) == 0))
        return arrays


def catalogue():
    """A table of models, and the decorator that adds a function to it."""
    models = {}

    def model(*specs, **options):
        def add(fn):
            models[fn.__name__] = Model(fn, *([specs] if specs else []), **options)
            return fn

        return add

    return models, model


def check_streams(model, whole=None):
    plan = model.plan()
    assert max(jax.tree.leaves(plan.delay)) <= model.delay
    time = [spec.rstrip("]").split("[")[1].split(",") for spec in model.specs]
    for length in model.lengths:
        inputs, stream, pieces, at = model.inputs(length), plan.session(), [], 0
        while at < length:
            frames = np.arange(at, min(at + model.pulse * (1, 1, 5)[len(pieces) % 3], length))
            chunk = [
                x.take(frames, d.index("T")) if "T" in d else x for x, d in zip(inputs, time, strict=True)
            ]
            pieces.append(stream.push(*chunk))
            at += len(frames)
        if plan.schedule.limit > 2**50 and length >= 20 * model.pulse:
            # Nothing may count from the start in a stream that claims to have no end.
            jax.tree.map(
                assert_close, later(stream, 1000 * plan.schedule.lap).flush(), later(stream, 0).flush()
            )
        got = jax.tree.map(lambda *parts: np.concatenate(parts, model.axis), *pieces, stream.flush())
        jax.tree.map(assert_close, got, jax.jit(whole or model.fn)(*inputs))


def later(stream, pulses):
    """A fork of a stream that takes itself to have run so many more pulses."""
    state, schedule = stream.state, stream.plan.schedule
    counters = schedule.counters(stream.frames // schedule.pulse + pulses)
    state.states.update({name: np.int32(count) for name, count in counters.items()})
    return stream.plan.session(state)


def assert_close(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-4, equal_nan=False)


def pulsed(fn, size=1, capacity=None, frame=(WIDTH,)):
    """The pass by itself, on a function of one array `[2, T, *frame]`."""

    def graph_at(length):
        x = jax.ShapeDtypeStruct((2, length, *frame), np.float32)
        try:
            return trace(lambda weights, state, inputs: ({}, jax.tree.leaves(fn(*inputs))), {}, {}, [x])
        except (TypeError, ValueError) as error:
            raise jaxrt.InputError(str(error)) from error

    derivation = pulse(graph_at, "T", size, capacity)
    return replace(derivation.summary(), steps=Table(derivation.graph), endings=Table(derivation.endings.at))


def drive(stream, x, steps):
    """Runs `x` through steps of the given numbers of pulses, and flushes on NaN with the last of them."""
    size, state, done, pieces, programs = stream.schedule.pulse, dict(stream.states), 0, [], {}
    ending, timings = stream.ending(x.shape[1]), stream.schedule.outputs

    def step(pulses, flush):
        nonlocal done
        if (pulses, flush) not in programs:
            graph = stream.steps[Step(pulses, flush=flush)]
            programs[pulses, flush] = jax.jit(lambda state, inputs: evaluate(graph, {}, state, inputs))
        chunk = np.full((2, pulses * size, *x.shape[2:]), np.nan, np.float32)
        real = x[:, done * size : (done + pulses) * size]
        chunk[:, : real.shape[1]] = real
        updates, outputs = programs[pulses, flush](state, [chunk, np.int32(ending.lengths)][: 1 + flush])
        state.update(updates)
        pieces.append(outputs)
        done += pulses

    while (done + (pulses := steps[len(pieces) % len(steps)])) * size <= x.shape[1]:
        step(pulses, False)
    while any(done * t.rate + t.offset < n for t, n in zip(timings, ending.outputs, strict=True)):
        step(steps[-1], True)
    return [
        np.concatenate([piece[i] for piece in pieces], t.axis).take(np.arange(n) - t.offset, t.axis)
        for i, (t, n) in enumerate(zip(timings, ending.outputs, strict=True))
    ]


def convolve(x, kernel, padding, stride=1, dilation=1, spread=1, seed=0):
    """A convolution of `[B, T, C]` with a bias."""
    width = x.shape[-1]
    y = jax.lax.conv_general_dilated(
        x,
        weight(kernel, width, width, seed=seed),
        (stride,),
        padding,
        (spread,),
        (dilation,),
        ("NWC", "WIO", "NWC"),
    )
    return y + weight(1, 1, width, seed=seed)


def positions(x):
    index = jnp.arange(x.shape[1])
    return index[:, None], index[None, :]


def scores(x):
    return jnp.einsum("bqd,bkd->bqk", x @ weight(x.shape[-1], 4), x @ weight(x.shape[-1], 4, seed=1))


def attend(x, mask, fill=-1e30):
    return jax.nn.softmax(jnp.where(mask, scores(x), fill)) @ x
