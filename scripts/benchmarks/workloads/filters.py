"""Small programs in float64, a block of samples at a time, as a session's turns and as a stream."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxrt

from .. import plain_jax
from ..harness import Options, agree, race
from ..results import LEVEL, Result
from ..subjects import pushing

Filter = Callable[[Any, jax.Array], tuple[Any, jax.Array]]
"""`(state, samples) -> (state, outputs)`."""

TAPS = np.hanning(64) / 32
MOVE, SEE = np.eye(3) + 0.1 * np.eye(3, k=1), np.array([1.0, 0.0, 0.0])


def _fir(history: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    window = jnp.concatenate([history, x])
    return window[-len(history) :], jnp.convolve(window, TAPS, "valid")


def _biquad(state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def step(z: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = 0.2 * x + z[0]
        return jnp.stack([0.3 * x + 0.5 * y + z[1], 0.1 * x - 0.2 * y]), y

    return lax.scan(step, state, x)


def _kalman(state: Any, z: jax.Array) -> tuple[Any, jax.Array]:
    def step(state: Any, z: jax.Array) -> tuple[Any, jax.Array]:
        mean, spread = MOVE @ state[0], MOVE @ state[1] @ MOVE.T + 0.01 * np.eye(3)
        gain = spread @ SEE / (SEE @ spread @ SEE + 0.5)
        mean += gain * (z - SEE @ mean)
        return (mean, spread - jnp.outer(gain, SEE @ spread)), mean

    return lax.scan(step, state, z)


def float64(options: Options) -> Iterator[Result]:
    jax.config.update("jax_enable_x64", True)
    filters: dict[str, tuple[Filter, Any]] = {
        "An FIR filter of 64 taps": (_fir, np.zeros(len(TAPS) - 1)),
        "A biquad": (_biquad, np.zeros(2)),
        "A 3×3 Kalman filter": (_kalman, (np.zeros(3), np.eye(3))),
    }
    for name, (step, start) in filters.items():
        for block in options.size((1, 480), (480,)):
            yield from _raced(f"{name}, {block} at a time", step, start, block, options)


def _raced(work: str, step: Filter, start: Any, block: int, options: Options) -> Iterator[Result]:
    session = jaxrt.Plan(step, f"f64[{block}]", carry=start).session()
    calls = {
        "jax.jit": plain_jax.carried(step, start),
        "as turns": lambda x: np.asarray(session.run(x)),
        "as a stream": pushing(jaxrt.Plan(lambda x: step(start, x)[1], "f64[T]").pulse("T", block)),
    }
    blocks = np.random.default_rng(0).standard_normal((8, block))
    agree({name: [call(x) for x in blocks] for name, call in calls.items()}, 1e-13)
    times = race(calls, options, blocks[0])
    for name in ("as turns", "as a stream"):
        yield Result(f"{work}, {name}", times[name], peers={"jax.jit": times["jax.jit"]}, must=LEVEL)
