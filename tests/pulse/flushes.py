"""Ends one stream at many lengths, on NaN, with its steps compiled once."""

import functools

import jax
import numpy as np

import jaxrt
from jaxrt.graph import evaluate, trace
from jaxrt.pulse import Step
from jaxrt.pulse.convert import pulse
from tests.pulse.checks import assert_close


class Flusher:
    """A function of one array `[*frame, T]` as a stream. `traced` lists the lengths that it was traced at."""

    def __init__(self, fn, size, frame=(2,)):
        self.fn, self.size, self.frame, self.traced = fn, size, frame, []
        self.derivation = pulse(self._graph_at, "T", size, None)
        self.schedule, self.row = self.derivation.schedule, self.derivation.endings.at
        self._program = functools.cache(self._compile)

    def table(self):
        return [self.row(length) for length in range(self.schedule.regular + 2 * self.size)]

    def check(self, lengths, whole=None, steps=(1,)):
        for length in lengths:
            x = np.random.default_rng(length).standard_normal((*self.frame, length), np.float32)
            want = jax.tree.leaves((whole or jax.jit(self.fn))(x))
            jax.tree.map(assert_close, self.run(x, steps[length % len(steps)]), want)

    def run(self, x, pulses=1):
        """Steps of so many pulses, while they last."""
        ending, timings = self.row(x.shape[-1]), self.schedule.outputs
        assert not isinstance(ending, str), f"T={x.shape[-1]}: {ending}"
        state, done, pieces = dict(self.derivation.states), 0, []
        while any(done * t.rate + t.offset < n for t, n in zip(timings, ending.outputs, strict=True)):
            chunk = np.full((*self.frame, pulses * self.size), np.nan, np.float32)
            real = x[..., done * self.size : (done + pulses) * self.size]
            chunk[..., : real.shape[-1]] = real
            flush = real.shape != chunk.shape
            updates, outputs = self._program(pulses, flush)(
                state, [chunk, np.int32(ending.lengths)][: 1 + flush]
            )
            state, done = state | updates, done + pulses
            pieces.append(outputs)
        return [
            np.concatenate([piece[i] for piece in pieces], t.axis).take(np.arange(n) - t.offset, t.axis)
            for i, (t, n) in enumerate(zip(timings, ending.outputs, strict=True))
        ]

    def _compile(self, pulses, flush):
        graph = self.derivation.graph(Step(pulses, flush=flush))
        return jax.jit(lambda state, inputs: evaluate(graph, {}, state, inputs))

    def _graph_at(self, length):
        self.traced.append(length)
        x = jax.ShapeDtypeStruct((*self.frame, length), np.float32)
        try:
            return trace(lambda weights, state, inputs: ({}, jax.tree.leaves(self.fn(*inputs))), {}, {}, [x])
        except (TypeError, ValueError) as error:
            raise jaxrt.InputError(str(error)) from error
