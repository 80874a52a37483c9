import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import XS, Memory, turns


def test_a_walk_can_stop_anywhere_and_finish_in_a_fork(plan):
    want, session = turns(Memory()), plan.session()
    forks = [session.freeze() for _ in session.walk(XS[0])]
    assert_allclose(session.finish(), want[0], atol=1e-6)
    assert len(forks) == len(plan.describe().operations)
    assert max(len(fork.values) for fork in forks) < len(forks) / 3
    for fork in (frozen.unfreeze() for frozen in forks[::4]):
        with pytest.raises(jaxrt.Error, match="finish"):
            fork.run(XS[1])
        assert_allclose(fork.finish(), want[0], atol=1e-6)
        assert_allclose(turns(fork.run, XS[1:]), want[1:], atol=1e-6)
    assert_allclose(turns(session.run, XS[1:]), want[1:], atol=1e-6)


def test_a_walk_yields_each_operations_own_result():
    session = jaxrt.Plan(lambda x: jnp.sin(jnp.exp(x)), "f32[2,3]").session()
    seen = {operation.primitive: outputs[0] for operation, outputs in session.walk(XS[0])}
    assert_allclose(seen["exp"], np.exp(XS[0]), rtol=1e-6)
    assert_allclose(seen["sin"], np.sin(np.exp(XS[0])), atol=1e-6)
    assert session.turns == 1


def test_a_turn_without_inputs_stays_open_on_disk(tmp_path):
    plan = jaxrt.Plan(lambda c: (c + 1, c * 2), carry=1.0)
    session = plan.session()
    next(session.walk())
    session.freeze().save(tmp_path / "s")
    assert plan.restore(tmp_path / "s").finish() == 2


def test_a_walk_cannot_go_on_once_its_turn_is_over(plan):
    session = plan.session()
    with pytest.raises(jaxrt.Error, match="no turn to finish"):
        session.finish()
    walk = session.walk(XS[0])
    session.finish()
    with pytest.raises(jaxrt.Error, match="finished or reset"):
        next(walk)
