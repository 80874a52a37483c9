import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrt.optimize.rewrites.repeats import drop_repeats
from tests.optimize.passes import Rewritten, normal


def rewritten(fn, *inputs):
    return Rewritten([drop_repeats], lambda _, *xs: fn(*xs), {}, *inputs)


def largest(result):
    return max(y.size for operation in result.graph.operations for y in operation.outputs)


def test_a_mask_is_made_for_one_head():
    def fn(x):
        keep = jnp.broadcast_to(x > 0, (6, 5, 4)) & (lax.broadcasted_iota(int, (6, 5, 4), 1) < 3)
        return jnp.where(keep, jnp.zeros((6, 5, 4)), -1.0).reshape(2, 3, 20).transpose(2, 0, 1)[:, :1, 1:2]

    assert largest(rewritten(fn, *normal(0, (4,))).check()) == 20


def test_a_slice_along_what_varies_stays():
    assert not rewritten(lambda x: (jnp.broadcast_to(x, (6, 4)) + 1)[:1, 1:], *normal(0, (4,))).fired


@pytest.mark.parametrize("seed", range(16))
def test_random_chains_keep_their_values(seed):
    def fn(x, y):
        rng = np.random.default_rng(seed)
        x = jnp.broadcast_to(x[:, None, None], (2, 3, 4))
        for step in rng.integers(0, 4, 4):
            if step == 0:
                x = x.transpose(rng.permutation(x.ndim))
            elif step == 1:
                x = x.reshape(math.prod(x.shape[:2]), 1, *x.shape[2:])
            elif step == 2:
                x = x[None] * jnp.ones((2,) + (1,) * x.ndim)
            else:
                x = jnp.where(x > y, x, lax.broadcasted_iota(x.dtype, x.shape, rng.integers(x.ndim)))
        x = jnp.broadcast_to(x, (2, *x.shape)) - y
        return [lax.slice_in_dim(x, size // 2, size, axis=axis) for axis, size in enumerate(x.shape)]

    rewritten(fn, *normal(seed, (2,), ())).check()
