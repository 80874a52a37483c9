import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt import Plan
from jaxrt.graph import body
from jaxrt.graph.markers import filled
from jaxrt.optimize import Target
from jaxrt.optimize.machine.fusion import fuse, is_small
from tests.optimize.machine.checks import check, kinds, normal
from tests.optimize.passes import applied


def layers(x, w):
    return jnp.tanh(jnp.tanh(x @ w + w[0]) @ w.T)


def test_what_has_no_rule_stays_between_two_calls():
    def model(x, w):
        return layers(lax.sort(layers(x, w)) + x, w)

    check(model, normal(3, 5), weights={"w": normal(5, 5)}, leaves=["ffi_call", "sort", "ffi_call"])


def test_calls_that_read_the_same_weights_share_them():
    def model(x, w):
        return layers(lax.sort(layers(x, w)), w)

    x, weights = normal(3, 5), {"w": normal(5, 5)}
    check(model, x, weights=weights, leaves=["ffi_call", "sort", "ffi_call"])
    assert len(applied([fuse], model, x, **weights).graph.weights) == 1


def test_large_work_and_the_little_that_xla_can_fuse_with_it_are_left_alone():
    check(lambda x, b: x * jnp.exp(b) + 1, normal(300, 40), normal(1, 40), leaves=["exp", "mul", "add"])


def test_a_long_loop_over_a_few_numbers_is_left_to_xla():
    def model(x, xs):
        return lax.scan(lambda h, x: (h / 2 + x, h), x, xs)

    check(model, normal(2), normal(256, 2), leaves=["scan"])
    check(model, normal(2), normal(16, 2))
    check(model, normal(128), normal(256, 128))


def test_such_a_loop_parts_other_work_only_if_it_is_very_long():
    def model(x, xs, w):
        return layers(lax.scan(lambda h, x: (h / 2 + x, None), layers(x, w), xs)[0], w)

    weights = {"w": normal(2, 2)}
    check(model, normal(2), normal(256, 2), weights=weights)
    check(model, normal(2), normal(999, 2), weights=weights, leaves=["ffi_call", "scan", "ffi_call"])


def test_other_dtypes_are_left_to_xla():
    check(lambda x: x * x, normal(4).astype(jnp.bfloat16), leaves=["mul"])


def test_tiny_narrow_weights_are_widened_once():
    weights = {"u": normal(5, 5).astype(jnp.bfloat16), "w": (9 * normal(5, 5)).astype(np.int8)}
    check(lambda x, u, w: x @ u.astype(np.float32) @ w.astype(np.float32), normal(3, 5), weights=weights)


def test_effects_keep_their_order():
    seen = []

    def model(x, w):
        jax.debug.callback(lambda y: seen.append("late"), layers(x, w), ordered=True)
        jax.debug.callback(lambda y: seen.append("early"), x, ordered=True)
        return x

    (result := applied([fuse], model, normal(3, 5), w=normal(5, 5)))()
    jax.effects_barrier()
    assert kinds(result.graph)[0] == "ffi_call"
    assert seen == ["late", "early"]


def test_weights_become_one_whose_name_follows_its_layout():
    def names(model, rows):
        weights = {"u": normal(20, 20), "w": normal(20, 20)}
        return list(applied([fuse], model, normal(rows, 20), **weights).graph.weights)

    (name,) = names(lambda x, u, w: x @ u @ w, 8)
    assert names(lambda x, u, w: x @ u @ w, 9) == [name]
    assert names(lambda x, u, w: x @ u @ w.T, 8) != [name]


def test_nothing_is_fused_without_native_kernels(monkeypatch):
    def fired(native):
        return applied([fuse], layers, normal(3, 5), w=normal(5, 5), target={"native": native}).fired

    assert fired(True) and not fired(False)
    monkeypatch.setenv("JAXRT_KERNELS", "off")
    assert not fired(True)


def test_a_graph_with_a_large_product_or_cache_is_not_small():
    def small(fn, *shape):
        return is_small(body(jax.make_jaxpr(fn)(normal(*shape))), Target("cpu", native=True))

    assert small(lambda x: filled(x, jnp.int32(3), 0) @ x, 20, 20)
    assert not small(lambda x: x @ x, 200, 200)
    assert not small(lambda x: filled(x, jnp.int32(3), 0) @ x[0], 2000, 20)


def test_a_plan_takes_new_weights_and_its_lanes_stay_apart(fired):
    def step(w, total, x):
        total = total + layers(x, w["w"])
        return total, total

    w, other, x = normal(5, 5), normal(5, 5), normal(3, 5)
    plan = Plan(step, x, bind={"w": {"w": w}}, carry=np.zeros_like(x))
    np.testing.assert_allclose(plan.run(x), layers(x, w), atol=1e-5)
    np.testing.assert_allclose(plan.with_weights({"w.w": other}).run(x), layers(x, other), atol=1e-5)
    assert plan.compilations == 1 and "fuse" in fired

    pool = plan.pool(3)
    sound, poisoned, paused = (pool.open() for _ in range(3))
    pool.run({sound: x, poisoned: x * np.nan})
    results = pool.run({sound: x, poisoned: x, paused: x})
    np.testing.assert_allclose(results[sound], 2 * layers(x, w), atol=1e-5)
    np.testing.assert_allclose(results[paused], layers(x, w), atol=1e-5)
    assert np.isnan(results[poisoned]).all()
