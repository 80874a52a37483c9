"""Rewrites the relative shift, which turns scores for each distance into scores for each key, as `shift`.

Models pad, reshape and slice to that end, or gather. Any of these is known by where it takes its entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxrt.graph import Editor, Matcher, Operation, Value
from jaxrt.pulse.idioms.affine import Form, Trail
from jaxrt.pulse.idioms.spots import Spot

shift_p = Primitive("shift")
"""`y[..., i, j] = x[..., i, start + sign * (j - i)]` for `j < length`.

Where `x` has no such column it is NaN, which stands for whatever the model wraps round to there.
"""


def _shift(x: Any, *, start_indices: tuple[int], sign: int, length: int) -> Any:
    i, j = (lax.broadcasted_iota(np.int32, (*x.shape[:-1], length), x.ndim - back) for back in (2, 1))
    columns = start_indices[0] + sign * (j - i)
    return jnp.take_along_axis(x, jnp.where(columns < 0, x.shape[-1], columns), -1, mode="fill")


shift_p.def_impl(_shift)
shift_p.def_abstract_eval(lambda x, *, length, **_: x.update(shape=(*x.shape[:-1], length)))
mlir.register_lowering(shift_p, mlir.lower_fun(_shift, multiple_results=False))

_PADS = ("pad", "concatenate", "scatter", "dynamic_update_slice")
_SLICES = ("slice", "dynamic_slice")


@dataclass(frozen=True)
class _Shift:
    """`result` is `source`, whose axis `along` is read at `start + sign * (column - row)`."""

    result: Value
    source: Value
    along: int
    kept: dict[int, int]
    """For the result's axes that the source has too, its own."""
    row: int
    column: int
    start: int
    sign: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.result.shape[self.row], self.result.shape[self.column], self.source.shape[self.along]

    @property
    def wraps(self) -> bool:
        rows, columns, width = self.sizes
        return not all(0 <= self.start + self.sign * far < width for far in (1 - rows, columns - 1))

    def rewrite(self, editor: Editor) -> None:
        others = [axis for axis in self.kept if axis != self.row]
        order = [*(self.kept[axis] for axis in (*others, self.row) if axis in self.kept), self.along]
        places, (rows, columns, width) = [*others, self.row, self.column], self.sizes

        def shifted(x: Any) -> Any:
            x = lax.squeeze(x, [axis for axis in range(x.ndim) if axis not in order])
            x = lax.transpose(x, np.argsort(np.argsort(order)).tolist())
            if self.row not in self.kept:
                x = lax.broadcast_in_dim(x, (*x.shape[:-1], rows, width), (*range(x.ndim - 1), x.ndim))
            y = shift_p.bind(x, start_indices=(self.start,), sign=self.sign, length=columns)
            y = lax.transpose(y, np.argsort(places).tolist())
            return lax.broadcast_in_dim(y, self.result.shape, sorted(places))

        editor.replace(self.result, shifted, self.source)


def shifts(matcher: Matcher) -> Iterator[Spot]:
    for operation in matcher.find(*_SLICES, "reshape", "rev", "gather"):
        found = _follow(matcher, operation.outputs[0]) if _may_shift(matcher, operation) else None
        # A tiny matrix may trace differently, and is then tried beside the stream, which NaN would spoil.
        if found and (min(found.sizes) > 2 or not found.wraps):
            yield Spot(operation, found.sizes, len(found.sizes), found.rewrite)


def middles(matcher: Matcher) -> Iterator[Spot]:
    """The slices that may grow at both ends, as `table[centre - T : centre + T]` does.

    Traces can be compared where the start is an input, as it is for `dynamic_slice`.
    """
    for operation in matcher.find("slice"):
        starts, (result,) = operation.params["start_indices"], operation.outputs
        if set(operation.params["strides"] or ()) <= {1}:
            cut = partial(lax.dynamic_slice, start_indices=starts, slice_sizes=result.shape)
            rewrite = partial(_replace, operation, cut)
            yield from (
                Spot(operation, side, 2, rewrite)
                for side in zip(starts, result.shape, strict=True)
                if side[0]
            )


def _replace(operation: Operation, fn: Any, editor: Editor) -> None:
    editor.replace(operation.outputs, fn, *operation.inputs)


def _may_shift(matcher: Matcher, operation: Operation) -> bool:
    """A quick test that rules out most operations."""
    result, kinds = operation.outputs[0], set()

    def moves(op: Operation) -> bool:
        kinds.add(op.kind)
        return op.kind in (*_SLICES, "reshape", "rev", "squeeze", "transpose", "broadcast_in_dim")

    matcher.before(result, moves)
    rearranges = "gather" in kinds or ("reshape" in kinds and not kinds.isdisjoint(_PADS + _SLICES))
    return rearranges and result.ndim > 1 and jnp.issubdtype(result.dtype, jnp.floating)


def _follow(matcher: Matcher, result: Value) -> _Shift | None:
    """The nearest value that `result` is a shift of, without the padding that only serves the shift."""
    trail, found = Trail(matcher, result), None
    place = trail.back(*trail.start)
    while place is not None:
        nearer, found = found, _as_shift(trail, result, *place)
        if nearer and not found:
            return nearer
        if found and not matcher.producer(place[0], *_PADS):
            break
        place = trail.back(*place)
    return found


def _as_shift(trail: Trail, result: Value, source: Value, flat: Form) -> _Shift | None:
    if not source.size:
        return None
    before = list(trail.conditions)
    index = trail.digits(flat, source.shape)
    conditions, trail.conditions = trail.conditions, before
    kept, distances = {}, []
    for axis, form in enumerate(index):
        (moving,) = np.nonzero(form[1:])
        if sorted(form[1:][moving]) == [-1, 1]:
            distances.append((axis, *moving.tolist()))
        elif source.shape[axis] > 1:
            own = int(moving[0]) if len(moving) else None
            if own is None or own in kept or (form != trail.axes[own]).any():
                return None
            if source.shape[axis] != result.shape[own]:
                return None
            kept[own] = axis
    if len(distances) != 1:
        return None
    ((along, row, column),) = distances
    row, column = (column, row) if column in kept else (row, column)
    read, width = index[along], source.shape[along]

    def follows(form: Form, size: int) -> bool:
        """Whether a condition holds wherever the source has the column that is read."""
        for factor in (0, form[1 + column] * read[1 + column]):
            (least, most), reach = trail.ends(form - factor * read), factor * (width - 1)
            if least + min(reach, 0) >= 0 and most + max(reach, 0) < size:
                return True
        return False

    if column in kept or not all(follows(*condition) for condition in conditions):
        return None
    return _Shift(result, source, along, kept, row, column, int(read[0]), int(read[1 + column]))
