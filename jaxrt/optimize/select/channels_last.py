"""Keeps the channels last from one convolution to the next, in a model that is written with them first.

Each convolution is turned, and leaves a transposition behind it. That is moved past the operations that
follow, until the next convolution cancels it or some operation has no rule here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from jaxrt.graph import Operation, Value
from jaxrt.graph.kinds import ELEMENTWISE, POOLINGS, REDUCTIONS, is_reshape
from jaxrt.kernels.convolution import FAMILY
from jaxrt.optimize.rewriter import Rewriter
from jaxrt.optimize.select.kernel import selects

_PER_AXIS = {"start_indices", "limit_indices", "strides", "padding_config", "padding", "window_dimensions"}
_PER_AXIS |= {"window_strides", "window_dilation", "base_dilation"}


@dataclass(frozen=True)
class _Turn:
    """Moves one of `rank` axes to the end."""

    axis: int
    rank: int

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(sorted(range(self.rank), key=lambda axis: axis == self.axis))

    def each(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(per_axis[axis] for axis in self.order)

    def places(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Where some axes end up."""
        return tuple(map(self.order.index, axes))


_Turned = tuple[_Turn, dict[str, Any]]
"""How an operation's results are turned if its operand is, and the parameters that change."""


@selects(FAMILY, "conv_general_dilated")
def keep_channels_last(editor: Rewriter, convolutions: list[Operation]) -> None:
    # Rewiring keeps an operation's results, so they tell it in the walk.
    first = {op.outputs for op in convolutions if _has_channels_first(editor, op)}
    turner = _Turner(editor)
    for operation in editor.walk() if first else ():
        if operation.outputs in first:
            turner.convolve(operation)
        else:
            turner.follow(operation)


def _has_channels_first(editor: Rewriter, convolution: Operation) -> bool:
    (x, kernel), (x_axes, _, y_axes) = convolution.inputs, convolution.params["dimension_numbers"]
    is_layer = editor.is_static(kernel) and not editor.is_static(x)
    return is_layer and x.ndim > 2 and x_axes == y_axes == tuple(range(x.ndim))


class _Turner:
    def __init__(self, editor: Rewriter) -> None:
        self._editor = editor
        self._behind: dict[Value, _Turn] = {}
        """The values that only undo a turn."""
        self._turned: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def convolve(self, operation: Operation) -> None:
        (x, kernel), numbers = operation.inputs, operation.params["dimension_numbers"]
        turn = _Turn(1, x.ndim)
        axes = turn.places(range(x.ndim))
        changes = {"dimension_numbers": numbers._replace(lhs_spec=axes, out_spec=axes)}
        self._redo(operation, [self._transposed(operation, x, turn.order), kernel], turn, changes)

    def follow(self, operation: Operation) -> None:
        """Does an operation on turned values, if that saves a transposition or puts one off."""
        behind = [x for x in operation.inputs if x in self._behind]
        if not behind or operation.effects or operation.params.get("sharding") is not None:
            return
        x = max(behind, key=lambda x: x.size)
        turn, others = self._behind[x], operation.inputs[1:]
        if operation.kind == "transpose":
            (y,) = operation.outputs
            self._editor.alias(y, self._transposed(operation, x, operation.params["permutation"]))
        elif operation.kind in (*ELEMENTWISE, "concatenate"):
            if 2 * sum(x.size for x in behind) >= operation.outputs[0].size:
                inputs = [self._transposed(operation, x, turn.order) for x in operation.inputs]
                self._redo(operation, inputs, *_alike(operation, turn))
        elif x is operation.inputs[0] and (rule := _rule(operation)) and (found := rule(operation, turn)):
            self._redo(operation, [self._transposed(operation, x, turn.order), *others], *found)

    def _redo(self, site: Operation, inputs: Sequence[Value], turn: _Turn, changes: dict[str, Any]) -> None:
        avals = (y.aval.update(shape=turn.each(y.shape)) for y in site.outputs)
        if is_reshape(site):
            news = [self._reshaped(site, inputs[0], turn.each(site.outputs[0].shape))]
        else:
            news = list(self._editor.add(site, inputs, *avals, params={**site.params, **changes}))
        for old, new in zip(site.outputs, news, strict=True):
            self._editor.alias(old, back := self._transposed(site, new, turn.places(range(turn.rank))))
            if back is not new:
                self._behind[back], self._turned[back, turn.order] = turn, new

    def _transposed(self, site: Operation, x: Value, order: Sequence[int]) -> Value:
        order = tuple(map(int, order))
        if not x.ndim or order == tuple(range(x.ndim)):
            return x
        if (x, order) not in self._turned:
            self._turned[x, order] = self._transpose(site, x, order)
        return self._turned[x, order]

    def _transpose(self, site: Operation, x: Value, order: tuple[int, ...]) -> Value:
        shape, long = tuple(x.shape[axis] for axis in order), [axis for axis in order if x.shape[axis] != 1]
        aval = x.aval.update(shape=shape)
        if earlier := self._editor.producer(x, "transpose"):
            return self._transposed(
                site, earlier.inputs[0], [earlier.params["permutation"][i] for i in order]
            )
        if spread := self._editor.producer(x, "broadcast_in_dim"):
            places = [order.index(axis) for axis in spread.params["broadcast_dimensions"]]
            source = self._transposed(
                site, spread.inputs[0], sorted(range(len(places)), key=places.__getitem__)
            )
            params = {**spread.params, "shape": shape, "broadcast_dimensions": tuple(sorted(places))}
            return self._editor.add(site, [source], aval, primitive=spread.primitive, params=params)[0]
        if long == sorted(long):
            return self._reshaped(site, x, shape)
        return self._editor.add(site, [x], aval, primitive=lax.transpose_p, params={"permutation": order})[0]

    def _reshaped(self, site: Operation, x: Value, shape: tuple[int, ...]) -> Value:
        params = {"new_sizes": shape, "dimensions": None, "sharding": None}
        return self._editor.add(
            site, [x], x.aval.update(shape=shape), primitive=lax.reshape_p, params=params
        )[0]


def _rule(operation: Operation) -> Callable[[Operation, _Turn], _Turned | None] | None:
    return _reshape if is_reshape(operation) else _RULES.get(operation.kind)


def _alike(operation: Operation, turn: _Turn) -> _Turned:
    """For operations whose results have the axes of their operand."""
    given = {name: value for name, value in operation.params.items() if value is not None}
    changes: dict[str, Any] = {name: turn.each(given[name]) for name in _PER_AXIS & given.keys()}
    if operation.kind == "rev":
        changes["dimensions"] = tuple(sorted(turn.places(given["dimensions"])))
    return turn, changes | {
        name: turn.order.index(given[name]) for name in {"dimension", "axis"} & given.keys()
    }


def _reduction(operation: Operation, turn: _Turn) -> _Turned:
    axes, rank = operation.params["axes"], operation.outputs[0].ndim
    axis = rank - 1 if turn.axis in axes else turn.axis - sum(other < turn.axis for other in axes)
    return _Turn(axis, rank), {"axes": tuple(sorted(turn.places(axes)))}


def _reshape(operation: Operation, turn: _Turn) -> _Turned | None:
    """The channels must stay one whole axis."""
    before, after = operation.inputs[0].shape, operation.outputs[0].shape
    place = math.prod(before[: turn.axis]), before[turn.axis]
    axes = (axis for axis, size in enumerate(after) if (math.prod(after[:axis]), size) == place)
    return next(((_Turn(axis, len(after)), {}) for axis in axes), None)


def _broadcast(operation: Operation, turn: _Turn) -> _Turned | None:
    places, shape = operation.params["broadcast_dimensions"], operation.outputs[0].shape
    if list(places) != sorted(places):
        return None
    after = _Turn(places[turn.axis], len(shape))
    return after, {"shape": after.each(shape), "broadcast_dimensions": after.places(turn.each(places))}


def _gather(operation: Operation, turn: _Turn) -> _Turned | None:
    numbers = operation.params["dimension_numbers"]
    kept = [axis for axis in range(turn.rank) if axis not in numbers.collapsed_slice_dims]
    if turn.axis not in kept or numbers.operand_batching_dims:
        return None
    after = _Turn(numbers.offset_dims[kept.index(turn.axis)], operation.outputs[0].ndim)
    numbers = numbers._replace(
        offset_dims=tuple(sorted(after.places(numbers.offset_dims))),
        collapsed_slice_dims=turn.places(numbers.collapsed_slice_dims),
        start_index_map=turn.places(numbers.start_index_map),
    )
    return after, {"dimension_numbers": numbers, "slice_sizes": turn.each(operation.params["slice_sizes"])}


_RULES: dict[str, Callable[[Operation, _Turn], _Turned | None]] = {
    **dict.fromkeys(("slice", "split", "pad", "rev", *POOLINGS), _alike),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "broadcast_in_dim": _broadcast,
    "gather": _gather,
}
