import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrt import Error, InputError
from jaxrt.models import Sampling

CHANCES = np.array([0.1, 0.4, 0.0, 0.3, 0.2])
LOGITS = np.where(CHANCES > 0, np.log(CHANCES + 1e-30) + 500, -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99, "top_p": 1}, CHANCES),
        ({"top_p": 0.75}, [0, 4, 0, 3, 2]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_say(settings, weights):
    sampling = Sampling(seed=0, **settings)
    shares = np.bincount([sampling.pick(LOGITS, position) for position in range(2000)], minlength=5) / 2000
    assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.035)
    assert ((shares > 0) == np.greater(weights, 0)).all()


def test_the_default_is_the_likeliest_token():
    assert {Sampling().pick(LOGITS, position) for position in range(50)} == {1}


def test_only_a_seed_makes_draws_repeat():
    def draws(seed):
        return [Sampling(temperature=1, seed=seed).pick(LOGITS, position) for position in range(60)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_an_error(logits):
    with pytest.raises(Error, match="logits for token 7 are not finite"):
        Sampling().pick(np.array(logits), 7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", np.nan),
        ("temperature", -1),
        ("top_k", 0),
        ("top_p", 0),
        ("seed", -1),
        ("max_tokens", 0),
        ("stop", ""),
    ],
)
def test_a_setting_out_of_range_is_refused(name, value):
    with pytest.raises(InputError, match=f"{name} is .*, and must be"):
        Sampling(**{name: value})
