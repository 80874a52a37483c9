import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxrt
from tests.environment import variables
from tests.optimize.closing.checks import calls, closed_plans, lowered

X = np.ones((3, 3), np.float32)


def in_a_loop(x):
    return lax.fori_loop(0, 3, lambda _, y: lax.igamma(y, x), x)


def with_a_reference(x):
    return jax.new_ref(x)[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            in_a_loop,
            r"`igamma` at test_closure.py:\d+ \(in_a_loop.*the engine lacks it\. Write it with other",
        ),
        (lambda x: jnp.linalg.eigvals(x), r"`eig` at test_closure.py:\d+"),
        (
            lambda x: x.astype(jnp.float8_e5m2),
            r"`convert_element_type` at .* for float32\[3, 3\], float8_e5m2",
        ),
        (lambda x: jax.pure_callback(np.sin, x, x), "`pure_callback` at .* cannot call code outside itself"),
        (lambda x: jax.debug.print("{}", x) or x, "`debug_.* cannot call code outside itself"),
        (lambda x: jax.random.key(x.argmax(), impl="rbg"), r"`random_seed` at .* key<rbg>"),
        (lambda x: jnp.linalg.eigh(x), "`eigh` at .* could differ from JAX's in their signs"),
        (lambda x: jnp.linalg.svd(x), "`svd` at .* could differ from JAX's in their signs"),
        (with_a_reference, "has no `jax.Ref`"),
    ],
)
def test_what_the_engine_lacks_is_named_with_its_line(fn, message):
    with pytest.raises(jaxrt.Error, match=f"cannot bundle .*{message}"):
        lowered(fn, X)


def test_without_kernels_nothing_closes():
    with variables(JAXRT_KERNELS="off"), pytest.raises(jaxrt.Error, match="needs the native kernels"):
        lowered(jnp.sin, X)


def test_programs_of_two_sizes_share_their_weights_and_tables(rng):
    w = rng.normal(size=(40, 40)).astype(np.float32)
    few, many = (lowered(lambda x, w: jnp.fft.rfft(x @ w, 1024), w[:rows], w=w)[0] for rows in (8, 32))
    large = [{name for name, x in graph.weights.items() if x.size > 1000} for graph in (few, many)]
    assert large[0] == large[1] and len(large[0]) > 1


def test_a_decoder_writes_its_caches_in_place(rng):
    model = jaxrt.models.from_pretrained("tests/models/samples/llama")
    ids = rng.integers(0, 20, (1, 6), np.int32)
    with closed_plans() as graphs:
        stream = jaxrt.Plan(model, "i32[1,T]").pulse("T", 1, capacity=2048).session()
        found = np.concatenate(
            [stream.push(ids[:, :4]), stream.push(ids[:, 4:5]), stream.push(ids[:, 5:])], 1
        )
    np.testing.assert_allclose(found, nnx.jit(lambda model: model(ids))(model), atol=1e-4)
    for graph in graphs:
        caches = [x for x in graph.state.values() if x.ndim > 1]
        assert calls(graph).count("moves.put") == len(caches) > 0
        made = (
            op for op in graph.operations if op.kind == "ffi_call" and not op.params["input_output_aliases"]
        )
        assert max(x.size for op in made for x in op.outputs) < caches[0].size
