"""Follows all entries of a value back through reshapes, slices, pads and gathers at once.

An index is a `Form`: `form[0] + form[1:] @ entry`, for each `entry` of the value that the trail starts from.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Matcher, Operation, Value
from jaxrt.graph.axes import window_axes

Form = Any
"""A NumPy vector of Python's integers, which do not overflow."""
Place = tuple[Value, Form]
"""A value, and an index into it as if it were flat."""

_ENDLESS = 2**63
_WRAPPED = ("select_n", ("lt", "index", 0), "index", ("add", "index", "size"))
"""How JAX counts a negative index from the end."""


class Trail:
    """What it says holds for the entries where each of `conditions`, `(form, size)`, is in `range(size)`.

    Any other entry is zero, NaN, or some other entry of the value that the trail has reached.
    """

    def __init__(self, matcher: Matcher, value: Value) -> None:
        self.matcher, self.shape = matcher, value.shape
        self.conditions: list[tuple[Form, int]] = []
        self.one, *units = np.eye(value.ndim + 1, dtype=int).astype(object)
        self.axes = [unit * (size > 1) for unit, size in zip(units, self.shape, strict=True)]
        self.start: Place = value, self._flat(self.axes, self.shape)

    def ends(self, form: Form) -> tuple[int, int]:
        """The least and the most that a form is."""
        moves = [step * (size - 1) for step, size in zip(form[1:], self.shape, strict=True)]
        return form[0] + sum(min(move, 0) for move in moves), form[0] + sum(max(move, 0) for move in moves)

    def digits(self, flat: Form, sizes: Sequence[int]) -> list[Form]:
        """The index along each axis. A step of a little less than a row is one down and a little back."""
        digits = []
        for size in reversed(sizes):
            carry = (flat + (size - 1) // 2) // size
            carry[0] = flat[0] // size
            digits.append(flat - carry * size)
            self.conditions.append((digits[-1], size))
            flat = carry
        self.conditions.append((flat, 1))
        return digits[::-1]

    def back(self, value: Value, flat: Form) -> Place | None:
        """Where the entries come from, if the operation that makes `value` only moves them."""
        operation = self.matcher.producer(value)
        if operation is None or not value.size:
            return None
        kind, params = operation.kind, operation.params
        if kind in ("reshape", "squeeze", "copy", "stop_gradient"):
            return operation.inputs[0], flat
        if kind == "gather":
            return self._gathered(operation, flat)
        if cut := self._cut(operation):
            return cut[0], self._moved(flat, value.shape, cut[0].shape, cut[1])
        if kind not in ("transpose", "broadcast_in_dim", "rev"):
            return None
        x, index = operation.inputs[0], self.digits(flat, value.shape)
        for axis in params.get("dimensions", ()):
            index[axis] = (x.shape[axis] - 1) * self.one - index[axis]
        order = np.argsort(params["permutation"]) if kind == "transpose" else range(x.ndim)
        return self._spread(x, [index[axis] for axis in params.get("broadcast_dimensions", order)])

    def number(self, value: Value, flat: Form) -> Form | None:
        """The entries of a value, if they are whole numbers that follow evenly from the position."""
        if not jnp.issubdtype(value.dtype, jnp.integer) or value.dtype.itemsize < 4:
            return None
        if value.constant is not None:
            return self._tabulated(np.asarray(value.constant), flat)
        if (operation := self.matcher.producer(value)) is None:
            return None
        kind = operation.kind
        if found := self.matcher.match(value, _WRAPPED):
            if (form := self.number(found["index"], flat)) is not None:
                self.conditions.append((form, _ENDLESS))
            return form
        if kind == "select_n" and self._is_zero(operation.inputs[0]):
            return self.number(operation.inputs[1], flat)
        if kind == "convert_element_type":
            return self.number(operation.inputs[0], flat)
        if kind not in ("iota", "concatenate", "add", "sub", "mul", "neg", "max", "min"):
            place = self.back(value, flat)
            return place and self.number(*place)
        index = self.digits(flat, value.shape)
        if kind == "iota":
            return index[operation.params["dimension"]]
        if kind == "concatenate":
            return self._column(operation, index)
        forms = [self.number(*self._spread(x, index[: x.ndim])) for x in operation.inputs]
        if any(form is None for form in forms):
            return None
        return self._clipped(kind, *forms) if kind in ("max", "min") else _arithmetic(kind, *forms)

    def _clipped(self, kind: str, x: Form, y: Form) -> Form:
        moving, bound = (y, x) if y[1:].any() else (x, y)
        self.conditions.append((moving - bound if kind == "max" else bound - moving, _ENDLESS))
        return moving

    def _flat(self, index: Sequence[Form], shape: Sequence[int]) -> Form:
        return sum((digit * math.prod(shape[axis + 1 :]) for axis, digit in enumerate(index)), 0 * self.one)

    def _spread(self, x: Value, index: Sequence[Form]) -> Place:
        return x, self._flat([i * (size > 1) for i, size in zip(index, x.shape, strict=True)], x.shape)

    def _cut(self, operation: Operation) -> tuple[Value, Sequence[int]] | None:
        """The input that an operation crops or pads with zeros, and where in it the result starts."""
        kind, params, inputs = operation.kind, operation.params, operation.inputs
        if kind == "slice" and set(params["strides"] or ()) <= {1}:
            return inputs[0], params["start_indices"]
        if kind == "dynamic_slice":
            starts = self._corner(inputs[1:], inputs[0], operation.outputs[0])
            return None if starts is None else (inputs[0], starts)
        if kind in ("scatter", "dynamic_update_slice"):
            return self._written(operation)
        if kind not in ("pad", "concatenate"):
            return None
        kept = [index for index, x in enumerate(inputs) if not self._is_zero(x)]
        if kind == "pad":
            lows, _, gaps = zip(*params["padding_config"], strict=True)
            return (inputs[0], [-low for low in lows]) if kept == [0] and not any(gaps) else None
        if len(kept) != 1:
            return None
        along, x = params["dimension"], inputs[kept[0]]
        lead = sum(part.shape[along] for part in inputs[: kept[0]])
        return x, [-lead * (axis == along) for axis in range(x.ndim)]

    def _written(self, operation: Operation) -> tuple[Value, Sequence[int]] | None:
        """A block that is written into zeros is padded with them."""
        zeros, block, *places = operation.inputs
        axes: Sequence[int] = range(zeros.ndim)
        if operation.kind == "scatter":
            places, block = [block], places[0]
            axes = operation.params["dimension_numbers"].scatter_dims_to_operand_dims
            if places[0].shape != (1,) or block.ndim != zeros.ndim:
                return None
        starts = self._corner(places, zeros, block, axes) if self._is_zero(zeros) else None
        return None if starts is None else (block, [-start for start in starts])

    def _corner(
        self, places: Sequence[Value], whole: Value, part: Value, axes: Sequence[int] | None = None
    ) -> list[int] | None:
        """Where a part starts, if that is given by constants along `axes`, and leaves it inside the whole."""
        starts = [0] * whole.ndim
        for axis, place in zip(axes or range(whole.ndim), places, strict=True):
            form = self.number(place, 0 * self.one)
            if form is None or not 0 <= form[0] <= whole.shape[axis] - part.shape[axis]:
                return None
            starts[axis] = form[0]
        return starts

    def _is_zero(self, x: Value) -> bool:
        x = self.matcher.before(x, lambda op: op.kind in ("broadcast_in_dim", "convert_element_type"))
        return x.constant is not None and isinstance(x.dtype, np.dtype) and not np.any(x.constant)

    def _moved(self, flat: Form, new: Sequence[int], old: Sequence[int], starts: Sequence[int]) -> Form:
        """An axis that is left whole stays merged with the one before it, so an index may run across both."""
        cuts = [axis for axis in range(len(new)) if not axis or starts[axis] or new[axis] != old[axis]]
        runs = list(itertools.pairwise([*cuts, len(new)]))
        digits = self.digits(flat, [math.prod(new[a:b]) for a, b in runs])
        index = [
            digit + int(starts[a]) * math.prod(new[a + 1 : b]) * self.one
            for digit, (a, b) in zip(digits, runs, strict=True)
        ]
        sizes = [math.prod(old[a:b]) for a, b in runs]
        self.conditions += zip(index, sizes, strict=True)
        return self._flat(index, sizes)

    def _gathered(self, operation: Operation, flat: Form) -> Place | None:
        (x, indices), numbers = operation.inputs, operation.params["dimension_numbers"]
        if np.nan_to_num(operation.params["fill_value"] or 0):
            return None
        result = self.digits(flat, operation.outputs[0].shape)
        rows = [digit for axis, digit in enumerate(result) if axis not in numbers.offset_dims]
        index = [0 * self.one] * x.ndim
        for axis, own in window_axes(operation).items():
            index[axis] = result[own]
        for axis, own in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
            index[axis] = rows[own]
        for column, axis in enumerate(numbers.start_index_map):
            start = self.number(indices, self._flat([*rows, column * self.one], indices.shape))
            if start is None:
                return None
            self.conditions.append((start, x.shape[axis] - operation.params["slice_sizes"][axis] + 1))
            index[axis] = index[axis] + start
        return x, self._flat(index, x.shape)

    def _column(self, operation: Operation, index: list[Form]) -> Form | None:
        """The numbers in a concatenation, if they all lie in one of its parts."""
        axis = operation.params["dimension"]
        for part in operation.inputs:
            least, most = self.ends(index[axis])
            if 0 <= least <= most < part.shape[axis]:
                return self.number(*self._spread(part, index))
            index[axis] = index[axis] - part.shape[axis] * self.one
        return None

    def _tabulated(self, data: np.ndarray, flat: Form) -> Form | None:
        least, most = self.ends(flat)
        if least < 0 or most >= data.size:
            return None
        shape = [size if step else 1 for step, size in zip(flat[1:], self.shape, strict=True)]
        strides = [step * data.itemsize for step in flat[1:]]
        read = np.lib.stride_tricks.as_strided(data.ravel()[flat[0] :], shape, strides)
        form = int(read.flat[0]) * self.one
        for axis, unit in enumerate(self.axes):
            if shape[axis] > 1:
                steps = np.diff(read, axis=axis)
                if steps.min() != steps.max():
                    return None
                form = form + int(steps.flat[0]) * unit
        return form


def _arithmetic(kind: str, x: Any, y: Any = None) -> Any:
    if kind == "mul":
        return x * y[0] if not y[1:].any() else y * x[0] if not x[1:].any() else None
    return -x if kind == "neg" else x + y if kind == "add" else x - y
