"""Masks of -1000 or so, which hide a key only if the user says that they do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrt
from tests.pulse.checks import assert_close, positions, scores, weight

SPEC = "f32[2,T,4]"


def window(x):
    i, j = positions(x)
    return ((j <= i) & (i - j < 4))[None]


def selected(x, fill=-1000.0):
    return jax.nn.softmax(jnp.where(window(x), scores(x), fill)) @ x


def added(x, fill=-1000.0):
    return jax.nn.softmax(scores(x) + fill * (1 - window(x).astype(x.dtype))) @ x


def scaled(x):
    return jax.nn.softmax(scores(x) / 4 - 1000.0 * ~window(x)) @ x


def behind_a_strong_one(x):
    i, j = positions(x)
    return jax.nn.softmax(jnp.where((j <= i)[None], scores(x) - 1000 * (i - j > 3)[None], -jnp.inf)) @ x


@pytest.mark.parametrize(
    ("fn", "mask_value"),
    [(scaled, -1000), (lambda x: added(x, -100.0), -100), (behind_a_strong_one, -1000)],
)
def test_a_declared_mask_hides_keys_on_both_sides(fn, mask_value):
    x = weight(2, 12, 4)
    assert_close(jaxrt.Plan(fn, SPEC).pulse("T", 1, mask_value=mask_value).run(x), jax.jit(fn)(x))


@pytest.mark.parametrize(
    ("fn", "mask_value", "advice"),
    [
        (selected, None, "pass mask_value=-1000"),
        (scaled, None, "pass mask_value=-1000"),
        (lambda x: added(x, -200.0), -5000, "pass mask_value=-200"),
        (lambda x: added(x, -10.0), -10, "above -100 leaves weight"),
    ],
)
def test_a_refusal_names_the_value_that_works(fn, mask_value, advice):
    with pytest.raises(jaxrt.PulseError, match=f"not provably masked.*{advice}"):
        jaxrt.Plan(fn, SPEC).pulse("T", 1, capacity=16, mask_value=mask_value)


@pytest.mark.parametrize(("fn", "sign"), [(added, 1), (selected, -1)])
def test_scores_that_outweigh_the_mask_are_an_error_that_changes_nothing(fn, sign):
    x = weight(2, 12, 4)
    loud = 300 * x[:, [np.argmax(sign * np.diag(scores(x)[0]))]]
    stream = jaxrt.Plan(fn, SPEC).pulse("T", 1, mask_value=-1000).session()
    with pytest.raises(jaxrt.Error, match="score beyond ±400"):
        stream.push(loud)
    assert_close(stream.push(x), jax.jit(fn)(x))
