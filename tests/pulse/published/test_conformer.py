"""A streaming Conformer (Gulati et al., 2020), written for whole utterances as PyTorch toolkits write it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrt
from tests.pulse.checks import assert_close, weight

pytestmark = pytest.mark.slow

FEATURES, WIDTH, HEADS = 11, 8, 2
CHUNK, LEFT_CHUNKS, STRIDE = 2, 2, 4


class Subsampling(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(1, WIDTH, (3, 3), 2, padding="VALID", rngs=rngs)
        self.second = nnx.Conv(WIDTH, WIDTH, (3, 3), 2, padding="VALID", rngs=rngs)
        self.out = nnx.Linear(WIDTH * (((FEATURES - 1) // 2 - 1) // 2), WIDTH, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.second(nnx.relu(self.first(x[..., None]))))
        b, t, f, c = x.shape
        return self.out(x.swapaxes(2, 3).reshape(b, t, c * f))


class RelativePositions(nnx.Module):
    def __init__(self, max_len=500):
        rates = np.exp(np.arange(0, WIDTH, 2) * -(math.log(10000.0) / WIDTH))
        angles = np.arange(max_len - 1, -max_len, -1)[:, None] * rates
        table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(1, -1, WIDTH)
        self.table = nnx.Variable(jnp.asarray(table, jnp.float32))

    def __call__(self, x):
        centre, length = self.table.shape[1] // 2, x.shape[1]
        return x * math.sqrt(WIDTH), self.table[:, centre - length + 1 : centre + length]


class RelativeAttention(nnx.Module):
    def __init__(self, rngs):
        self.q, self.k, self.v, self.out = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))
        self.position = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.bias_u, self.bias_v = (nnx.Param(jnp.zeros((1, 1, HEADS, WIDTH // HEADS))) for _ in range(2))

    def __call__(self, x, positions, mask):
        def split(y):
            return y.reshape(len(y), -1, HEADS, WIDTH // HEADS)

        q, k, v, p = split(self.q(x)), split(self.k(x)), split(self.v(x)), split(self.position(positions))
        by_content = (q + self.bias_u[...]).swapaxes(1, 2) @ k.transpose(0, 2, 3, 1)
        by_distance = (q + self.bias_v[...]).swapaxes(1, 2) @ p.transpose(0, 2, 3, 1)
        b, h, t, n = by_distance.shape
        padded = jnp.concatenate([jnp.zeros((b, h, t, 1)), by_distance], -1).reshape(b, h, n + 1, t)
        by_key = padded[:, :, 1:].reshape(b, h, t, n)[..., : n // 2 + 1]
        scores = (by_content + by_key) / math.sqrt(WIDTH // HEADS)
        hidden = mask[:, None] == 0
        weights = jnp.where(hidden, 0.0, nnx.softmax(jnp.where(hidden, jnp.finfo(x.dtype).min, scores)))
        return self.out((weights @ v.swapaxes(1, 2)).swapaxes(1, 2).reshape(b, -1, WIDTH))


class Convolution(nnx.Module):
    def __init__(self, rngs, kernel=3):
        self.widen = nnx.Conv(WIDTH, 2 * WIDTH, 1, rngs=rngs)
        self.depthwise = nnx.Conv(WIDTH, WIDTH, kernel, padding="VALID", feature_group_count=WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, use_running_average=True, rngs=rngs)
        self.narrow = nnx.Conv(WIDTH, WIDTH, 1, rngs=rngs)
        self.context = kernel - 1

    def __call__(self, x):
        x = nnx.glu(self.widen(jnp.pad(x, ((0, 0), (self.context, 0), (0, 0)))))
        return self.narrow(nnx.swish(self.norm(self.depthwise(x))))


def feed_forward(rngs):
    layers = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.swish, nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
    return nnx.Sequential(*layers)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.before, self.after = feed_forward(rngs), feed_forward(rngs)
        self.attention, self.convolution = RelativeAttention(rngs), Convolution(rngs)
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(5))

    def __call__(self, x, positions, mask):
        x = x + 0.5 * self.before(self.norms[0](x))
        x = x + self.attention(self.norms[1](x), positions, mask)
        x = x + self.convolution(self.norms[2](x))
        return self.norms[4](x + 0.5 * self.after(self.norms[3](x)))


def chunk_mask(size):
    mask = np.zeros((size, size), bool)
    for i in range(size):
        mask[i, max((i // CHUNK - LEFT_CHUNKS) * CHUNK, 0) : min((i // CHUNK + 1) * CHUNK, size)] = True
    return jnp.asarray(mask)[None]


class Conformer(nnx.Module):
    def __init__(self, rngs, depth=1):
        self.subsampling, self.positions = Subsampling(rngs), RelativePositions()
        self.blocks = nnx.List(Block(rngs) for _ in range(depth))

    def __call__(self, features):
        x, positions = self.positions(self.subsampling(features))
        mask = chunk_mask(x.shape[1])
        for block in self.blocks:
            x = block(x, positions, mask)
        return x


def trained(model):
    for seed, (_, parameter) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.Param))):
        parameter.set_value(jnp.asarray(weight(*parameter.shape, seed=seed)))
    return model


def test_a_conformer_streams_and_ends_on_every_part_of_a_pulse():
    model, x = trained(Conformer(nnx.Rngs(0))), weight(1, 48, FEATURES)
    plan = jaxrt.Plan(model, f"f32[1,T,{FEATURES}]").pulse("T", CHUNK * STRIDE)
    whole, stream, pieces, at = jax.jit(model.__call__), plan.session(), [], 0
    assert plan.delay <= CHUNK
    # The subsampling drops what is left of a stride, so four lengths in a row give the same frames.
    wanted = {frames: whole(x[:, : frames * STRIDE + 3]) for frames in (1, 9, 10)}
    for length in (7, *range(39, 47)):
        for frame in range(at, length):
            pieces.append(stream.push(x[:, frame : frame + 1]))
        at, ended = length, plan.session(stream.freeze()).flush()
        assert_close(np.concatenate([*pieces, ended], 1), wanted[(length - 3) // STRIDE])
