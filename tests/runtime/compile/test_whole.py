import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrt
from jaxrt import kernels
from jaxrt.runtime.compile.whole import addresses
from jaxrt.runtime.placement import Placement
from tests.optimize.passes import normal

pytestmark = pytest.mark.skipif(not kernels.available("product"), reason="the kernels are not built, or off")


def layers(weights, total, x):
    for matrix, bias in weights:
        x = jnp.tanh(x @ matrix + bias)
    return total + x[0, :5], x


WEIGHTS = [(normal(seed, (900, 900))[0] / 30, normal(seed, (900,))[0]) for seed in range(3)]


def test_a_native_step_is_one_call_that_follows_its_weights():
    plan = jaxrt.Plan(layers, "f32[2,900]", bind={"w": WEIGHTS}, carry=np.ones(5, np.float32))
    (x,) = normal(9, (2, 900))
    text = plan._runner.call((x.shape,)).run.program.compiled.executable.as_text()
    assert text.count("custom-call(") == 1
    others = [(matrix * 0.5, -bias) for matrix, bias in WEIGHTS]
    values = {f"w.{i}.{j}": leaf for i, pair in enumerate(others) for j, leaf in enumerate(pair)}
    for session, weights in ((plan.session(), WEIGHTS), (plan.with_weights(values).session(), others)):
        total, want = layers(weights, np.ones(5), x)
        np.testing.assert_allclose(session.run(x), want, atol=1e-4)
        np.testing.assert_allclose(session.extract("carry"), total, atol=1e-4)


def test_a_queued_call_keeps_the_buffers_that_it_has_the_addresses_of():
    buffer = jnp.arange(1000.0)
    table, alive = addresses([buffer], Placement.of("cpu")), weakref.ref(buffer)
    assert np.asarray(table).view(np.uint64)[0] == buffer.unsafe_buffer_pointer()
    # This shares the table's memory on the device, as a call does, and is no reference to it in Python.
    view = jax.dlpack.from_dlpack(table)
    del buffer, table
    gc.collect()
    assert alive() is not None
    del view
    jnp.zeros(1).block_until_ready()  # JAX lets go of host memory at its next call.
    gc.collect()
    assert alive() is None
