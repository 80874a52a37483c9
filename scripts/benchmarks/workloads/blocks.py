"""Many small stateful blocks, where the cost of a turn is nearly all overhead."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrt

from .. import files, memory, plain_jax
from ..harness import Options, agree, race
from ..results import Result
from ..weights import layer_options

WIDTH = 16


class Block(nnx.Module):
    def __init__(self, **options: Any) -> None:
        self.linear = nnx.Linear(WIDTH, WIDTH, **options)
        self.last = nnx.Cache(jnp.zeros((1, WIDTH)))

    def __call__(self, x: jax.Array) -> jax.Array:
        self.last[...] = jnp.tanh(self.linear(x) + 0.5 * self.last[...])
        return self.last[...]


def build() -> nnx.Sequential:
    options = layer_options(0.25)
    return nnx.Sequential(*(Block(**options) for _ in range(32)))


def _jaxrt() -> Callable[[np.ndarray], np.ndarray]:
    session = jaxrt.Plan(build(), f"f32[1,{WIDTH}]").session()
    return lambda x: np.asarray(session.run(x))


def blocks(options: Options) -> Iterator[Result]:
    def step(model: nnx.Sequential, x: jax.Array) -> jax.Array:
        return model(x)

    turns = {
        "nnx.jit": plain_jax.nnx_jit(step, (build(),)),
        "nnx.jit_partial": plain_jax.nnx_jit_partial(step, (build(),)),
        "split + jax.jit": plain_jax.split_jit(step, (build(),), nnx.Cache),
        "jaxrt": _jaxrt(),
    }
    inputs = files.noise(8, 1, WIDTH)
    agree({name: [turn(x) for x in inputs] for name, turn in turns.items()})
    times, work = race(turns, options, inputs[0]), "32 stateful blocks, one turn"
    yield Result.of(work, times, "nnx.jit_partial", must=1 / 0.15, goal=1 / 0.05)
    yield Result.of(work, times, "nnx.jit", "split + jax.jit", must=3)


def blocks_memory(options: Options) -> Iterator[Result]:
    turn, x, count = _jaxrt(), files.noise(1, WIDTH), options.size(100_000, 10_000)
    growth = memory.growth_over(lambda: turn(x), count)
    yield Result(f"Growth of the process over {count:,} turns", growth, "B", limit=memory.FLAT)
