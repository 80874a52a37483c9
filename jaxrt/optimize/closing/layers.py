"""Rules for the products of experts, and for the gradients that a model which learns as it runs takes."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, bind
from jaxrt.optimize.closing.table import expands


def _has_ragged_rows(operation: Operation) -> bool:
    """Whether it is `lax.ragged_dot`: rows `[m, k]` in runs, and a matrix `[k, n]` for each run."""
    numbers = operation.params["ragged_dot_dimension_numbers"]
    summed, batch = (tuple(map(tuple, pair)) for pair in numbers.dot_dimension_numbers)
    ragged = tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    is_usual = (summed, batch, ragged) == (((1,), (1,)), ((), ()), ((0,), (0,)))
    return is_usual and [x.ndim for x in operation.inputs] == [2, 3, 1]


@expands("ragged_dot_general", when=_has_ragged_rows)
def _by_runs(operation: Operation, x: Any, matrices: Any, counts: Any) -> Any:
    (out,), ends, rows = operation.outputs, jnp.cumsum(counts), jnp.arange(len(x))[:, None]
    y = jnp.zeros(out.shape, out.dtype)
    for matrix, count, end in zip(matrices, counts, ends, strict=True):
        product = jnp.dot(x, matrix, precision=operation.params["precision"], preferred_element_type=y.dtype)
        y = jnp.where((end - count <= rows) & (rows < end), product, y)
    return y


@expands("conv_general_dilated", when=lambda operation: operation.params["batch_group_count"] > 1)
def _in_groups_of_features(operation: Operation, x: Any, kernel: Any) -> list[Any]:
    """The gradient of a grouped convolution's weights has its groups in the batch."""
    groups, (batch, features, *_) = (
        operation.params["batch_group_count"],
        operation.params["dimension_numbers"][0],
    )
    x = jnp.concatenate(jnp.split(x, groups, batch), features)
    return bind(operation, x, kernel, batch_group_count=1, feature_group_count=groups)


@expands("select_and_scatter_add")
def _unpooled(operation: Operation, source: Any, x: Any) -> Any:
    """The gradient of max or min pooling. Each window's goes to the first of its best entries."""
    params = operation.params
    sign, strides = 1 if params["select_prim"] is lax.ge_p else -1, params["window_strides"]
    edges = [(low, high, 0) for low, high in params["padding"]]
    padded = lax.pad(sign * x, np.array(-np.inf, x.dtype), edges)

    def tapped(array: Any) -> list[Any]:
        taps = itertools.product(*map(range, params["window_dimensions"]))
        reach = (np.array(source.shape) - 1) * strides + 1
        return [lax.slice(array, tap, [*(tap + reach)], strides) for tap in taps]

    (best, *others), which = tapped(padded), jnp.zeros(source.shape, np.int32)
    for number, other in enumerate(others, 1):
        best, which = jnp.where(best >= other, best, other), jnp.where(best >= other, which, number)
    shares = [jnp.where(which == number, source, 0) for number in range(1 + len(others))]
    (whole,) = jax.linear_transpose(tapped, padded)(shares)
    return lax.pad(whole, np.zeros((), x.dtype), [(-low, -high, 0) for low, high, _ in edges])
