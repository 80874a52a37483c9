"""Computes once what a value only repeats, where a slice keeps one copy, as of a mask for every head."""

from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrt.graph import Operation, Value, bind
from jaxrt.graph.kinds import PLAIN
from jaxrt.optimize.patterns.values import reshaped_axes, varying
from jaxrt.optimize.rewriter import Rewriter


def drop_repeats(editor: Rewriter) -> None:
    """XLA would fuse such work into the slice, but the machine would do all of it."""
    axes = cache(partial(varying, editor))

    def maker(x: Value) -> Operation | None:
        return editor.producer(x) if x.size and len(axes(x)) < sum(size > 1 for size in x.shape) else None

    for cut in editor.find("slice"):
        (whole,), (part,) = cut.inputs, cut.outputs
        if maker(whole) and part.size and all(part.shape[axis] == whole.shape[axis] for axis in axes(whole)):
            values = [whole]
            for x in values:
                if operation := maker(x):
                    values += (y for y in operation.inputs if y not in values)
            sources = [x for x in values if not maker(x)]
            editor.replace(part, partial(_from_sources, maker, cut, sources), *sources)


def _from_sources(
    maker: Callable[[Value], Operation | None], cut: Operation, sources: Sequence[Value], *arrays: Any
) -> Any:
    given = dict(zip(sources, arrays, strict=True))

    @cache
    def once(x: Value) -> Any:
        return _once(operation, *map(once, operation.inputs)) if (operation := maker(x)) else given[x]

    return jnp.broadcast_to(once(cut.inputs[0]), cut.outputs[0].shape)


def _once(operation: Operation, *arrays: Any) -> Any:
    """An operation that `varying` sees through, on `arrays` that have size 1 where they repeat."""
    (out,), params = operation.outputs, operation.params
    if operation.kind in PLAIN:
        return bind(operation, *jnp.broadcast_arrays(*arrays))[0]
    if operation.kind == "transpose":
        return bind(operation, *arrays)[0]
    if operation.kind == "iota":
        return lax.broadcasted_iota(out.dtype, _only(out, [params["dimension"]]), params["dimension"])
    (array,), (x,) = arrays, operation.inputs
    kept = frozenset(axis for axis, size in enumerate(jnp.shape(array)) if size > 1)
    if operation.kind == "broadcast_in_dim":
        places = params["broadcast_dimensions"]
        return lax.broadcast_in_dim(array, _only(out, [places[axis] for axis in kept]), places)
    after = reshaped_axes(kept, x.shape, out.shape)
    return jnp.broadcast_to(array, _only(x, reshaped_axes(after, out.shape, x.shape))).reshape(
        _only(out, after)
    )


def _only(x: Value, axes: Container[int]) -> tuple[int, ...]:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
