"""Random chains, branches and joins of the supported operations, in steps of several sizes, ended on NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.pulse.checks import assert_close, attend, convolve, drive, positions, pulsed, weight

pytestmark = pytest.mark.slow


def pad(x, before, after, **options):
    return jnp.pad(x, ((0, 0), (before, after), (0, 0)), **options)


def recur(x, first):
    return lax.scan(lambda h, row: (jnp.tanh(h @ weight(4, 4) + row),) * 2, first, x.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1)


def window(x, behind, ahead):
    i, j = positions(x)
    return attend(x, ((j <= i + ahead) & (j >= i - behind))[None])


def overlap(x, span):
    index = jnp.arange(x.shape[1])[:, None] + jnp.arange(span)[None]
    return jnp.ones((2, x.shape[1] + span - 1, 4)).at[:, index].add(x[:, :, None] * weight(1, 1, span, 1))


# Each takes a sequence and two small numbers. These keep its rate.
LEVEL = {
    "dense": lambda x, a, b: jnp.cos(x @ weight(4, 4, seed=a)),
    "convolve": lambda x, a, b: convolve(x, a + 1, [(b, a - 1)], dilation=1 + b % 2),
    "pool": lambda x, a, b: lax.reduce_window(
        x, -jnp.inf, lax.max, (1, a + 1, 1), (1, 1, 1), ((0, 0), (a, min(a, b)), (0, 0))
    ),
    "pad": lambda x, a, b: pad(x, b, a - 1, constant_values=0.5 * (a % 2)),
    "edge": lambda x, a, b: pad(x, a, b, mode="edge"),
    "reflect": lambda x, a, b: pad(x, a, b, mode="reflect"),
    "slice": lambda x, a, b: x[:, b : x.shape[1] - a + 1],
    "prefix": lambda x, a, b: jnp.concatenate([weight(2, a, 4), x, weight(2, b, 4)], 1),
    "roll": lambda x, a, b: jnp.roll(x, a, 1).at[:, :a].set(0.5 * b),
    "update": lambda x, a, b: x.at[:, a:].add(x[:, :-a]).at[:, -1 - b].multiply(2.0),
    "take": lambda x, a, b: x[:, jnp.clip(jnp.arange(x.shape[1]) + b - a, 0, x.shape[1] - 1)],
    "overlap": lambda x, a, b: overlap(x, a),
    "first": lambda x, a, b: x - x[:, b : b + 1],
    "cumsum": lambda x, a, b: jnp.tanh(jnp.cumsum(x, 1) / 4),
    "scan": lambda x, a, b: recur(x, x[:, 0] if b == 1 else jnp.full((2, 4), 0.5 * b)),
    "place": lambda x, a, b: x + jnp.sin(jnp.arange(x.shape[1]) / a)[None, :, None],
    "folded": lambda x, a, b: jax.nn.softmax(x.reshape(-1, 4) @ weight(4, 4)).reshape(x.shape),
    "window": lambda x, a, b: window(x, a, b),
    "causal": lambda x, a, b: attend(x, (positions(x)[1] <= positions(x)[0] + b % 2)[None]),
}
DOWN = {
    "stride": lambda x, a, b: convolve(x, a + 1, [(b, 1)], stride=2),
    "decimate": lambda x, a, b: x[:, b::2],
    "stack": lambda x, a, b: x[:, : x.shape[1] // 2 * 2].reshape(2, -1, 8) @ weight(8, 4),
}
UP = {
    "transpose": lambda x, a, b: convolve(x, a + 1, [(a, b)], spread=2),
    "repeat": lambda x, a, b: jnp.repeat(x, 2, 1),
    "spread": lambda x, a, b: lax.pad(x, 0.5, ((0, 0, 0), (b, a, 1), (0, 0, 0))),
    "shuffle": lambda x, a, b: (x @ weight(4, 8)).reshape(2, -1, 4),
}
LAYERS = LEVEL | DOWN | UP


def draw(rng):
    """A list of `(layer, source, a, b, join)`, and the pulse that it needs."""
    nodes, levels = [], [0]
    for _ in range(rng.integers(3, 7)):
        source = len(levels) - 1 if rng.random() < 0.8 else rng.integers(len(levels))
        table = [LEVEL, DOWN, UP][rng.choice(3, p=[0.76, 0.12, 0.12])]
        level = levels[source] + (table is UP) - (table is DOWN)
        alike = [index for index, other in enumerate(levels) if other == level]
        join = rng.choice(alike) if alike and rng.random() < 0.4 else None
        nodes.append(
            (str(rng.choice(list(table))), source, int(rng.integers(1, 4)), int(rng.integers(3)), join)
        )
        levels.append(level)
    return nodes, 2 ** -min(levels)


def build(nodes, size):
    def run(x, cuts):
        values = [x]
        for index, (layer, source, a, b, join) in enumerate(nodes):
            y = LAYERS[layer](values[source], a, b)
            if join is not None:
                # A length that is the least of two would differ by remainder, so cut to the first's.
                other = values[join]
                spare = cuts.setdefault(index, max(y.shape[1] - other.shape[1], 0) + 2 * size)
                y = y + pad(other, 0, spare)[:, : y.shape[1]]
            values.append(y)
        return [values[-1], values[len(values) // 2]]

    cuts = {}
    jax.eval_shape(lambda x: run(x, cuts), jnp.zeros((2, 64, 4)))
    return lambda x: run(x, cuts)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_streams_exactly(seed):
    rng = np.random.default_rng(seed)
    nodes, size = draw(rng)
    size *= int(rng.choice([1, 1, 2, 3]))
    model, length = build(nodes, size), int(rng.integers(20 + 10 * size, 24 + 11 * size))
    capacity = length + int(rng.integers(2)) if any(node[0] == "causal" for node in nodes) else None
    x = rng.standard_normal((2, length, 4), np.float32)
    got = drive(pulsed(model, size, capacity), x, steps=[1, int(rng.integers(2, 6))][:: rng.choice([1, -1])])
    jax.tree.map(assert_close, got, jax.jit(model)(x))
