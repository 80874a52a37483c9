import copy
import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrt
from tests.runtime.subjects import LARGE, XS, Memory, turns


def test_importing_jaxrt_imports_neither_flax_nor_orbax():
    code = "import sys, jaxrt; jaxrt.Plan; assert not {'flax', 'orbax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_snapshots_of_every_kind_outlive_their_session(plan):
    want, session = turns(Memory()), plan.session()
    turns(session.run, XS[:3])
    state, frozen = session.state, session.freeze()
    assert_allclose(turns(session.run, XS[3:]), want[3:], atol=1e-6)
    session.close()
    pickled = pickle.loads(pickle.dumps(frozen))
    for snapshot in (state, state.clone(), frozen, copy.deepcopy(frozen), pickled, frozen):
        resumed = plan.session(snapshot)
        assert resumed.turns == 3
        assert_allclose(turns(resumed.run, XS[3:]), want[3:], atol=1e-6)
    with pytest.raises(jaxrt.Error, match=r"plan\.session\(state\)"):
        pickled.unfreeze()
    with pytest.raises(jaxrt.Error, match="closed"):
        session.run(XS[0])


def test_a_frozen_state_is_immutable_and_has_key_paths(plan):
    frozen = plan.session().freeze()
    with pytest.raises(dataclasses.FrozenInstanceError, match="turns"):
        frozen.turns = 1
    with pytest.raises(TypeError, match="assignment"):
        frozen.tensors["last"] = 0
    paths = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(frozen)}
    assert {".tensors['last']", ".turns"} <= paths
    assert frozen.nbytes == 4 * (LARGE + 6) + 8 + 4 + 4
    assert jaxrt.SessionState(scratch="cache").clone().scratch is None


def test_large_state_is_updated_in_place():
    session = jaxrt.Plan(lambda c, x: (c.at[0].add(x), c[0]), "f32[]", carry=jnp.zeros(LARGE)).session()
    addresses = set()
    for _ in range(4):
        session.run(1.0).block_until_ready()
        addresses.add(session._moment.buffers[0].unsafe_buffer_pointer())
    assert len(addresses) == 1


def test_update_reset_and_extract(plan):
    model, session = Memory(), plan.session()
    model.last[...] = jnp.ones((2, 3))
    session.update({"last": np.ones((2, 3))})
    assert_allclose(session.run(XS[0]), model(XS[0]), atol=1e-6)
    assert_allclose(session.extract()(XS[1]), model(XS[1]), atol=1e-6)
    for change, message in [
        ({"lost": 1}, "'last'"),
        ({"last": np.ones(3)}, "shape"),
        ({"mix.bias": 1}, "weight"),
    ]:
        with pytest.raises(jaxrt.Error, match=message):
            session.update(change)
    seeded = plan.session(seed=5)
    first = turns(seeded.run)
    seeded.reset()
    assert seeded.turns == 0
    assert_array_equal(turns(seeded.run), first)


def test_with_weights_compiles_nothing_and_leaves_sessions_alone(plan):
    session = plan.session()
    session.run(XS[0])
    before = plan.compilations
    assert_allclose(turns(plan.with_weights(Memory(1)).session().run), turns(Memory(1)), atol=1e-6)
    model = Memory()
    model.mix.bias[...] = jnp.ones(3)
    assert_allclose(
        plan.with_weights({"m": {"mix.bias": np.ones(3)}}, "m").run(XS[0]), model(XS[0]), atol=1e-6
    )
    assert_allclose(turns(session.run, XS[1:]), turns(Memory())[1:], atol=1e-6)
    assert plan.compilations == before
    for source, message in [({"mix.bais": np.ones(3)}, "'mix.bias'"), (Memory().mix, "lacks")]:
        with pytest.raises(jaxrt.InputError, match=message):
            plan.with_weights(source)


def test_compile_makes_the_first_turn_free_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("jaxrt.runtime.engine.PROGRAMS", 2)
    monkeypatch.setattr("jaxrt.runtime.turns.PROGRAMS", 2)
    plan = jaxrt.Plan(jnp.tanh, "f32[T]").compile(T=1)
    for length, compiled in [(1, 1), (2, 2), (3, 3), (3, 3), (1, 4)]:
        plan.run(np.ones(length))
        assert plan.compilations == compiled
    with pytest.raises(jaxrt.InputError, match="no size was given for T"):
        plan.compile()


def test_step_keeps_types_and_custom_derivatives(plan):
    state, _ = plan.step(plan.init(), XS[0])
    assert jax.tree.map(jax.typeof, state).__dict__ == jax.tree.map(jax.typeof, plan.init()).__dict__
    assert_allclose(turns(plan.session(state).run, XS[1:]), turns(Memory())[1:], atol=1e-6)

    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, t: (jnp.round(*x), 3 * t[0]))
    through = jaxrt.Plan(jax.jit(rounded), "f32[]")
    assert jax.grad(lambda x: through.step(through.init(), x)[1])(0.3) == 3
    with pytest.raises(jaxrt.InputError, match=r"plan\.step"):
        jax.jit(through.run)(0.3)


@pytest.mark.parametrize("size", [1, LARGE])
def test_after_a_failure_on_the_device_a_session_is_intact_or_says_so(size):
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def model(total, x):
        total = total + jax.pure_callback(check, x, x)
        return total, total[0]

    session = jaxrt.Plan(model, "f32[]", carry=jnp.zeros(size)).session()
    session.run(1.0)
    with pytest.raises(jaxrt.Error, match="negative"):
        session.run(-1.0)
    if size == LARGE:
        with pytest.raises(jaxrt.Error, match=r"reset\(\)"):
            session.run(1.0)
        session.reset()
        session.run(1.0)
    assert session.run(1.0) == 2


def test_threads_take_turns_on_one_session():
    session = jaxrt.Plan(lambda c: (c + 1, c[0]), carry=jnp.zeros(LARGE)).session()

    def work(index):
        return float(session.run()), index % 7 or session.freeze()

    with ThreadPoolExecutor(8) as threads:
        assert sorted(seen for seen, _ in threads.map(work, range(200))) == list(range(200))


def test_a_saved_state_resumes_only_where_it_fits(plan, tmp_path):
    session = plan.session()
    turns(session.run, XS[:2])
    session.freeze().save(tmp_path / "s", weights=True)
    assert_allclose(jaxrt.load(tmp_path / "s", Memory(9))(XS[2]), turns(Memory())[2], atol=1e-6)
    assert_array_equal(turns(plan.restore(tmp_path / "s").run), turns(session.run))
    other = plan.with_weights({"mix.bias": np.ones(3)})
    with pytest.raises(jaxrt.CheckpointError, match="check_weights=False"):
        other.restore(tmp_path / "s")
    assert other.restore(tmp_path / "s", check_weights=False).turns == 2
    with pytest.raises(jaxrt.CheckpointError, match=r"unused +last"):
        jaxrt.Plan(jnp.tanh, "f32[2,3]").restore(tmp_path / "s")
