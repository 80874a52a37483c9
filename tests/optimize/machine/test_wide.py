"""The machine with words of 64 bits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import signal

from jaxrt import Plan, kernels
from tests.optimize.machine.checks import check

EDGES = np.array([0, -0.0, 1, -1, 0.5, 1.5, -2.5, 1e-200, -1e300, 2.0**31, 2.0**63, -(2.0**63), 2.0**52 + 1])
EDGES = np.append(EDGES, [709.7, 710, -708, -800, 0.49999999999999994, np.inf, -np.inf, np.nan])


@pytest.fixture(autouse=True)
def x64():
    if not kernels.available("machine64"):
        pytest.skip("the machine's 64-bit build is missing")
    with jax.enable_x64(True):
        yield


def normal(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape)


def test_functions_are_good_to_a_few_units_in_the_last_place():
    x = np.concatenate([np.geomspace(1e-18, 700, 1000), -np.geomspace(1e-18, 700, 1001), EDGES])
    names = "exp", "expm1", "log", "log1p", "tanh", "sqrt"
    with np.errstate(all="ignore"):
        expected = [*(getattr(np, name)(x) for name in names), 1 / (1 + np.exp(-x))]

    def model(x):
        return *(getattr(lax, name)(x) for name in names), lax.logistic(x)

    check(model, x, expected=expected, rtol=1e-15, atol=1e-307)


def test_rare_functions_rounding_and_conversions_match():
    functions = lax.sin, lax.cos, lax.erf, lax.erfc, lax.floor, lax.ceil, lax.round, jnp.round, lax.sign

    def model(x):
        pairs = [f(x, x[::-1]) for f in (lax.pow, lax.atan2, lax.max, lax.min, lax.div, lax.le)]
        return [f(x) for f in functions], pairs, [x.astype(t) for t in (np.int64, np.int32, bool)]

    check(model, EDGES, rtol=1e-14, atol=1e-307)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_wrap_at_their_own_width(dtype):
    values = np.array([0, 1, -1, 7, -7, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)

    def model(a, b):
        results = [f(a, b) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.bitwise_xor)]
        results += -a, abs(a), ~a, a**3, a.astype(np.int32), lax.reduce_sum(a * b, [0]), lax.cumsum(a, 1)
        # As floats, since leaving the call as an int32 would wrap them anyway.
        return results, [x.astype(np.float64) for x in results]

    check(model, *np.meshgrid(values, values), rtol=0, atol=0)


def test_products_reductions_and_indexing():
    def model(x, i, w, kernel):
        y = lax.conv(x @ w, kernel, (2,), "SAME")
        sums = y.sum(1), y.max(2), y.argmin(2), lax.cumsum(y, 2), x[0] @ w[:, 0], x[0, 0] @ x[1].T
        return sums, y[i], lax.dynamic_update_slice(w, x[0, :2, :3], (i[0], i[1])), jnp.pad(w.T, 1)

    weights = {"w": normal(19, 37), "kernel": normal(5, 3, 3)}
    check(model, normal(2, 3, 19), np.array([1, 2**40, -1]), weights=weights, rtol=1e-13, atol=1e-13)


def test_each_width_takes_its_own_part():
    def model(x, narrow, wide):
        return jnp.tanh(jnp.tanh(x @ narrow @ narrow).astype(np.float64) @ wide @ wide)

    weights = {"narrow": normal(4, 4).astype(np.float32), "wide": normal(4, 4)}
    check(model, normal(4).astype(np.float32), weights=weights, leaves=["ffi_call"] * 2)


def test_bits_that_change_their_width_are_left_to_xla():
    check(lambda x: -lax.bitcast_convert_type(x, np.int32), normal(3), leaves=["bitcast_convert_type", "neg"])


def test_a_kalman_filter_keeps_every_digit_as_turns_and_in_a_pool(fired):
    move, see = np.eye(3) + 0.1 * np.eye(3, k=1), np.array([1.0, 0.5, 0.0])

    def step(carry, z):
        mean, spread = move @ carry[0], move @ carry[1] @ move.T + 0.01 * np.eye(3)
        gain = spread @ see / (see @ spread @ see + 0.5)
        mean += gain * (z - see @ mean)
        return (mean, spread - gain[:, None] * (see @ spread)[None]), mean

    start, zs, expected = (np.zeros(3), np.eye(3)), normal(2, 50), []
    carry = start
    for z in zs.ravel():
        carry, mean = step(carry, z)
        expected.append(mean)
    plan = Plan(lambda carry, zs: lax.scan(step, carry, zs), "f64[50]", carry=start)
    session, pool = plan.session(), plan.pool(2)
    lane = pool.open()
    for run in (session.run, lambda x: pool.run({lane: x})[lane]):
        np.testing.assert_allclose(np.concatenate([run(x) for x in zs]), expected, rtol=1e-12, atol=1e-14)
    assert "fuse" in fired


def test_a_streamed_filter_keeps_every_digit(fired):
    taps, x = signal.firwin(31, 0.2), normal(64)
    stream = (
        Plan(lambda x: jnp.convolve(jnp.pad(x, (30, 0)), taps, "valid"), "f64[T]").pulse("T", 16).session()
    )
    found = np.concatenate([stream.push(chunk) for chunk in x.reshape(4, 16)])
    np.testing.assert_allclose(found, signal.lfilter(taps, 1, x), rtol=0, atol=1e-15)
    assert "fuse" in fired
