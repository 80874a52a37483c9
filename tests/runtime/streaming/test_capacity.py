import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import attend, sequence, smooth


def within(x, window):
    distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
    seen = (distance >= 0) & (distance < window)
    return jax.nn.softmax(jnp.where(seen, x @ x.swapaxes(1, 2), -jnp.inf)) @ jnp.tanh(x)


MODELS = {
    "a cache": attend,
    "delays around caches": lambda x: smooth(attend(smooth(x))),
    "a window that only the larger capacity exceeds": lambda x: attend(within(within(x, 3), 20)),
}


def pulsed(name, capacity, size=1):
    return jaxrt.Plan(MODELS[name], "f32[1,T,3]").pulse("T", size, capacity=capacity)


@pytest.mark.parametrize("name", MODELS)
def test_a_full_stream_goes_on_with_a_larger_capacity(name, tmp_path):
    x, small, large = sequence(40), pulsed(name, 13, 2), pulsed(name, 40, 2)
    stream, pool = small.session(), large.pool(2)
    head = stream.push(x[:, :13])
    with pytest.raises(jaxrt.InputError, match="larger capacity"):
        stream.push(x[:, 13:14])
    stream.freeze().save(tmp_path / "state")
    grown, lane = large.restore(tmp_path / "state"), pool.open(stream.freeze())
    for tail in (
        [grown.push(x[:, 13:]), grown.flush()],
        [pool.push({lane: x[:, 13:]})[lane], pool.close(lane)],
    ):
        assert_allclose(np.concatenate([head, *tail], 1), MODELS[name](x), atol=1e-5)


def test_a_state_goes_into_a_smaller_capacity_only_if_it_fits(tmp_path):
    x, stream = sequence(12), pulsed("a cache", 64).session()
    pulsed("a cache", 10).export(tmp_path / "plan")
    small, head = jaxrt.Plan.load(tmp_path / "plan"), stream.push(x[:, :6])
    tail = small.session(stream.freeze()).push(x[:, 6:10])
    assert_allclose(np.concatenate([head, tail], 1), attend(x[:, :10]), atol=1e-5)
    stream.push(x[:, 6:11])
    with pytest.raises(jaxrt.CheckpointError, match=r"has 11 frames, and this plan takes 10: its capacity"):
        small.session(stream.freeze())
    assert_allclose(stream.push(x[:, 11:]), attend(x)[:, 11:], atol=1e-5)


def test_another_model_with_caches_of_the_same_width_is_still_refused():
    stream = jaxrt.Plan(lambda x: attend(jnp.sin(x)), "f32[1,T,3]").pulse("T", 1, capacity=8).session()
    stream.push(sequence(4))
    with pytest.raises(jaxrt.CheckpointError, match="does not fit this plan"):
        pulsed("a cache", 16).session(stream.freeze())


def test_a_window_that_has_dropped_frames_does_not_resume_as_a_cache():
    def plan(window, capacity):
        return jaxrt.Plan(lambda x: within(x, window), "f32[1,T,3]").pulse("T", 1, capacity=capacity)

    x, stream, wide = sequence(6), plan(5, None).session(), plan(100, 16)
    stream.push(x[:, :4])
    assert_allclose(wide.session(stream.freeze()).push(x[:, 4:]), within(x, 100)[:, 4:], atol=1e-5)
    stream.push(x[:, 4:5])
    with pytest.raises(jaxrt.CheckpointError, match="only a window"):
        wide.session(stream.freeze())
