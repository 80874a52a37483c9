"""A step of a decoder that attends to an encoder's output, with the sizes of Whisper tiny's layers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrt

from .. import files
from ..harness import Options, Prepared, agree, race
from ..results import LEVEL, Result

WIDTH, HEADS, MEMORY, CAPACITY = 384, 6, 1500, 448
STEPS = 64
"""Each contender starts again after so many, so that all are timed at the same positions."""

Layer = dict[str, Any]
Step = Callable[[np.ndarray], np.ndarray]
"""A frame for each lane, `[lanes, 1, WIDTH]`, to its output."""


def _layers(depth: int) -> list[Layer]:
    rng = np.random.default_rng(0)

    def pair(*shape: int, mean: float = 0) -> tuple[jax.Array, jax.Array]:
        scale, bias = mean + rng.normal(size=shape) / np.sqrt(shape[0]), rng.normal(size=shape[-1]) / 10
        return jnp.asarray(scale, jnp.float32), jnp.asarray(bias, jnp.float32)

    def layer() -> Layer:
        attentions = {name: {part: pair(WIDTH, WIDTH) for part in "qkvo"} for name in ("self", "cross")}
        norms = [pair(WIDTH, mean=1) for _ in range(3)]
        return {**attentions, "norms": norms, "up": pair(WIDTH, 4 * WIDTH), "down": pair(4 * WIDTH, WIDTH)}

    return [layer() for _ in range(depth)]


def _linear(x: jax.Array, pair: Any) -> jax.Array:
    return x @ pair[0] + pair[1][None, None]


def _norm(x: jax.Array, pair: Any) -> jax.Array:
    return jax.nn.standardize(x) * pair[0][None, None] + pair[1][None, None]


def _heads(x: jax.Array, pair: Any) -> jax.Array:
    """`[B, T, WIDTH]` to `[B, HEADS, T, 64]`."""
    return _linear(x, pair).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)


def _attend(x: jax.Array, weights: Any, keys: jax.Array, values: jax.Array, visible: Any = None) -> jax.Array:
    scores = jnp.einsum("bhtd,bhsd->bhts", _heads(x, weights["q"]), keys) / keys.shape[-1] ** 0.5
    scores = scores if visible is None else jnp.where(visible[None, None], scores, -jnp.inf)
    mixed = jnp.einsum("bhts,bhsd->bhtd", jax.nn.softmax(scores), values)
    return _linear(mixed.swapaxes(1, 2).reshape(x.shape), weights["o"])


def _projected(x: jax.Array, weights: Any) -> tuple[jax.Array, jax.Array]:
    return _heads(x, weights["k"]), _heads(x, weights["v"])


def _after_self_attention(x: jax.Array, layer: Layer, remembered: Any) -> jax.Array:
    x += _attend(_norm(x, layer["norms"][1]), layer["cross"], *remembered)
    return x + _linear(jax.nn.gelu(_linear(_norm(x, layer["norms"][2]), layer["up"])), layer["down"])


def _whole(layers: list[Layer], x: jax.Array, memory: jax.Array) -> jax.Array:
    """The model as it is trained, which is all that jaxrt is given."""
    t = jnp.arange(x.shape[1])
    for layer in layers:
        h = _norm(x, layer["norms"][0])
        x += _attend(h, layer["self"], *_projected(h, layer["self"]), t[None] <= t[:, None])
        x = _after_self_attention(x, layer, _projected(memory, layer["cross"]))
    return x


@functools.partial(jax.jit, donate_argnums=0)
def _cached_step(state: Any, layers: list[Layer], remembered: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    (caches, position), updated = state, []
    for layer, cache, keys_and_values in zip(layers, caches, remembered, strict=True):
        h = _norm(x, layer["norms"][0])
        pairs = zip(cache, _projected(h, layer["self"]), strict=True)
        keys, values = (jax.lax.dynamic_update_slice_in_dim(old, new, position, 2) for old, new in pairs)
        updated.append((keys, values))
        x += _attend(h, layer["self"], keys, values, jnp.arange(CAPACITY)[None] <= position)
        x = _after_self_attention(x, layer, keys_and_values)
    return (updated, position + 1), x


def _by_hand(layers: list[Layer], memory: np.ndarray) -> Callable[[np.ndarray], Step]:
    remembered = [jax.jit(_projected)(memory, layer["cross"]) for layer in layers]
    shape = len(memory), HEADS, CAPACITY, WIDTH // HEADS

    def start(first: np.ndarray) -> Step:
        state = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in layers], jnp.int32(0)

        def step(x: np.ndarray) -> np.ndarray:
            nonlocal state
            state, output = _cached_step(state, layers, remembered, x)
            return np.asarray(output)

        step(first)
        return step

    return start


def _alone(pulsed: Any, memory: np.ndarray) -> Callable[[np.ndarray], Step]:
    def start(first: np.ndarray) -> Step:
        stream = pulsed.session()
        np.asarray(stream.push(first, memory))
        return lambda x: np.asarray(stream.push(x, None))

    return start


def _pooled(pulsed: Any, memory: np.ndarray) -> Callable[[np.ndarray], Step]:
    pool = pulsed.pool(len(memory))

    def start(first: np.ndarray) -> Step:
        for lane in pool.lanes:
            pool.close(lane, flush=False)
        lanes = [pool.open() for _ in memory]
        pool.push({lane: (x[None], own[None]) for lane, x, own in zip(lanes, first, memory, strict=True)})

        def step(frames: np.ndarray) -> np.ndarray:
            outputs = pool.push({lane: (x[None], None) for lane, x in zip(lanes, frames, strict=True)})
            return np.concatenate([outputs[lane] for lane in lanes])

        return step

    return start


def _restarting(start: Callable[[], Step]) -> Prepared:
    calls, steps = itertools.count(), list[Step]()

    def prepare() -> None:
        if next(calls) % STEPS == 0:
            steps[:] = [start()]

    return Prepared(lambda x: steps[0](x), prepare)


def decoder(options: Options) -> Iterator[Result]:
    layers = _layers(options.size(4, 2))
    plan = jaxrt.Plan(_whole, f"f32[1,T,{WIDTH}]", f"f32[1,{MEMORY},{WIDTH}]", bind={"layers": layers})
    pulsed = plan.pulse("T", 1, capacity=CAPACITY)
    for lanes, ours, work in ((1, _alone, "alone"), (8, _pooled, "in a pool of 8")):
        x, memory = files.noise(lanes, 5, WIDTH), files.noise(lanes, MEMORY, WIDTH)
        first, *frames = np.split(x, x.shape[1], axis=1)
        starts = {"hand-written JAX cache": _by_hand(layers, memory), "jaxrt": ours(pulsed, memory)}
        outputs = {name: np.concatenate([*map(start(first), frames)], 1) for name, start in starts.items()}
        agree({"the whole sequence": jax.jit(_whole)(layers, x, memory)[:, 1:]} | outputs)
        contenders = {name: _restarting(functools.partial(start, first)) for name, start in starts.items()}
        times = race(contenders, options, frames[0])
        yield Result.of(f"A decoder step over {MEMORY:,} frames of memory, {work}", times, must=LEVEL)
