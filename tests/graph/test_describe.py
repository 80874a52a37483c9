import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrt
from jaxrt import TensorDescription, TensorStatus


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: jnp.einsum("bij,bjk->bik", a, b), [(2, 3, 4), (2, 4, 5)]),
        (lambda x, k: jax.lax.conv(x, k, (2,), "VALID"), [(2, 3, 11), (5, 3, 3)]),
        (lambda a, b: (a * b + a).T, [(3, 4), (3, 4)]),
    ],
)
def test_flops_equal_xlas_count(fn, shapes):
    inputs = [np.ones(shape, np.float32) for shape in shapes]
    assert jaxrt.Plan(fn, *inputs).describe().flops == jax.jit(fn).lower(*inputs).cost_analysis()["flops"]


def test_a_scan_costs_its_body_times_its_length():
    plan = jaxrt.Plan(lambda xs: jax.lax.scan(lambda h, x: (h @ x, None), xs[0], xs)[0], "f32[T,4,4]")
    assert plan.describe(T=7).flops == 7 * 2 * 4**3


def test_peak_bytes_counts_only_what_is_alive_at_once():
    def model(x, up, down):
        return jnp.tanh(jnp.tanh(x @ up) @ down) @ up

    plan = jaxrt.Plan(model, "f32[B,32]", "f32[32,512]", "f32[512,32]")
    arguments, wide, narrow = 256 * 32 + 2 * 32 * 512, 256 * 512, 256 * 32
    assert plan.describe(B=256).peak_bytes == 4 * (arguments + wide + narrow)


def test_only_buffers_that_the_plan_owns_are_ever_read_write():
    weight = jnp.ones(3)
    plan = jaxrt.Plan(lambda c, x: (c * weight + x, x), "f32[3]", carry=jnp.zeros(3))
    product, total = ([tensor.status for tensor in op.inputs] for op in plan.describe().operations)
    assert product == total == [TensorStatus.READ_WRITE, TensorStatus.READ_ONLY]


def test_operations_name_their_layer_and_the_users_line():
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(4, 2, rngs=nnx.Rngs(1)))
    operations = jaxrt.Plan(lambda m, x: m(x), "f32[B,3]", bind={"m": model}).describe(B=1).operations
    assert [op.layer for op in operations if op.primitive == "dot_general"] == ["m.layers.0", "m.layers.2"]
    assert all(op.source.startswith("test_describe.py:") for op in operations)


@pytest.mark.parametrize("dtype", ["bfloat16", np.int8, jax.random.key(0).dtype])
def test_a_description_survives_json(dtype):
    tensor = TensorDescription(3, (2, 0), TensorStatus.NOT_INIT, dtype)
    assert TensorDescription.from_json(tensor.to_json()) == tensor
    with pytest.raises(jaxrt.Error, match="not the JSON"):
        TensorDescription.from_json("{}")
