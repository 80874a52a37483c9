"""Models for the commands to run, and configs that name them."""

import itertools

import jax.numpy as jnp
import numpy as np
import yaml
from flax import nnx

from jaxrt.models import small
from tests.models import tiny

TAPS = np.array([0.25, 0.5, 0.125], np.float32)
_BUILDS = itertools.count()


def write_config(folder, factory, inputs, **sections):
    path = folder / f"{factory}.yaml"
    model = {"factory": f"tests.cli.subjects:{factory}", **sections.pop("model", {})}
    path.write_text(yaml.safe_dump({"model": model, "inputs": inputs, **sections}, sort_keys=False))
    return path


def save(path, array=None, **arrays):
    np.savez(path, **arrays) if arrays else np.save(path, array)
    return path


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error_of(result):
    """The message of a command that failed as it should: status 1, and no traceback."""
    status, _, err = result
    assert status == 1, result
    assert "Traceback" not in err
    return err[err.index("error: ") :]


def output_of(result):
    status, out, err = result
    assert status == 0, err
    return out


def tracker(seed=0, hidden=8):
    model = tiny.randomized(lambda rngs: small.Tracker(hidden=hidden, rngs=rngs), seed)
    model.memory[...] = jnp.zeros((1, hidden))
    return model


def convolutions():
    return tiny.randomized(lambda rngs: small.Filter(rngs=rngs))


def talker():
    return tiny.llama(vocabulary=256, depth=1)


def smoother():
    """Three taps along axis 1, which look one frame ahead."""

    def smooth(x):
        padded = jnp.pad(x, [(0, 0), (1, 1), *[(0, 0)] * (x.ndim - 2)])
        return TAPS[0] * padded[:, :-2] + TAPS[1] * padded[:, 1:-1] + TAPS[2] * padded[:, 2:]

    return smooth


def smoothed(samples):
    return np.convolve(samples, TAPS[::-1], "same")


def gain(factor=1.0):
    return lambda x: factor * x


def doubler():
    return lambda x: jnp.repeat(x, 2, axis=1)


def centred():
    return lambda x: x - x.mean(1, keepdims=True)


def pair():
    return lambda a, b: {"sum": a + b, "parts": (a - b, (a * b).astype(jnp.bfloat16))}


def overflowing():
    def model(x):
        weights = nnx.softmax(jnp.where(x > 1, -jnp.inf, x)) * jnp.var(x)
        large = jnp.exp(100 * x + weights)
        return large / large.sum()

    return model


def drifting():
    """Each build has another offset, so two plans of it differ as two devices might."""
    offset = np.full(4, next(_BUILDS), np.float32)
    return lambda x: jnp.tanh(jnp.sin(x) + offset)
