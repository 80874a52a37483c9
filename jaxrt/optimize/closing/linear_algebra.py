"""Rules for solving and factoring small matrices, one row or column in each round of a loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, body, call
from jaxrt.optimize.closing.table import expands


def _has_entries(operation: Operation) -> bool:
    return all(x.size for x in operation.inputs)


def each_matrix(function: Callable[..., Any], *arrays: Any) -> Any:
    for _ in range(arrays[0].ndim - 2):
        function = jax.vmap(function)
    return function(*arrays)


def rounds(count: int, step: Callable[[Any, Any], Any], start: Any) -> Any:
    return lax.scan(lambda carry, i: (step(i, carry), None), start, np.arange(count, dtype=np.int32))[0]


def _at(x: Any, index: Any, axis: int = 0) -> Any:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


@expands("cholesky", when=_has_entries)
def _cholesky(operation: Operation, a: Any) -> Any:
    size = a.shape[-1]
    places = np.arange(size, dtype=np.int32)

    def factor(a: Any) -> Any:
        def step(j: Any, lower: Any) -> Any:
            rest = _at(a, j, 1) - lower @ _at(lower, j).conj()
            square = _at(rest, j).real
            pivot = lax.sqrt(jnp.where(square > 0, square, np.nan))
            return lax.dynamic_update_index_in_dim(lower, jnp.where(places >= j, rest / pivot, 0), j, 1)

        lower = rounds(size, step, jnp.zeros_like(a))
        # As in LAPACK, a matrix that is not positive definite has no factor at all.
        return jnp.where(jnp.isnan(lower[-1, -1]), np.nan, lower)

    return each_matrix(factor, a)


@expands("triangular_solve", when=_has_entries)
def _substitute(operation: Operation, a: Any, b: Any) -> Any:
    params = operation.params
    transposed = params["transpose_a"] == params["left_side"]
    # Transposed and reversed as needed, each system is a lower one with the matrix on the left.
    flip = (lambda x, axes: x) if params["lower"] != transposed else jnp.flip
    a = a.conj() if params["conjugate_a"] else a
    a = flip(a.mT if transposed else a, (-2, -1))
    b = flip(b if params["left_side"] else b.mT, -2)
    x = flip(each_matrix(partial(_forwards, params["unit_diagonal"]), a, b), -2)
    return x if params["left_side"] else x.mT


def _forwards(is_unit: bool, a: Any, b: Any) -> Any:
    places = np.arange(len(a), dtype=np.int32)

    def step(i: Any, x: Any) -> Any:
        row = _at(b, i) - jnp.where(places < i, _at(a, i), 0) @ x
        return lax.dynamic_update_index_in_dim(x, row if is_unit else row / _at(_at(a, i), i), i, 0)

    return rounds(len(a), step, jnp.zeros_like(b))


@expands("lu", when=_has_entries)
def _lu(operation: Operation, a: Any) -> Any:
    rows, columns = (np.arange(size, dtype=np.int32) for size in a.shape[-2:])
    count = min(a.shape[-2:])

    def step(k: Any, carry: Any) -> Any:
        a, pivots, order = carry
        sizes = abs(_at(a, k, 1).real) + abs(_at(a, k, 1).imag)  # As LAPACK chooses its pivots.
        best = lax.argmax(jnp.where(rows >= k, sizes, -1), 0, np.int32)
        swap = jnp.where(rows == k, best, jnp.where(rows == best, k, rows))
        a, order = a[swap], order[swap]
        row, column = _at(a, k), _at(a, k, 1)
        factors = (column / jnp.where(_at(row, k) == 0, 1, _at(row, k)))[:, None]
        below = jnp.where(columns[None] == k, factors, a - factors * row[None])
        a = jnp.where((rows[:, None] > k) & (columns[None] >= k), below, a)
        return a, jnp.where(rows[:count] == k, best, pivots), order

    return each_matrix(lambda a: rounds(count, step, (a, rows[:count], rows)), a)


@expands("qr", when=lambda operation: _has_entries(operation) and not operation.params["pivoting"])
def _qr(operation: Operation, a: Any) -> Any:
    """Householder's reflections, with LAPACK's signs."""
    rows, kept = np.arange(a.shape[-2], dtype=np.int32), operation.outputs[0].shape[-1]

    def step(k: Any, factors: Any) -> Any:
        q, r = factors
        column, _ = in_range(jnp.where(rows >= k, _at(r, k, 1), 0))
        head, tail = _at(column, k), jnp.where(rows > k, column, 0)
        is_done = (tail == 0).all() & (head.imag == 0)
        new = jnp.copysign(jnp.linalg.norm(column), -head.real)
        v = jnp.where(is_done, 0, jnp.where(rows == k, 1, tail / (head - new)))
        factor = jnp.where(is_done, 0, (new - head) / new)
        return q - factor * jnp.outer(q @ v, v.conj()), r - jnp.outer(factor.conj() * v, v.conj() @ r)

    q, r = each_matrix(lambda a: rounds(min(a.shape), step, (jnp.eye(len(a), dtype=a.dtype), a)), a)
    return q[..., :kept], jnp.triu(r[..., :kept, :])


def in_range(x: Any) -> tuple[Any, Any]:
    """`x` with a largest entry of 1, so that its squares do not overflow or all vanish, and the divisor."""
    largest = abs(x).max()
    return x / (scale := jnp.where(largest == 0, 1, largest)), scale


@expands("tridiagonal_solve", when=_has_entries)
def _banded(operation: Operation, below: Any, middle: Any, above: Any, b: Any) -> Any:
    size = middle.shape[-1]
    bands = (
        jnp.where(np.eye(size, k=k, dtype=bool).reshape(*[1] * (b.ndim - 2), size, size), band[..., None], 0)
        for k, band in enumerate((below, middle, above), -1)
    )
    return jnp.linalg.solve(sum(bands, jnp.zeros((), b.dtype)), b)


@expands("custom_linear_solve")
def _solve(operation: Operation, *inputs: Any) -> list[Any]:
    lengths = operation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    given = inputs[first : first + lengths.solve]
    return call(body(operation.params["jaxprs"].solve), *given, *inputs[sum(lengths) :])
