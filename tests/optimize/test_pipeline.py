"""The passes together, on models that are just large enough for the kernels."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrt
from jaxrt import kernels
from tests.models import tiny
from tests.optimize.passes import assert_close, needs_kernels, normal

SIZES = {"depth": 1, "width": 256, "mlp_width": 700, "vocabulary": 5000}
IDS = np.random.default_rng(0).integers(0, 5000, (1, 21), np.int32)


def llama():
    return tiny.llama(dtype=jnp.bfloat16, head_width=64, **SIZES)


def eager(model, *inputs):
    return nnx.jit(lambda model, *x: model(*x))(model, *inputs)


def live_bytes():
    gc.collect()
    return sum(
        {x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays() if len(x.devices()) == 1}.values()
    )


@pytest.mark.parametrize(("build", "inputs"), [(tiny.bert, (IDS, IDS % 3)), (tiny.gpt2, (IDS,))])
def test_a_plan_equals_its_model(fired, build, inputs):
    model = build(**SIZES)
    assert_close(jaxrt.Plan(model, *inputs).run(*inputs), eager(model, *inputs), 1e-4)
    assert {"native_products", "native_attention", "native_norms"} <= fired or not kernels.available(
        "product"
    )


def test_a_stream_begun_with_kernels_goes_on_without_them_and_in_a_pool(monkeypatch):
    model = llama()
    wanted = eager(model, IDS)
    plan = jaxrt.Plan(model, "i32[1,T]").pulse("T", 1, capacity=600)
    stream = plan.session()
    assert_close(stream.push(IDS[:, :16]), wanted[:, :16], 1e-4)
    assert_close(stream.push(IDS[:, 16:17]), wanted[:, 16:17], 1e-4)

    pool = plan.pool(3)
    late, fresh = pool.open(stream.freeze()), pool.open()
    outputs = pool.push({late: IDS[:, 17:18], fresh: IDS[:, :1]})
    assert_close([outputs[late], outputs[fresh]], [wanted[:, 17:18], wanted[:, :1]], 1e-4)

    monkeypatch.setenv("JAXRT_KERNELS", "off")
    resumed = jaxrt.Plan(model, "i32[1,T]").pulse("T", 1, capacity=600).session(stream.freeze())
    assert_close(resumed.push(IDS[:, 17:18]), wanted[:, 17:18], 1e-4)


@needs_kernels
@pytest.mark.slow
def test_a_plan_holds_its_matrices_once_and_can_still_show_them():
    before = live_bytes()
    model = llama()
    size = live_bytes() - before
    plan = jaxrt.Plan(model, "i32[1,T]")
    wanted = np.array(plan.run(IDS))
    plan.run(IDS[:, :1]).block_until_ready()
    assert plan.weights["embed.embedding"] is model.embed.embedding.get_value()
    del model
    assert live_bytes() - before < 1.1 * size

    assert_close(jax.jit(lambda ids: plan.step(plan.init(), ids)[1])(IDS), wanted, 1e-4)
    for name, original in jaxrt.flatten_state(llama()).tensors:
        np.testing.assert_array_equal(plan.weights[name], original, strict=True)


def test_the_only_cache_is_the_streams_own():
    plan = jaxrt.Plan(llama(), "i32[1,T]")
    before = live_bytes()
    pulsed = plan.pulse("T", 1, capacity=1 << 15)
    stream = pulsed.session()
    stream.push(IDS[:, :1]).block_until_ready()
    cache = stream.state.nbytes
    assert live_bytes() - before < 1.5 * cache
    del stream
    assert live_bytes() - before < 0.5 * cache


def test_new_weights_that_no_longer_fit_16_bits_are_not_rounded(fired):
    x, matrix = normal(1, (2, 1500), (1500, 1500))
    narrow = matrix.astype(jnp.bfloat16).astype(np.float32)
    plan = jaxrt.Plan(lambda w, x: x @ w["m"], x, bind={"w": {"m": narrow}})
    assert_close(plan.run(x), x @ narrow, 5e-4)
    assert_close(plan.with_weights({"w.m": matrix}).run(x), x @ matrix, 5e-4)
    assert "native_products" in fired or not kernels.available("product")
