"""Rules that bring gathers, scatters and dynamic slices to plain forms, with int32 indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Operation, bind, body, call
from jaxrt.graph.axes import other_axes, window_axes
from jaxrt.graph.kinds import SCATTERS
from jaxrt.optimize.closing.table import Pair, expands, has_complex, is_paired, on_pairs
from jaxrt.optimize.machine.fusion import MOST_WIDENED
from jaxrt.optimize.machine.indexing import MOST_LOOKUPS, applies_function, is_plain_scatter

_FUNCTIONS: dict[str, Callable[..., Any]] = {kind: getattr(lax, kind.replace("-", "_")) for kind in SCATTERS}


def _as_int32(indices: Any) -> Any:
    """An index that does not fit stays out of range, on the same side."""
    if indices.dtype.itemsize >= 4 and indices.dtype != np.int32:
        low, high = np.array([-(indices.dtype.kind == "i"), 2**31 - 1], indices.dtype)
        indices = lax.clamp(low, indices, high)
    return indices.astype(np.int32)


def _with_batches(indices: Any, axes: Sequence[int]) -> Any:
    """int32 indices with one more column for each of their batching `axes`, which counts along it."""
    counts = (lax.broadcasted_iota(np.int32, (*indices.shape[:-1], 1), axis) for axis in axes)
    return jnp.concatenate([_as_int32(indices), *counts], -1)


@expands("dynamic_update_slice", when=lambda operation: not operation.inputs[1].size)
@expands(*SCATTERS, when=lambda operation: not operation.inputs[2].size)
def _unchanged(operation: Operation, x: Any, *_: Any) -> Any:
    return x


def _arrays(operation: Operation) -> int:
    return 1 if operation.kind == "dynamic_slice" else 2


def _has_other_starts(operation: Operation) -> bool:
    return any(x.dtype != np.int32 for x in operation.inputs[_arrays(operation) :])


@expands("dynamic_slice", "dynamic_update_slice", when=_has_other_starts)
def _at_int32(operation: Operation, *inputs: Any) -> list[Any]:
    return bind(operation, *inputs[: _arrays(operation)], *map(_as_int32, inputs[_arrays(operation) :]))


def _is_batched(gather: Operation) -> bool:
    return (
        bool(gather.params["dimension_numbers"].operand_batching_dims) or gather.inputs[1].dtype != np.int32
    )


@expands("gather", when=_is_batched)
def _unbatched(operation: Operation, x: Any, indices: Any) -> list[Any]:
    offsets, collapsed, axes, batching, own = operation.params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(offsets, tuple(sorted((*collapsed, *batching))), (*axes, *batching))
    indices = _with_batches(indices, own)
    return bind(operation, x, indices, dimension_numbers=numbers, indices_are_sorted=False)


def _fills_much(gather: Operation) -> bool:
    """Whether a gather fills, and may go to the kernel, which only clamps."""
    x, indices = gather.inputs
    is_large = x.size > MOST_WIDENED or indices.size > MOST_LOOKUPS or is_paired(x)
    return is_large and gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP


@expands("gather", when=_fills_much)
def _filled(operation: Operation, x: Any, indices: Any) -> Any:
    params = operation.params
    offsets, _, axes, *_ = params["dimension_numbers"]
    (taken,) = bind(operation, x, indices, mode=lax.GatherScatterMode.CLIP, fill_value=None)
    lasts = np.array([x.shape[axis] - params["slice_sizes"][axis] for axis in axes], np.int32)
    inside = ((indices >= 0) & (indices <= lasts.reshape(*[1] * (indices.ndim - 1), -1))).all(-1)
    inside = lax.broadcast_in_dim(inside, taken.shape, other_axes(operation.outputs[0], offsets))
    return lax.select(inside, taken, lax.full_like(taken, params["fill_value"]))


@expands("scatter", when=applies_function)
@expands("scatter-mul", when=has_complex)
def _one_by_one(operation: Operation, x: Any, *rest: Any) -> Any:
    """For the functions that the machine's scatter lacks."""
    indices, updates, numbers = _plain(operation, x, *rest)
    axes, sizes = numbers.scatter_dims_to_operand_dims, updates.shape[1:]
    combine: Any = jax.vmap(lambda *pair: call(body(operation.params["update_jaxpr"]), *pair)[0])
    lasts = np.array([x.shape[axis] - sizes[axis] for axis in axes], np.int32)

    def write(x: Any, item: Any) -> Any:
        index, update = item
        row = dict(zip(axes, jnp.clip(index, 0, lasts), strict=True))
        starts = [row.get(axis, np.int32(0)) for axis in range(x.ndim)]
        old = lax.dynamic_slice(x, starts, sizes)
        new = combine(old.ravel(), update.ravel()).reshape(sizes)
        if operation.params["mode"] != lax.GatherScatterMode.CLIP:
            new = lax.select(((index >= 0) & (index <= lasts)).all(), new, old)
        return lax.dynamic_update_slice(x, new, starts), None

    return lax.scan(write, x, (indices, updates))[0]


@expands(*SCATTERS, when=lambda operation: not is_plain_scatter(operation))
def _plain_scatter(operation: Operation, x: Any, *rest: Any) -> Any:
    return _scatter(operation, x, *_plain(operation, x, *rest))


def _plain(operation: Operation, x: Any, indices: Any, updates: Any) -> tuple[Any, Any, Any]:
    """A scatter's indices, updates and dimension numbers, in the form of `is_plain_scatter`."""
    windows, _, axes, batching, own = operation.params["dimension_numbers"]
    places, count = window_axes(operation), math.prod(indices.shape[:-1])
    sizes = [updates.shape[places[axis]] if axis in places else 1 for axis in range(x.ndim)]
    updates = updates.transpose(*other_axes(operation.inputs[2], windows), *windows).reshape(count, *sizes)
    indices = _with_batches(indices, own).reshape(count, len(axes) + len(batching))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, 1 + x.ndim)), (), (*axes, *batching))
    return indices, updates, numbers


@on_pairs("scatter", "scatter-add", "scatter-sub")
def _scatter_parts(operation: Operation, x: Pair, indices: Any, updates: Pair) -> Pair:
    numbers = operation.params["dimension_numbers"]
    return Pair(*(_scatter(operation, a, indices, b, numbers) for a, b in zip(x, updates, strict=True)))


def _scatter(operation: Operation, x: Any, indices: Any, updates: Any, numbers: Any) -> Any:
    options = {name: operation.params[name] for name in ("unique_indices", "mode")}
    return _FUNCTIONS[operation.kind](x, indices, updates, numbers, **options)
