import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrt.optimize.select.channels_last import keep_channels_last
from tests.optimize import passes
from tests.optimize.select.convolving import needs_kernels, normal

pytestmark = needs_kernels

# Every axis has one size, so that a mistaken one still fits.
X, W, B = normal(4, 4, 4, 4), normal(4, 4, 3, 3) / 6, normal(4)
KEPT = {
    "bias": lambda y, b: jax.nn.hard_swish(y + b[:, None, None]),
    "rows": lambda y, b: y * b[:, None] - b,
    "excite": lambda y, b: y * jax.nn.sigmoid(y.mean((2, 3), keepdims=True)),
    "over channels": lambda y, b: y - y.max(1, keepdims=True) + y.sum(),
    "over the batch": lambda y, b: y + y.sum(0)[None],
    "join": lambda y, b: jnp.concatenate(jnp.split(y, [1], 1)[::-1], 1),
    "shift": lambda y, b: jnp.pad(y[:, :, ::2, 1:], [(0, 0), (0, 0), (2, 0), (0, 1)], constant_values=2),
    "flip": lambda y, b: y[:, ::-1, ::-1],
    "pool": lambda y, b: lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 1, 1), "SAME"),
    "nearest": lambda y, b: jnp.repeat(y[:, :, :2], 2, 2),
    "take": lambda y, b: jnp.take(y, np.int32([3, 0, 0, 2]), 3, mode="clip"),
    "fold": lambda y, b: jnp.tanh(y.reshape(4, 4, 16)[..., ::-1]).reshape(y.shape),
    "permute": lambda y, b: (y.transpose(0, 2, 3, 1) * b).transpose(0, 3, 1, 2),
}
UNDONE = {
    "shuffle": lambda y, b: y.reshape(4, 2, 2, 4, 4).swapaxes(1, 2).reshape(y.shape),
    "swap": lambda y, b: y.swapaxes(1, 2) + y,
    "take channels": lambda y, b: jnp.take(y, np.int32([3, 0, 0, 2]), 1, mode="clip"),
    "running sum": lambda y, b: y.cumsum(2),
    "product": lambda y, b: y @ y / 4,
}


def transpositions(*steps):
    def model(x, w, b):
        y = lax.conv(x, w, (1, 1), "SAME")
        for step in steps:
            y = step(y, b)
        return lax.conv(y, w, (1, 1), "SAME")

    graph = passes.applied([keep_channels_last], model, X, w=W, b=B).agrees().graph
    return sum(op.kind == "transpose" and op.inputs[0].size >= X.size // 2 for op in graph.operations)


@pytest.mark.parametrize("name", KEPT)
def test_only_the_input_and_the_output_are_transposed(name):
    assert transpositions(KEPT[name]) == 2


@pytest.mark.parametrize("seed", range(12))
def test_any_run_of_steps_keeps_its_result(seed):
    steps = [*KEPT.values(), *UNDONE.values()]
    assert transpositions(*np.random.default_rng(seed).choice(steps, 5)) >= 2
