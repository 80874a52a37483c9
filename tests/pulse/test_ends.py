"""Models that fill up their last stride end at every length. Each is written for NumPy and for JAX."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from tests.pulse.checks import weight
from tests.pulse.flushes import Flusher


def pad(xp, x, left, right, mode):
    return xp.pad(x, ((0, 0), (left, right)), mode)


def pad1d(xp, x, left, right, mode):
    missing = max(max(left, right) - x.shape[1] + 1, 0) if mode == "reflect" else 0
    y = pad(xp, pad(xp, x, 0, missing, "constant") if missing else x, left, right, mode)
    return y[:, : y.shape[1] - missing]


def strided(x, kernel, stride):
    count = (x.shape[1] - kernel) // stride + 1
    taps = enumerate(weight(kernel))
    return sum(tap * x[:, i : i + (count - 1) * stride + 1 : stride] for i, tap in taps) + np.float32(0.3)


FILLS = {
    "broadcast": lambda xp, x, n: xp.concatenate([x, xp.broadcast_to(x[:, -1:], (2, n))], 1),
    "repeat": lambda xp, x, n: xp.concatenate([x, xp.repeat(x[:, -1:], n, 1)], 1),
    "tile": lambda xp, x, n: xp.concatenate([x, xp.tile(x[:, -1, None], (1, n))], 1),
    "list": lambda xp, x, n: xp.concatenate([x] + [x[:, -1:]] * n, 1),
    "stack": lambda xp, x, n: xp.concatenate([x, xp.stack([x[:, -1]] * n, 1)], 1) if n else x,
    "flip": lambda xp, x, n: xp.concatenate([x, x[:, -2 : -2 - n : -1]], 1) if n else x,
    "numpy": lambda xp, x, n: xp.concatenate([x, np.full((2, n), 0.5, np.float32)], 1),
    "edge": lambda xp, x, n: pad(xp, x, 2, n, "edge"),
    "edge beyond": lambda xp, x, n: pad(xp, x, 1, n + 1, "edge"),
    "symmetric": lambda xp, x, n: pad(xp, x, 0, n, "symmetric"),
    "symmetric beyond": lambda xp, x, n: pad(xp, x, 2, n + 1, "symmetric"),
    "reflect beyond": lambda xp, x, n: pad(xp, x, 2, n + 2, "reflect"),
    "always a block": lambda xp, x, n: pad(xp, x, 0, n or 4, "reflect"),
    "none at one remainder": lambda xp, x, n: pad(xp, x, 1, (n + 2) % 4, "reflect"),
    "then zeros in front": lambda xp, x, n: xp.concatenate(
        [xp.zeros((2, 4), "f"), pad(xp, x, 0, n, "edge")], 1
    ),
}


@pytest.mark.parametrize("name", FILLS)
def test_each_spelling_of_a_filled_stride_ends_at_every_remainder(name):
    def model(xp, x):
        return strided(FILLS[name](xp, x, -x.shape[1] % 4), 4, 4)

    Flusher(partial(model, jnp), 4).check(range(9, 13), partial(model, np))


def test_an_output_may_itself_be_filled_up():
    def model(xp, x):
        return pad(xp, x, 0, -x.shape[1] % 3, "reflect"), pad(xp, x, 0, -x.shape[1] % 3, "constant")

    Flusher(partial(model, jnp), 3).check(range(3, 10), partial(model, np))


def encoder(layers, xp, x):
    for kernel, stride, right, mode in layers:
        x = xp.tanh(
            strided(pad1d(xp, x, kernel - stride - right, right + -x.shape[1] % stride, mode), kernel, stride)
        )
    return x


@pytest.mark.parametrize("seed", (1, 5))
@pytest.mark.slow
def test_a_random_encoder_ends_at_every_length(seed):
    rng, layers = np.random.default_rng(seed), []
    for stride in rng.integers(1, 5, 3).tolist():
        total = int(rng.integers(0, 4))
        mode = str(rng.choice(["reflect", "reflect", "edge", "constant"]))
        layers.append((stride + total, stride, total // 2 * int(rng.integers(2)), mode))
    size = int(np.prod([layer[1] for layer in layers]))
    stream = Flusher(partial(encoder, layers, jnp), size)
    stream.check(range(1, stream.schedule.regular + 2 * size), partial(encoder, layers, np), steps=(1, 1, 3))


def test_a_layer_behind_an_unpadded_one_ends_at_every_remainder():
    def model(xp, x):
        frames = strided(x, 25, 10)
        return strided(pad(xp, frames, 0, -frames.shape[1] % 3, "edge"), 3, 3)

    Flusher(partial(model, jnp), 30).check(range(60, 95), partial(model, np))


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, n: pad(jnp, x, 0, n, "wrap"),
        lambda x, n: pad(jnp, x, 0, n, "mean"),
        lambda x, n: pad(jnp, x, 0, n, "edge" if n == 3 else "reflect"),
        lambda x, n: jnp.concatenate([x, jnp.tile(x[::-1, -1:], (1, n))], 1),
        lambda x, n: jnp.concatenate([x, x[:, x.shape[1] - n :]], 1),
    ],
)
def test_frames_that_the_stream_would_not_add_are_refused(fill):
    stream = Flusher(lambda x: strided(fill(x, -x.shape[1] % 4), 4, 4), 4)
    assert "Pad it to a multiple of 4" in stream.row(102)
    stream.check([100])


@pytest.mark.parametrize("name", ["edge", "reflect beyond", "then zeros in front"])
def test_filling_a_stride_leaves_saved_states_valid(name):
    def schedule(extra):
        return Flusher(
            lambda x: strided(strided(FILLS[name](jnp, jnp.sin(x), extra(x)), 6, 4), 2, 1), 4
        ).schedule

    filled, plain = schedule(lambda x: -x.shape[1] % 4), schedule(lambda x: 0)
    assert (filled.fingerprint, filled.outputs) == (plain.fingerprint, plain.outputs)
    assert set(filled.optional) - set(plain.optional) == {"last.0", "unkept"}


def same_padding(x):
    for stride in (2, 3, 4):
        total = stride + -x.shape[1] % stride
        x = strided(pad(jnp, x, total // 2, total - total // 2, "constant"), 2 * stride, stride)
    return x


@pytest.mark.parametrize("model", [same_padding, lambda x: x.reshape(2, -1, 3).sum(2)[:, ::8]])
def test_the_table_refuses_just_the_remainders_that_a_trace_does(model):
    stream = Flusher(model, 24)
    rows, reference = stream.table()[-24:], stream.derivation.endings.reference
    ends = [reference.twin_or_none(240 + rest) is not None for rest in range(24)]
    assert [not isinstance(row, str) for row in rows] == ends
    assert 1 < sum(ends) < 24
