"""A stream does not silently part from its model under new weights or under a derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt

X = np.arange(1, 13, dtype=np.float32)


def shortcut(p, x):
    return x + p["bias"] if len(x) < 3 else x


def harmless(p, x):
    return x + p["bias"] * 1 if len(x) < 3 else x + p["bias"]


def pulsed(model):
    return jaxrt.Plan(model, "f32[T]", bind={"p": {"bias": jnp.zeros(())}}).pulse("T", 1)


def test_a_short_length_is_tried_again_on_new_weights():
    plan = pulsed(shortcut)
    assert_allclose(plan.run(X[:2]), X[:2])
    other = plan.with_weights({"p.bias": 1.0})
    with pytest.raises(jaxrt.InputError, match="cannot end at T=2"):
        other.run(X[:2])
    assert_allclose(other.run(X), X)
    assert_allclose(other.with_weights({"p.bias": 0.0}).run(X[:2]), X[:2])
    assert_allclose(plan.run(X[:2]), X[:2])


def test_new_weights_that_pass_the_trial_compile_no_step():
    plan = pulsed(harmless)
    plan.run(X[:2])
    before = plan.compilations
    assert_allclose(plan.with_weights({"p.bias": 1.0}).run(X[:2]), X[:2] + 1)
    assert plan.compilations == before


@pytest.mark.filterwarnings("error")
def test_an_exported_stream_warns_where_it_cannot_try_new_weights(tmp_path):
    pulsed(shortcut).export(tmp_path / "plan")
    loaded = jaxrt.Plan.load(tmp_path / "plan")
    other = loaded.with_weights({"p.bias": 1.0})
    assert_allclose(loaded.run(X[:2]), other.run(X)[:2])
    with pytest.warns(UserWarning, match="checked only on the exported weights"):
        other.run(X[:2])


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))


@jax.custom_gradient
def reversed_gradient(x):
    return x, jnp.negative


def in_a_loop(x):
    return jax.lax.scan(lambda total, frame: (total + rounded(frame), total), 0.0, x)[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [rounded, reversed_gradient, in_a_loop])
def test_a_lost_custom_derivative_warns_only_when_it_is_taken(model):
    plan = jaxrt.Plan(lambda x: model(x), "f32[T]").pulse("T", 4)
    assert_allclose(plan.step(plan.init(), X)[1], model(X))
    with pytest.warns(UserWarning, match="ignores the custom derivative at test_stream_meaning.py"):
        jax.grad(lambda x: plan.step(plan.init(), x)[1].sum())(X)


@pytest.mark.filterwarnings("error")
def test_jaxs_own_rules_give_their_gradients_without_a_warning():
    def model(x):
        return jax.nn.softplus(jax.nn.relu(jnp.cumsum(x - 3.3)))

    plan = jaxrt.Plan(model, "f32[T]").pulse("T", 4)
    got = jax.grad(lambda x: plan.step(plan.init(), x)[1].sum())(X)
    assert_allclose(got, jax.grad(lambda x: model(x).sum())(X), rtol=1e-5)


def test_a_stream_that_has_lost_its_last_frames_does_not_end_on_them():
    def model(x):
        return jnp.pad(x, (0, -len(x) % 4), "reflect").reshape(-1, 4).mean(1)

    pulsed, x = jaxrt.Plan(model, "f32[T]").pulse("T", 4), np.arange(401, dtype=np.float32) ** 0.5
    stream = pulsed.session()
    head = stream.push(x[:40])
    old = stream.state
    old.states = {name: leaf for name, leaf in old.states.items() if name not in pulsed.schedule.optional}
    stream.push(-x[40:60])
    stream.truncate(40)
    for lacking in (stream, pulsed.session(old)):
        lacking.push(x[40:41])
        for same in (lacking, lacking.freeze().unfreeze()):
            with pytest.raises(jaxrt.InputError, match=r"lacks the frames.*Push \d+ more"):
                same.flush()
        pieces = [head, lacking.push(x[41:]), lacking.freeze().unfreeze().flush()]
        np.testing.assert_allclose(np.concatenate(pieces), model(x), rtol=1e-6)
    assert pulsed.step(old, x[40:44])[0].states["unkept"] > 0


def test_a_running_maximum_starts_low_in_a_dtype_without_infinity():
    x = np.float32([-3, -4, 2, 1]).astype(jnp.float8_e4m3fn)
    pulsed = jaxrt.Plan(jax.lax.cummax, jax.ShapeDtypeStruct(jax.export.symbolic_shape("T"), x.dtype)).pulse(
        "T", 1
    )
    assert pulsed.run(x).tolist() == [-3, -3, 2, 2]
