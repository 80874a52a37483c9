"""Rotary positions: their tables are computed once, and the usual rotation is one kernel."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrt.graph import Operation, Value, bind
from jaxrt.graph.kinds import is_reshape
from jaxrt.kernels.rows import hold, rotate
from jaxrt.optimize.patterns.values import varying
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects


class _Term(NamedTuple):
    sign: int
    value: Value
    factor: Value


@selects("rows", "concatenate", "add", beside_products=True)
def native_rotations(editor: Rewriter, operations: list[Operation]) -> None:
    """Finds `concat(a * c - b * s, b * c + a * s)` and `x * c + concat(-b, a) * s`, for halves a, b of x."""
    for operation in operations:
        if operation.outputs[0].dtype == jnp.float32:
            (_match_halves if operation.kind == "concatenate" else _match_whole)(editor, operation)


@selects("rows", "sin", "cos", beside_products=True)
def hold_tables(editor: Rewriter, operations: list[Operation]) -> None:
    """XLA would compute a sine anew for every head of every layer, and drops `optimization_barrier`."""
    for operation in () if editor.target.closed else operations:
        if operation.outputs[0].dtype == jnp.float32 and _is_reused(editor, operation.outputs[0]):
            editor.replace(operation.outputs, partial(_held, operation), *operation.inputs)


def _held(operation: Operation, x: jax.Array) -> list[jax.Array]:
    return [hold(*bind(operation, x))]


def _is_reused(editor: Rewriter, value: Value) -> bool:
    while (reader := editor.only_reader(value)) and is_reshape(reader):
        value = reader.outputs[0]
    readers = editor.readers(value)
    return len(readers) > 1 or any(x.size > value.size for reader in readers for x in reader.outputs)


def _match_halves(editor: Rewriter, join: Operation) -> None:
    if not _joins_halves(join):
        return
    sums = (_readings(editor, editor.producer(part, "add", "sub")) for part in join.inputs)
    for (first, into_first), (second, into_second) in itertools.product(*sums):
        terms = first, second, into_first, into_second
        halves = [_half(editor, term.value) for term in terms]
        if halves[0] and halves == [(halves[0][0], index) for index in (0, 1, 1, 0)]:
            signs, factors = tuple(term.sign for term in terms), tuple(term.factor for term in terms)
            return _replace(editor, join.outputs[0], halves[0][0], signs, factors)


def _match_whole(editor: Rewriter, add: Operation) -> None:
    for (_, x, cosine), (_, turned, sine) in _readings(editor, add):
        join = editor.producer(turned, "concatenate")
        minus = join and _joins_halves(join) and editor.producer(join.inputs[0], "neg")
        if join and minus and [_half(editor, y) for y in (*minus.inputs, join.inputs[1])] == [(x, 1), (x, 0)]:
            return _replace(editor, add.outputs[0], x, (1, 1, -1, 1), (cosine, cosine, sine, sine))


def _joins_halves(join: Operation) -> bool:
    is_pair = len(join.inputs) == 2 and join.inputs[0].shape == join.inputs[1].shape
    return is_pair and join.params["dimension"] == join.inputs[0].ndim - 1


def _readings(editor: Rewriter, total: Operation | None) -> Iterator[tuple[_Term, _Term]]:
    """Every way to read a sum or a difference of two products as two terms, one from each."""
    if total is None:
        return
    signs = 1, -1 if total.kind == "sub" else 1
    products = (editor.producer(operand, "mul") for operand in total.inputs)
    sides = (
        [_Term(sign, *pair) for pair in itertools.permutations(product.inputs)] if product else []
        for sign, product in zip(signs, products, strict=True)
    )
    for left, right in itertools.product(*sides):
        yield from ((left, right), (right, left))


def _half(editor: Rewriter, value: Value) -> tuple[Value, int] | None:
    """x and 0 or 1, if `value` is the first or the second half of x's last axis."""
    cut = editor.producer(value, "slice", "split")
    if not cut or cut.inputs[0].shape != (*value.shape[:-1], 2 * value.shape[-1]):
        return None
    if cut.kind == "split":
        return (cut.inputs[0], cut.outputs.index(value)) if len(cut.outputs) == 2 else None
    index, rest = divmod(cut.params["start_indices"][-1], value.shape[-1] or 1)
    return None if rest or set(cut.params["strides"] or [1]) != {1} else (cut.inputs[0], index)


def _replace(
    editor: Rewriter, result: Value, x: Value, signs: tuple[int, ...], factors: tuple[Value, ...]
) -> None:
    if (x.shape, x.dtype) != (result.shape, result.dtype) or not x.size:
        return
    # The table has a row for each index into the axes from `first` to `last`. Other axes share it.
    axes = sorted(frozenset().union(*(varying(editor, factor) for factor in factors)) - {x.ndim - 1})
    first, last = (axes[0], axes[-1] + 1) if axes else (0, 0)
    rows = tuple(size if first <= axis < last else 1 for axis, size in enumerate(x.shape[:-1]))
    half = x.shape[-1] // 2

    def table(*arrays: Any) -> jax.Array:
        parts = []
        for index, (sign, array) in enumerate(zip(signs, arrays, strict=True)):
            array = array[tuple(map(slice, rows))] if array.ndim else array
            if array.shape[-1:] == x.shape[-1:]:
                array = jnp.split(array, 2, axis=-1)[index % 2]
            parts.append(jnp.broadcast_to(array if sign > 0 else -array, (*rows, half)))
        return jnp.concatenate(parts, axis=-1).reshape(-1, 2, 2 * half)

    (factor_table,) = editor.emit(table, *factors, key=("rotary", signs, rows, half))
    repeat = math.prod(x.shape[last:-1])
    editor.replace(result, partial(rotate, repeat=repeat), x, factor_table, key=repeat)
