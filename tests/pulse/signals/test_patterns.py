"""Matrices that NumPy makes take memory in proportion to the capacity, and not to its square."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrt
from jaxrt.pulse.build import longest
from tests.pulse.checks import assert_close, attend, drive, pulsed, scores, weight

SPEC, CAPACITY = "f32[2,T,4]", 2**16


def distance(x):
    t = np.arange(x.shape[1])
    return (t[:, None] - t)[None]


def triangle(x):
    # A trace at the capacity must fail the test, and not exhaust the machine.
    assert x.shape[1] < 2**13
    return attend(x, np.tril(np.ones((x.shape[1], x.shape[1])))[None] > 0)


def slopes(x):
    bias = np.where(distance(x) < 0, -np.inf, -np.float64([0.01, 2**-6.5])[:, None, None] * distance(x))
    return jax.nn.softmax(scores(x) + bias.astype(np.float32)) @ x


def relative_index(x):
    return jax.nn.softmax(jnp.where(distance(x) >= 0, scores(x) + jnp.sin(distance(x)), -jnp.inf)) @ x


def long_chunks(x):
    chunk = np.arange(x.shape[1]) // 24
    return attend(x, (chunk[:, None] >= chunk)[None])


def wide_window(x):
    return attend(x, (distance(x) >= 0) & (distance(x) < 200))


def dilated(x):
    return attend(x, (distance(x) >= 0) & (distance(x) % 3 == 0))


def first_frames_and_a_window(x):
    mask = distance(x) < 5
    mask[..., :2] = True
    return attend(x, mask & (distance(x) >= 0))


def logarithmic(x):
    bias = np.where(distance(x) < 0, -np.inf, -np.log1p(np.abs(distance(x))))
    return jax.nn.softmax(scores(x) + bias.astype(np.float32)) @ x


def test_neither_the_pass_nor_the_plan_takes_the_square_of_the_capacity():
    tracemalloc.start()
    try:
        plan = jaxrt.Plan(triangle, SPEC).pulse("T", 1, capacity=CAPACITY)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < CAPACITY**2 / 8
    assert kept < 256 * CAPACITY
    assert plan.delay == 0


@pytest.fixture
def short_traces(monkeypatch):
    """Lets a stream outrun the longest trace at a length where the whole model is still cheap."""
    monkeypatch.setattr(longest, "_SIDES", (256, 256))
    monkeypatch.setattr(longest, "LARGEST_SQUARE", 256)


@pytest.mark.parametrize(
    "fn", [slopes, relative_index, long_chunks, wide_window, dilated, first_frames_and_a_window]
)
def test_a_pattern_goes_on_beyond_the_longest_trace(fn, short_traces):
    def model(x):
        assert x.shape[1] <= 256
        return fn(x)

    x = weight(2, 600, 4)
    assert_close(*drive(pulsed(model, 8, 600), x, [5]), jax.jit(fn)(x))


def test_a_matrix_without_a_pattern_is_kept_whole_only_if_it_is_small(short_traces):
    x = weight(2, 128, 4)
    assert_close(*drive(pulsed(logarithmic, 8, 128), x, [2]), jax.jit(logarithmic)(x))
    with pytest.raises(jaxrt.PulseError, match=r"test_patterns\.py.*two axes.*at most 16384 rows"):
        jaxrt.Plan(logarithmic, SPEC).pulse("T", 1, capacity=CAPACITY)


class Windowed:
    def __init__(self, **config):
        self.config = config

    def __call__(self, x):
        behind = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])
        return attend(x, (behind >= 0) & (behind < self.config["window"]))


def test_a_window_beyond_the_longest_trace_is_not_missed(short_traces, monkeypatch):
    model, x = Windowed(window=400, vocabulary=590), weight(2, 600, 4)
    with pytest.raises(jaxrt.PulseError, match=r"names the number 400.*at most 400 rows"):
        pulsed(model, 8, 600)
    monkeypatch.setattr(longest, "LARGEST_SQUARE", 512)
    assert_close(*drive(pulsed(model, 8, 600), x, [5]), jax.jit(model.__call__)(x))
