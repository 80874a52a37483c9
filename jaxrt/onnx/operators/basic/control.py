"""Branches and loops. What is decided at trace time leaves no trace, and the rest is JAX's control flow."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.table import Array, Either, Raw, Setting, operator
from jaxrt.onnx.values import (
    DataDependenceError,
    OperatorError,
    as_array,
    axis_in,
    is_symbolic,
    is_traced,
    is_tracing,
    known,
)

Subgraph = Callable[..., list[Any]]
MAX_UNROLLED = 10_000
_TRUE = np.array(True)


class _UnevenError(DataDependenceError):
    """A loop's rounds are not all alike, so it can only be unrolled."""


@operator("If")
def _if(condition: Setting, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if not is_traced(condition):
        return tuple(then_branch() if known(condition).item() else else_branch())
    types: list[Any] = []

    def branch(graph: Subgraph) -> Any:
        types.append(_types(results := as_array(graph())))
        if types[0] != types[-1]:
            raise DataDependenceError(
                f"its condition depends on data, and its branches give {types[0]} and {types[-1]}. "
                "Call the model eagerly, or fix the input that decides it with `constants=`."
            )
        return results

    return tuple(lax.cond(condition.reshape(()), lambda: branch(then_branch), lambda: branch(else_branch)))


@operator("Loop", grows=True)
def _loop(
    count: Either = None, condition: Either = None, *carried: Either, xp: Any, outputs: int, body: Subgraph
) -> tuple[Any, ...]:
    """Under a trace it is a scan if its count is known, or else a while loop, or else unrolled."""
    loop = _Loop(body, count, condition, list(carried))
    if is_tracing() and xp is not np:
        for rolled in (loop.counted, loop.open_ended)[: 1 + (outputs <= len(carried))]:
            with contextlib.suppress(DataDependenceError):
                return tuple(rolled())
    return tuple(loop.unrolled())


class _Loop:
    def __init__(self, body: Subgraph, count: Any, condition: Any, carried: list[Any]) -> None:
        self.body, self.count, self.carried = body, count, carried
        self.may_stop = condition is not None
        self.condition = _TRUE if condition is None else condition

    def round(self, index: Any, going: Any, carried: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        """Whether to go on, what is carried, and what is stacked."""
        next_going, *results = self.body(index, going, *carried)
        return next_going if self.may_stop else going, results[: len(carried)], results[len(carried) :]

    def counted(self, count: Any = None) -> list[Any]:
        def step(carried: list[Any], index: Array) -> tuple[list[Any], list[Any]]:
            going, after, stacked = self.round(index, np.ones(self.condition.shape, bool), carried)
            if count is None and not known(going).all():
                raise _UnevenError
            return _like(carried, after), as_array(stacked)

        if count is None and (self.count is None or not known(self.condition).all()):
            raise _UnevenError
        rounds = jax.core.max_dim(known(self.count).item(), 0) if count is None else count
        if not is_symbolic(rounds) and rounds >= 2**31 - 1:
            raise _UnevenError
        carried, stacked = lax.scan(step, as_array(self.carried), jnp.arange(rounds))
        return [*carried, *stacked]

    def open_ended(self) -> list[Any]:
        limit = np.array(2**31 - 1) if self.count is None else self.count
        if not (is_traced(limit) or is_symbolic(limit)):
            limit = np.asarray(np.minimum(known(limit), 2**31 - 1))

        def step(state: Any) -> Any:
            going, after, _ = self.round(*state)
            return state[0] + 1, as_array(going).reshape(state[1].shape), _like(state[2], after)

        first = jnp.zeros((), int), as_array(self.condition), as_array(self.carried)
        last = lax.while_loop(lambda state: (state[0] < as_array(limit)).all() & state[1].all(), step, first)
        return list(last[2])

    def unrolled(self) -> list[Any]:
        going, carried, rows, is_limited = self.condition, self.carried, [], is_tracing()
        for index in itertools.count() if self.count is None else range(known(self.count).item()):
            if not known(going).all():
                break
            if is_limited and index == MAX_UNROLLED:
                raise OperatorError(
                    f"its rounds differ in shape, and are more than the limit of {MAX_UNROLLED:,}."
                )
            going, carried, stacked = self.round(np.array(index, np.int64), going, carried)
            rows.append(stacked)
        if rows:
            return [*carried, *(jnp.stack(as_array(list(column))) for column in zip(*rows, strict=True))]
        with contextlib.suppress(DataDependenceError):  # Only a trace of the body shows the empty shapes.
            return self.counted(0)
        return carried


@operator("Scan", since=9)
def _scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> tuple[Array, ...]:
    split = len(inputs) - num_scan_inputs

    def step(carried: list[Any], frames: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*carried, *frames)
        return _like(carried, results[:split]), as_array(results[split:])

    def settings(arrays: Sequence[Array], axes: Sequence[int], directions: Sequence[int]) -> Any:
        return zip(arrays, axes or [0] * len(arrays), directions or [0] * len(arrays), strict=True)

    frames = [
        jnp.moveaxis(jnp.flip(x, axis) if backwards else x, axis_in(axis, x.ndim), 0)
        for x, axis, backwards in settings(inputs[split:], scan_input_axes, scan_input_directions)
    ]
    carried, stacked = lax.scan(step, list(inputs[:split]), frames)
    placed = (
        jnp.moveaxis(jnp.flip(y, 0) if backwards else y, 0, axis_in(axis, y.ndim))
        for y, axis, backwards in settings(stacked, scan_output_axes, scan_output_directions)
    )
    return (*carried, *placed)


@operator("Scan", since=8)
def _batched_scan(
    lengths: Raw, *inputs: Array, body: Subgraph, num_scan_inputs: int, directions: tuple[int, ...] = ()
) -> tuple[Array, ...]:
    if lengths is not None:
        raise OperatorError("`sequence_lens` of opset 8 is not implemented. Export to a later opset.")
    options: dict[str, Any] = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    return tuple(jax.vmap(lambda *rows: _scan(*rows, body=body, **options))(*inputs))


def _like(before: list[Any], after: list[Any]) -> list[Any]:
    after = list(as_array(after))
    if _types(before) != _types(after):
        raise _UnevenError(f"its body turns {_types(before)} into {_types(after)}, and they must stay alike.")
    return after


def _types(values: list[Any]) -> list[Any]:
    return list(jax.tree.map(lambda x: f"{x.dtype}[{','.join(map(str, x.shape))}]", values))
