import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from tests.optimize.closing.checks import check


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def test_each_run_of_rows_has_its_own_expert(rng):
    counts = np.array([2, 0, 3, 1], np.int32)
    check(lax.ragged_dot, whole_numbers(rng, 7, 5), whole_numbers(rng, 4, 5, 3), counts)


def test_the_gradient_of_a_grouped_convolution(rng):
    def loss(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (2,), "SAME", feature_group_count=3)
        return jnp.square(y).sum()

    check(jax.grad(loss, (0, 1)), whole_numbers(rng, 2, 6, 7), whole_numbers(rng, 9, 2, 3))


def test_the_gradient_of_pooling_breaks_ties_as_xla_does(rng):
    def loss(x):
        pooled = nnx.max_pool(x, (3, 2), (2, 1), "SAME"), nnx.min_pool(x, (2, 2), (3, 2))
        return sum((y * jnp.arange(y.size, dtype=y.dtype).reshape(y.shape)).sum() for y in pooled)

    check(jax.grad(loss), whole_numbers(rng, 2, 7, 5, 2))
