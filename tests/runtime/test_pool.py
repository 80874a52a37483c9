import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import XS, Memory, turns


def test_a_nan_stays_in_its_lane_and_goes_with_it(plan):
    pool, want = plan.pool(2), turns(Memory())
    sick, well = pool.open(), pool.open()
    for x, y in zip(XS[:3], want, strict=False):
        assert_allclose(pool.run({sick: x * np.nan, well: x})[well], y, atol=1e-6)
    pool.close(sick)
    fresh = pool.open()
    assert_allclose(turns(lambda x: pool.run({fresh: x})[fresh]), want, atol=1e-6)
    assert_allclose(turns(pool.freeze(well).unfreeze().run, XS[3:]), want[3:], atol=1e-6)


def test_lanes_may_differ_in_shape():
    pool = jaxrt.Plan(lambda c, x: (c + x.sum(), c + x), "f32[T]", carry=jnp.zeros(())).pool(3)
    lanes = [pool.open() for _ in range(3)]
    for turn in range(2):
        outputs = pool.run({lane: np.ones(size) for lane, size in zip(lanes, (2, 5, 2), strict=True)})
        assert [y.tolist() for y in outputs.values()] == [[1 + turn * size] * size for size in (2, 5, 2)]


def test_a_refused_call_advances_no_lane(plan):
    pool = plan.pool(2)
    good, other = pool.open(), pool.open()
    with pytest.raises(jaxrt.Error, match="all 2 lanes"):
        pool.open()
    with pytest.raises(jaxrt.InputError, match=r"Lane\(row=1\).*rank"):
        pool.run({good: XS[0], other: XS})
    with pytest.raises(jaxrt.InputError, match="takes a dict"):
        pool.run([XS[0], XS[0]])
    pool.close(other)
    pool.open()
    with pytest.raises(jaxrt.InputError, match="closed"):
        pool.run({good: XS[0], other: XS[0]})
    assert_allclose(pool.run({good: XS[0]})[good], Memory()(XS[0]), atol=1e-6)


def test_a_model_that_vmap_would_change_or_cannot_run_is_refused():
    with pytest.raises(jaxrt.Error, match="first lane's key<rbg>"):
        jaxrt.Plan(lambda key: (key, jax.random.normal(key)), carry=jax.random.key(0, impl="rbg")).pool(2)
    pool = jaxrt.Plan(lambda x: jax.pure_callback(np.sin, x, x), "f32[]").pool(2)
    with pytest.raises(jaxrt.Error, match="vmap_method"):
        pool.run({pool.open(): 1.0})
