import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from jaxrt.graph import trace
from jaxrt.graph.digest import digest

X = np.ones((3, 3), np.float32)
TABLE = np.arange(3000, dtype=np.float32)


def of(fn, x=X):
    return digest(trace(lambda weights, state, inputs: ({}, jax.tree.leaves(fn(*inputs))), {}, {}, [x]))


def looping(step):
    return lambda x: lax.scan(lambda carry, row: (jax.nn.relu(step(carry + row)), carry), x[0], x)


def test_graphs_that_differ_in_anything_differ_in_digest():
    edited = TABLE.copy()
    edited[1500] = 0
    functions = [
        lambda x: x - x.T,
        lambda x: x.T - x,
        lambda x: (x.T - x, x),
        lambda x: (x, x.T - x),
        lambda x: x * 0.0,
        lambda x: x * -0.0,
        lambda x: x.sum(0),
        lambda x: x.sum(1),
        lambda x: x @ x,
        lambda x: jnp.dot(x, x, precision="highest"),
        lambda x: x[0, 0] * TABLE,
        lambda x: x[0, 0] * edited,
        looping(jnp.sin),
        looping(jnp.cos),
        lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lambda x: lax.cond(x[0, 0] > 0, jnp.cos, jnp.sin, x),
        lambda x: x.at[0].add(1.0),
        lambda x: x.at[0].mul(1.0),
    ]
    digests = [*map(of, functions), of(functions[0], X[:2, :2]), of(functions[0], X.astype(np.float16))]
    assert None not in digests and len(set(digests)) == len(digests)
    assert list(map(of, functions)) == digests[:-2]


def _named_like_jaxs(x):
    primitive = Primitive("sin")
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind(x)


def _printing(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    "fn",
    [_named_like_jaxs, _printing, looping(lambda x: jax.pure_callback(np.sin, x, x)), jnp.linalg.cholesky],
)
def test_a_graph_whose_meaning_lies_elsewhere_has_none(fn):
    assert of(fn) is None
