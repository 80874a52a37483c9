"""The eigenvalues and singular values of small matrices, by Jacobi's rotations.

There are no rules for the vectors. Their signs would not be LAPACK's, and a model may depend on those.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, Operation
from jaxrt.optimize.closing.linear_algebra import each_matrix, in_range, rounds
from jaxrt.optimize.closing.table import expands

_MOST_SWEEPS = 40


def without_unused_vectors(graph: Graph) -> Graph:
    """An `eigh` always has vectors among its outputs. Here it loses them if nothing needs them."""
    used = {*graph.results, *(x for operation in graph.operations for x in operation.inputs)}
    operations = (
        replace(op, outputs=op.outputs[1:]) if op.kind == "eigh" and op.outputs[0] not in used else op
        for op in graph.operations
    )
    return replace(graph, operations=tuple(operations))


@expands("eigh", when=lambda operation: len(operation.outputs) == 1)
def _values_alone(operation: Operation, a: Any) -> Any:
    return each_matrix(partial(_eigenvalues, operation.params["lower"]), a)


def _eigenvalues(is_lower: bool, a: Any) -> Any:
    half = jnp.tril(a, -1) if is_lower else jnp.triu(a, 1)
    a, scale = in_range(half + half.conj().T + jnp.diag(jnp.diag(a).real))

    def step(a: Any, partners: Any) -> Any:
        diagonal, across = jnp.diag(a).real, a[np.arange(len(a), dtype=np.int32), partners]
        rotate = partial(_rotated, partners, diagonal, across)
        return rotate(rotate(a).conj().T), abs(across)

    return scale * jnp.sort(jnp.diag(_until_apart(step, a)).real)


@expands("svd", when=lambda operation: not operation.params["compute_uv"])
def _singular_values(operation: Operation, a: Any) -> Any:
    """They are the lengths of the columns, once those are at right angles."""

    def step(a: Any, partners: Any) -> Any:
        squares, across = (a.conj() * a).real.sum(0), (a.conj() * a[:, partners]).sum(0)
        lengths = jnp.sqrt(squares) + jnp.finfo(a.dtype).eps
        return _rotated(partners, squares, across, a), abs(across) / (lengths * lengths[partners])

    def values(a: Any) -> Any:
        a, scale = in_range(a if a.shape[0] >= a.shape[1] else a.T)
        return scale * jnp.sort(jnp.linalg.norm(_until_apart(step, a), axis=0))[::-1]

    return each_matrix(values, a)


def _until_apart(step: Callable[[Any, Any], Any], a: Any) -> Any:
    """Pairs each column with each other, again and again, until `step` finds little between any two."""
    count = a.shape[1]
    columns, little = np.arange(count, dtype=np.int32), 4 * np.finfo(a.dtype).eps

    def pair_up(total: Any, carry: Any) -> Any:
        partners = (total - columns) % count
        a, found = step(carry[0], partners)
        return a, carry[1] | ((found > little) & (partners != columns)).any()

    def sweep(carry: Any) -> Any:
        return carry[0] + 1, *rounds(count, pair_up, (carry[1], np.False_))

    return lax.while_loop(lambda c: (c[0] < _MOST_SWEEPS) & c[2], sweep, (np.int32(0), a, np.True_))[1]


def _rotated(partners: Any, diagonal: Any, across: Any, a: Any) -> Any:
    """Turns each column with its partner, by the angle that clears the entry `across` the two."""
    columns = np.arange(len(partners), dtype=np.int32)
    is_first = columns < partners
    # Both take the first one's entry, so that rounding cannot give them different angles.
    across = jnp.where(is_first, across, across[partners].conj())
    size, gap = abs(across), (diagonal[partners] - diagonal) / 2
    is_idle = (columns == partners) | (size == 0)
    reach = jnp.where(is_idle, 1, abs(gap) + jnp.hypot(gap, size))
    tangent = jnp.where(
        is_idle, 0, across.conj() / jnp.where(jnp.where(gap == 0, is_first, gap > 0), reach, -reach)
    )
    return (a - tangent[None] * a[:, partners]) * lax.rsqrt(1 + abs(tangent) ** 2)[None]
