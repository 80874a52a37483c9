import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrt

from ..checks import assert_close, later, weight


def filtered(x):
    return jnp.convolve(jnp.pad(x, 3, "reflect"), weight(7), "valid")


def stateless(x):
    return jnp.tanh(x)


def framed(library):
    def model(x):
        starts = library.arange((len(x) - 6) // 4 + 1) * 4
        return x[starts[:, None] + library.arange(6)] @ weight(6)

    return model


def overlap_added(x):
    places = jnp.arange(len(x))[:, None] * 3 + jnp.arange(5)
    return jnp.zeros(3 * len(x) + 2).at[places].add(x[:, None] * weight(5))


def patterned(x):
    return x * np.resize(np.float32([1, 2, 5]), len(x))


def windowed(x):
    distance = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
    return jax.nn.softmax(jnp.where((distance >= -1) & (distance < 4), x[:, None] * x, -jnp.inf)) @ x


ENDLESS = [filtered, stateless, framed(jnp), framed(np), overlap_added, patterned, windowed]


@pytest.mark.parametrize("model", ENDLESS)
def test_a_model_that_counts_no_position_runs_on_from_lap_to_lap(model):
    x = np.random.default_rng(0).normal(size=203).astype(np.float32)
    pulsed = jaxrt.Plan(model, "f32[T]").pulse("T", 4)
    assert pulsed.schedule.limit > 48000 * 3600 * 24 * 365 * 1000
    # The second lap ends within the middle push, and at the end of the last.
    for laps, back in ((2, 24), (1001, 24), (1001, 48)):
        stream = pulsed.session()
        head = stream.push(x[:60])
        stream = later(stream, skipped := laps * pulsed.schedule.lap - back)
        middle = stream.push(x[60:130])
        stream = stream.freeze().unfreeze()
        assert stream.frames == 130 + 4 * skipped > 2**29 // 4
        assert_close(np.concatenate([head, middle, stream.push(x[130:]), stream.flush()]), model(x))


def test_a_pool_and_a_pure_step_count_laps_too():
    x = np.random.default_rng(0).normal(size=40).astype(np.float32)
    pulsed = jaxrt.Plan(lambda x: x - jnp.pad(x, (1, 0))[:-1], "f32[T]").pulse("T", 1)
    stream, want, pool = pulsed.session(), np.diff(x, prepend=np.float32(0)), pulsed.pool(2)
    stream.push(x[:10])
    old = later(stream, 9 * pulsed.schedule.lap - 20)
    state, y = pulsed.step(old.state, x[10:])
    lane = pool.open(old.freeze())
    assert_close(y, want[10:])
    assert_close(pool.push({lane: x[10:]})[lane], want[10:])
    assert pulsed.session(state).frames == pool.freeze(lane).unfreeze().frames == old.frames + 30


def test_a_position_lasts_as_long_as_its_own_rate_allows_and_then_changes_nothing():
    def model(x):
        frames = x.reshape(-1, 480).mean(1)
        return frames + jnp.arange(len(frames)) % 1000

    pulsed = jaxrt.Plan(model, "f32[T]", sizes={"T": 960}).pulse("T", 480)
    last = pulsed.schedule.limit // 480
    assert 2**31 > last > 0.9 * 2**31
    stream = later(pulsed.session(), last - 3)
    with pytest.raises(jaxrt.InputError, match=r"position that the model counts at test_lifetime.py.*int32"):
        stream.push(np.zeros(4 * 480, np.float32))
    assert np.isnan(pulsed.step(stream.state, np.zeros(4 * 480, np.float32))[1]).all()
    want = np.float32(np.arange(last - 3, last) % 1000)
    assert_close(pulsed.step(stream.state, np.zeros(3 * 480, np.float32))[1], want)
    assert_close(stream.push(np.zeros(3 * 480, np.float32)), want)


def test_an_index_that_is_clipped_must_fit_an_int32():
    def model(x):
        return x[jnp.maximum(jnp.arange(len(x) // 8) * 8 - 2, 0)]

    assert 2**31 > jaxrt.Plan(model, "f32[T]").pulse("T", 8).schedule.limit > 0.9 * 2**31


def test_a_state_without_laps_or_lost_parts_resumes():
    pulsed = jaxrt.Plan(jnp.cumsum, "f32[T]").pulse("T", 1)
    stream = pulsed.session()
    stream.push(np.ones(5, np.float32))
    state = stream.state
    del state.states["laps"], state.states["lost.0"]
    state.states["position"] = np.int32(2 * 10**9)
    stream = pulsed.session(state)
    assert_close(stream.push(np.ones(2, np.float32)), np.float32([6, 7]))
    assert stream.frames == 2 * 10**9 + 2


SUMS = {
    "cumsum": (jnp.cumsum, np.cumsum),
    "associative": (lambda x: jax.lax.associative_scan(jnp.add, x), np.cumsum),
    "cumlogsumexp": (jax.lax.cumlogsumexp, np.logaddexp.accumulate),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in SUMS), ("cumsum", "bfloat16"), ("cumsum", "complex64")],
)
def test_a_running_sum_stays_within_a_rounding_of_the_true_one(name, dtype):
    (model, exact), dtype = SUMS[name], jnp.dtype(dtype)
    x = np.full(6000, 0.3).astype(dtype)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("T"), dtype)
    stream = jaxrt.Plan(model, spec).pulse("T", 1).session()
    got = np.concatenate([stream.push(x[i : i + 1]) for i in range(len(x))])
    want = exact(x.real.astype(np.float64))
    np.testing.assert_allclose(got.real.astype(np.float64), want, rtol=2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", SUMS)
def test_a_running_sum_passes_infinities_on_as_the_whole_model_does(name):
    x = np.float32([-np.inf if name == "cumlogsumexp" else 0, 1, -1e30, 2, np.inf, 3])
    stream = jaxrt.Plan(SUMS[name][0], "f32[T]").pulse("T", 1).session()
    assert_close(np.concatenate([stream.push(x[i : i + 1]) for i in range(len(x))]), SUMS[name][1](x))


def test_a_running_sum_keeps_the_smallest_numbers_of_float16():
    x, stream = np.full(40, 2.0**-20, np.float16), jaxrt.Plan(jnp.cumsum, "f16[T]").pulse("T", 1).session()
    np.testing.assert_array_equal(np.concatenate([stream.push(frame) for frame in x[:, None]]), np.cumsum(x))


@pytest.mark.parametrize("model", [framed(jnp), framed(np), overlap_added, windowed])
def test_int64_indices_and_distances_give_no_lifetime_either(model):
    x = np.random.default_rng(0).normal(size=51).astype(np.float32)
    with jax.enable_x64():
        pulsed = jaxrt.Plan(model, "f32[T]").pulse("T", 4)
        stream = pulsed.session()
        head = stream.push(x[:32])
        # An int32 position would wrap in the next push.
        stream = later(stream, 2**31 // 4 - 10)
        assert_close(np.concatenate([head, stream.push(x[32:]), stream.flush()]), model(x))
