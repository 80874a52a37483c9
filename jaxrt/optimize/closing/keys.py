"""Rules for random keys of JAX's default kind, threefry. They give the very bits that JAX gives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxrt.graph import Operation
from jaxrt.optimize.closing.table import Pair, expands, on_pairs

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@on_pairs("random_wrap")
def _wrap(operation: Operation, data: Any) -> Pair:
    return Pair(data[..., 0], data[..., 1])


@on_pairs("random_unwrap")
def _unwrap(operation: Operation, keys: Pair) -> Any:
    return jnp.stack(keys, -1)


def _mapped(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return _mapped(jax.vmap(function), rank - 1) if rank else function


@on_pairs("random_seed")
def _seed(operation: Operation, seeds: Any) -> Any:
    return _wrap(operation, _mapped(threefry.seed, seeds.ndim)(seeds))


@on_pairs("random_split")
def _split(operation: Operation, keys: Pair) -> Any:
    split = _mapped(lambda key: threefry.split(key, operation.params["shape"]), keys.first.ndim)
    return _wrap(operation, split(jnp.stack(keys, -1)))


@on_pairs("random_fold_in")
def _fold_in(operation: Operation, keys: Pair, data: Any) -> Any:
    *parts, data = (jnp.broadcast_to(x, operation.outputs[0].shape) for x in (*keys, data))
    return _wrap(operation, _mapped(threefry.fold_in, data.ndim)(jnp.stack(parts, -1), data))


@on_pairs("random_bits")
def _bits(operation: Operation, keys: Pair) -> Any:
    width, shape = operation.params["bit_width"], operation.params["shape"]
    return _mapped(lambda key: threefry.random_bits(key, width, shape), keys.first.ndim)(jnp.stack(keys, -1))


@expands("iota_2x32_shape", when=lambda operation: operation.outputs[0].size < 2**32)
def _counters(operation: Operation) -> list[Any]:
    shape = operation.params["shape"]
    steps = (np.uint32(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    zeros = jnp.zeros(shape, np.uint32)
    return [
        zeros,
        sum((lax.broadcasted_iota(np.uint32, shape, a) * step for a, step in enumerate(steps)), zeros),
    ]


@expands("threefry2x32")
def _hash(operation: Operation, first: Any, second: Any, x: Any, y: Any) -> list[Any]:
    keys = first, second, lax.bitwise_xor(lax.bitwise_xor(first, second), _PARITY)
    x, y = lax.add(x, first), lax.add(y, second)
    for round_ in range(1, 6):
        for places in _ROTATIONS[(round_ - 1) % 2]:
            x = lax.add(x, y)
            high, low = (
                lax.shift_left(y, np.uint32(places)),
                lax.shift_right_logical(y, np.uint32(32 - places)),
            )
            y = lax.bitwise_xor(x, lax.bitwise_or(high, low))
        x, y = lax.add(x, keys[round_ % 3]), lax.add(y, lax.add(keys[(round_ + 1) % 3], np.uint32(round_)))
    return [x, y]
