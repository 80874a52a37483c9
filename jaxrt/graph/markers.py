"""Operations that compute nothing, and carry a fact from one pass to a later one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

filled_p = Primitive("filled")


def filled(cache: jax.Array, count: jax.Array, axis: int) -> jax.Array:
    """Returns `cache`, and promises that its frames from `count` on, along `axis`, change no result.

    An attention that reads the result may therefore skip them. `count` is an int32 scalar; under
    `jax.vmap` it gains the leading axes of `cache`.
    """
    result: jax.Array = filled_p.bind(cache, count, axis=axis)
    return result


def _batched(arguments: Any, axes: Any, *, axis: int) -> tuple[Any, int]:
    size = next(x.shape[a] for x, a in zip(arguments, axes, strict=True) if a is not None)
    cache, count = (
        jnp.broadcast_to(x, (size, *x.shape)) if a is None else jnp.moveaxis(x, a, 0)
        for x, a in zip(arguments, axes, strict=True)
    )
    return filled(cache, count, axis + 1), 0


filled_p.def_impl(lambda cache, count, *, axis: cache)
filled_p.def_abstract_eval(lambda cache, count, *, axis: cache)
mlir.register_lowering(filled_p, lambda context, cache, count, *, axis: [cache])
batching.primitive_batchers[filled_p] = _batched
ad.defjvp(filled_p, lambda tangent, cache, count, *, axis: tangent, None)
