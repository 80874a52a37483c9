"""Models that notice a symbolic size, under buckets and in artifacts."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxrt
from jaxrt.models import GPT2, GPT2Config


def by_isinstance(x):
    return x * 2 if isinstance(x.shape[0], int) else x


def by_local(x):
    (length,) = x.shape
    if not isinstance(length, numbers.Integral):
        length = 1
    return x * length


def by_type(x):
    (length,) = x.shape
    return x + (type(length) is int)


def by_generator(x):
    sizes = x.shape
    return x * 3 if all(isinstance(size, int) for size in sizes) else x


def by_asking(x):
    return x if jax.export.is_symbolic_dim(x.size) else -x


def by_catching(x):
    try:
        is_long = x.shape[0] > 5
    except Exception:
        is_long = False
    return x + is_long


def when_long(x):
    return -x if isinstance(x.shape[0], int) and x.shape[0] > 100 else x


EVASIVE = [by_isinstance, by_local, by_type, by_generator, by_asking, by_catching, when_long]


@pytest.mark.parametrize("model", EVASIVE)
def test_buckets_give_what_the_model_gives_for_a_number(model):
    plan = jaxrt.Plan(model, "f32[T]", buckets={"T": [8, 128]})
    for length in (3, 7, 110):
        x = np.arange(1, length + 1, dtype=np.float32)
        assert_allclose(plan.run(x), model(jnp.asarray(x)))


@pytest.mark.parametrize("model", EVASIVE)
def test_an_artifact_is_refused_if_it_would_compute_something_else(model, tmp_path):
    with pytest.raises(jaxrt.Error, match="computes something else"):
        jaxrt.Plan(model, "f32[T]").export(tmp_path / "plan")


def test_the_type_of_a_setting_costs_no_trace():
    traces = []

    def model(x, window=2):
        traces.append(x.shape[0])
        scale = window if isinstance(window, int) else window[0]
        return x * scale

    plan = jaxrt.Plan(model, "f32[T]", buckets={"T": [8]})
    before = len(traces)
    assert [float(plan.run(np.ones(length)).sum()) for length in (3, 5)] == [6, 10] and len(traces) == before


def guarded(x):
    if isinstance(x.shape[0], int) and not 3 <= x.shape[0] <= 700:
        raise ValueError("between 3 and 700 frames, please")
    return jnp.cumsum(x)


@pytest.mark.parametrize("sizes", [{}, {"T": range(1, 1000)}])
def test_an_artifact_keeps_the_bounds_of_a_guard(sizes, tmp_path):
    jaxrt.Plan(guarded, "f32[T]").export(tmp_path / "plan", **sizes)
    loaded = jaxrt.Plan.load(tmp_path / "plan")
    assert [loaded.run(np.ones(length))[-1] for length in (3, 700)] == [3, 700]
    for length in (2, 701):
        with pytest.raises(jaxrt.InputError, match="3<=T<=700"):
            loaded.run(np.ones(length))


@pytest.mark.slow
def test_a_table_of_positions_bounds_an_artifact_and_a_bucket(tmp_path):
    config = GPT2Config(vocabulary=20, width=8, depth=1, heads=2, mlp_width=8, context=40)
    model, ids = GPT2(config, rngs=nnx.Rngs(0)), np.ones((1, 41), np.int32)
    padded = jaxrt.Plan(model, "i32[1,T]", buckets={"T": [64]})
    padded.export(tmp_path / "plan")
    for plan in (padded, jaxrt.Plan.load(tmp_path / "plan")):
        assert_allclose(plan.run(ids[:, 1:]), model(ids[:, 1:]), atol=1e-5)
        with pytest.raises(jaxrt.InputError, match="40"):
            plan.run(ids)
