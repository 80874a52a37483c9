"""Random chains of moves, conversions and exact arithmetic, on large arrays."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.optimize.closing.checks import check

DTYPES = (np.float32, np.int32, np.uint32, np.int8, np.uint16, np.float16, jnp.bfloat16)


def step(rng, x, at, earlier):
    """One operation. Values stay small whole numbers, so that every dtype is exact."""
    axis, other = (int(axis) for axis in rng.integers(x.ndim, size=2))
    size, half = x.shape[axis], -(-x.shape[axis] // 2)
    alike = [y for y in earlier if y.shape == x.shape]
    twin = alike[rng.integers(len(alike))].astype(x.dtype)
    head = lax.slice_in_dim(twin, 0, half, axis=axis)
    choices = [
        lambda: x.transpose(rng.permutation(x.ndim)),
        lambda: x.reshape(rng.permutation(x.shape)),
        lambda: jnp.flip(x, axis),
        lambda: x.astype(DTYPES[rng.integers(len(DTYPES))]),
        lambda: (x + twin) % 7,
        lambda: jnp.where(x > twin, x, x.min(other, keepdims=True)),
        lambda: jnp.concatenate([lax.dynamic_slice_in_dim(x, at[0], size - half, axis), head], axis),
        lambda: lax.dynamic_update_slice_in_dim(x, head, at[1], axis),
        lambda: jnp.take(x, jnp.resize(at, size), axis, fill_value=3),
        lambda: x.at[(slice(None),) * axis + (jnp.resize(at, half),)].set(head),
        lambda: jnp.take_along_axis(x, twin.astype(np.int32) - 1, axis, mode="clip"),
        lambda: lax.cummax(x, axis, reverse=bool(other % 2)),
        lambda: lax.fori_loop(0, at[2], lambda i, y: jnp.roll(y, 1, axis).at[i].set(y[0]), x),
        lambda: jnp.sort(x, axis),
    ]
    return choices[rng.integers(len(choices))]()


def check_chain(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 7, rng.permutation([2, 9, 33, rng.choice([1, 31])])).astype(
        DTYPES[seed % len(DTYPES)]
    )

    def chain(x, at):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(8):
            values.append(step(rng, values[-1], at, values))
        return values[-1], values[rng.integers(len(values))]

    check(chain, x, np.array([*rng.integers(-3, 12, 2), 2, 40, 1], np.int32))


@pytest.mark.parametrize("seed", range(5))
def test_a_random_chain_equals_xla(seed):
    check_chain(seed)
