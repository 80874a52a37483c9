import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.optimize.closing.checks import calls, check


def test_while_loops_run_any_number_of_rounds(rng):
    def work(x, limits):
        def grown(limit):
            def test(carry):
                return (carry[0].T * x).sum() < limit

            return lax.while_loop(
                test, lambda c: (c[0].T + x * x.T + c[1], c[0] * 0 + 1, c[2] + 1), (x, x, 0)
            )

        return grown(limits[0]), grown(limits[2]), jax.vmap(grown)(limits)

    check(work, rng.integers(1, 3, (5, 5)).astype(np.float32), np.array([-1, 300, 9000], np.float32))


def test_a_large_carry_is_updated_after_what_reads_it(rng):
    def work(x, count):
        def swap(i, x):
            a, b = x[i], x[i + 2]
            return lax.dynamic_update_index_in_dim(x, b, i, 0).at[i + 2].set(a + 1)

        def lagging(pair, i):
            new = lax.dynamic_update_index_in_dim(pair[0], pair[1][i] + 1, i, 0)
            return (new, pair[0]), pair[0][0]

        return lax.fori_loop(0, count, swap, x), lax.scan(lagging, (x, -x), np.array([0, 0, 1, 0])), x

    check(work, rng.normal(size=(9, 1000)).astype(np.float32), np.int32(6))


def test_bodies_are_expanded_too(rng):
    def work(z, key, which):
        def step(carry, x):
            state, key = carry
            key, own = jax.random.split(key)
            state = lax.switch(which, [jnp.conj, jnp.fft.fft], state * 0.5j + x)
            return (state, key), jax.random.randint(own, (3,), 0, 9)

        return lax.scan(step, (z[0], key), z, reverse=True)

    z = rng.normal(size=(3, 6, 2)).astype(np.float32).view(np.complex64)[..., 0]
    check(work, z, jax.random.key(1), np.int32(1), atol=1e-5)


def test_reductions_with_a_function_of_their_own(rng):
    def work(x, which):
        either = lax.reduce(x, np.float32(0), lambda a, b: a + b - a * b, (0, 2))
        pooled = lax.reduce_window(x, np.float32(0), jnp.hypot, (1, 2, 3), (1, 1, 2), "SAME")
        return (
            either,
            pooled,
            lax.select_n(which, x, -x, x * 2),
            jnp.diagonal(x),
            lax.cumlogsumexp(x, 2, True),
        )

    x = rng.uniform(size=(2, 2, 7)).astype(np.float32)
    check(work, x, rng.integers(0, 3, x.shape, np.int32), atol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_stack_of_large_layers_gets_the_kernels(rng, reverse):
    w, b = (rng.normal(0, 0.05, shape).astype(jnp.bfloat16) for shape in ((3, 256, 128), (3, 128)))

    def work(x, w, b):
        def layer(x, own):
            y = jnp.tanh(x @ own[0].astype(np.float32) + own[1].astype(np.float32)[None])
            return jnp.tile(y, 2), y.sum()

        return lax.scan(layer, x, (w, b), reverse=reverse)

    graph = check(work, rng.normal(size=(2, 256)).astype(np.float32), weights={"w": w, "b": b}, atol=2e-5)
    assert calls(graph).count("product.product") == 3
