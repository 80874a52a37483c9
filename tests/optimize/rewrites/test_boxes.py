import jax.numpy as jnp
import numpy as np
import pytest

from jaxrt.optimize.rewrites.boxes import update_boxes
from tests.optimize import passes

X = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


def is_scattered(*places):
    def model(x, new):
        return x.at[tuple(map(jnp.asarray, places))].set(new, mode="drop")

    new = -1 - X.ravel()[: (like := np.zeros((9, 5, 6))[places]).size].reshape(like.shape)
    return "scatter" in [
        op.kind for op in passes.applied([update_boxes], model, X, new).agrees().graph.operations
    ]


@pytest.mark.parametrize("places", [np.ix_([1, 2]), np.ix_([-1], [2, 3, 4]), np.ix_([0, 1], [3], [1, 2, 3])])
def test_a_box_is_one_update(places):
    assert not is_scattered(*places)


@pytest.mark.parametrize(
    "places",
    [
        np.ix_([2, 1]),
        np.ix_([0, 2]),
        np.ix_([0, 2, 1, 3]),
        np.ix_([3, 4]),
        (np.array([0, 1]), np.array([0, 1])),
        (np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])),
    ],
    ids=["backwards", "a gap", "shuffled", "past the end", "a diagonal", "by columns"],
)
def test_other_places_stay_a_scatter(places):
    assert is_scattered(*places)
