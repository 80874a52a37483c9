"""Forests of decision trees. Every row descends all trees at once, a level at a time."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.ml.features import DOMAIN
from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import OperatorError, as_array

_TESTS = (jnp.less_equal, jnp.less, jnp.greater_equal, jnp.greater, jnp.equal, jnp.not_equal)
_MEMBER = len(_TESTS)


def _depth(roots: np.ndarray, children: np.ndarray) -> int:
    """The most tests on a path. `children` is `[2, nodes]`, and a leaf's number is negative."""
    level = roots
    for depth in range(1, children.shape[1] + 1):
        level = np.unique(children[:, level])
        if not (level := level[level >= 0]).size:
            return depth
    raise OperatorError("one of its trees has a cycle.")


def _sets(values: Any, modes: np.ndarray) -> np.ndarray:
    """For each node its members, padded with NaN. In `values` each set ends with one."""
    values = np.asarray(() if values is None else values)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)[:-1]
    table = np.full((len(modes), max(map(len, sets), default=0)), np.nan)
    for node, members in zip(np.flatnonzero(modes == _MEMBER), sets, strict=True):
        table[node, : len(members)] = members
    return table


@operator("TreeEnsemble", domain=DOMAIN)
def _forest(
    x: Array,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: Literal[0, 1, 2] = 0,
) -> Array:
    """`nodes_hitrates` is only a hint, by the standard."""
    ids, roots = np.array([nodes_falsenodeids, nodes_truenodeids]), np.array(tree_roots)
    children = np.where([nodes_falseleafs, nodes_trueleafs], ~ids, ids)
    if (
        max(nodes_featureids) >= x.shape[1]
        or nodes_modes.max() > _MEMBER
        or ~children.min() >= len(leaf_weights)
    ):
        raise ValueError("its trees name a feature, a test or a leaf that is not there")
    lenient = np.array(nodes_missing_value_tracks_true or [0] * len(nodes_modes), bool)
    columns = (
        np.array(nodes_featureids),
        nodes_modes,
        nodes_splits,
        _sets(membership_values, nodes_modes),
        lenient,
        children.T,
    )
    table = list(map(as_array, columns))

    def descend(_: Any, nodes: Array) -> Array:
        feature, mode, split, members, if_missing, below = (column[nodes.clip(0)] for column in table)
        value = jnp.take_along_axis(x, feature, 1)
        answers = [*(test(value, split) for test in _TESTS), (value[..., None] == members).any(2)]
        holds = jax.lax.select_n(mode.astype(np.int32), *answers) | (if_missing & jnp.isnan(value))
        return jnp.where(nodes < 0, nodes, jnp.where(holds, below[..., 1], below[..., 0]))

    tops = jnp.broadcast_to(as_array(roots), (x.shape[0], len(roots)))
    leaves = ~jax.lax.fori_loop(0, _depth(roots, children), descend, tops)
    weights = as_array(leaf_weights)[leaves][..., None]
    hits = as_array(np.array(leaf_targetids))[leaves][..., None] == jnp.arange(n_targets)[None, None]
    if aggregate_function < 2:
        y = jnp.where(hits, weights, 0).sum(1) / (1 if aggregate_function else len(roots))
    else:
        sign = 1 if aggregate_function == 3 else -1
        y = jnp.where(hits.any(1), sign * jnp.where(hits, sign * weights, -np.inf).max(1), 0)
    return (y, jax.nn.softmax(y), jax.nn.sigmoid(y))[post_transform].astype(x.dtype)
