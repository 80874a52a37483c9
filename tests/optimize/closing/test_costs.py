import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrt.graph import evaluate, trace
from jaxrt.optimize import Target, optimize


def filtered(x, w):
    return jnp.fft.irfft(jnp.fft.rfft(x @ w).conj())


def cached(x, w):
    return lax.dynamic_update_slice(x, x[:1] @ w, (x[0].argmax(), 0))


@pytest.mark.parametrize(
    ("fn", "rows", "lanes", "left"),
    [
        (filtered, 2, None, set()),
        (cached, 400, None, set()),
        (filtered, 200, None, {"fft"}),
        (filtered, 2, 4, {"fft"}),
        (lambda x, w: jnp.sort(x @ w), 2, None, {"sort"}),
        (lambda x, w: jnp.maximum(jnp.fft.fft(x @ w), 0), 2, None, {"fft"}),
    ],
)
def test_a_live_plan_is_all_native_only_where_that_is_free(rng, fn, rows, lanes, left):
    x, w = (rng.normal(size=(size, 64)).astype(np.float32) for size in (rows, 64))
    weights = {"w": w}
    graph = trace(lambda w, _, x: ({}, [fn(*x, **w)]), weights, {}, [x])
    optimized = optimize(graph, weights, Target("cpu", native=True, lanes=lanes))
    kinds = {operation.kind for operation in optimized.graph.operations}
    assert kinds & {"fft", "sort", "dynamic_update_slice"} == left

    def value(name):
        recipe = optimized.recipes.get(name)
        return recipe.make(*map(value, recipe.sources)) if recipe else weights[name]

    values = {name: value(name) for name in optimized.graph.weights}
    (found,) = jax.jit(lambda w, x: evaluate(optimized.graph, w, {}, [x])[1])(values, x)
    np.testing.assert_allclose(found, jax.jit(fn)(x, w), atol=1e-4)
