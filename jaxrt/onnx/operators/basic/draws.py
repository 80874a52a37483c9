"""Random numbers. Each call draws anew from the model's `rngs`, so they differ from any other runtime's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.table import Array, Shaped, operator
from jaxrt.onnx.values import check_size, jax_dtype


def _seeded(key: Array, seed: float | None) -> Array:
    return key if seed is None else jax.random.fold_in(key, np.float32(seed).view(np.uint32))


def _drawn(sample: Callable[..., Array], key: Array, seed: float | None, shape: Any, dtype: Any) -> Array:
    return sample(_seeded(key, seed), check_size(shape, jnp), dtype)


def _dtype(code: int | None, like: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(like.dtype) if code is None else jax_dtype(code)


@operator("RandomNormal")
def _normal(
    *,
    key: Array,
    shape: tuple[int, ...],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Array:
    return mean + scale * _drawn(jax.random.normal, key, seed, shape, jax_dtype(dtype))


@operator("RandomNormalLike")
def _normal_like(
    x: Shaped,
    *,
    key: Array,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Array:
    return mean + scale * _drawn(jax.random.normal, key, seed, x.shape, _dtype(dtype, x))


@operator("RandomUniform")
def _uniform(
    *,
    key: Array,
    shape: tuple[int, ...],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Array:
    return low + (high - low) * _drawn(jax.random.uniform, key, seed, shape, jax_dtype(dtype))


@operator("RandomUniformLike")
def _uniform_like(
    x: Shaped,
    *,
    key: Array,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Array:
    return low + (high - low) * _drawn(jax.random.uniform, key, seed, x.shape, _dtype(dtype, x))


@operator("Bernoulli")
def _bernoulli(chance: Array, *, key: Array, dtype: int | None = None, seed: float | None = None) -> Array:
    return jax.random.bernoulli(_seeded(key, seed), chance).astype(_dtype(dtype, chance))


@operator("Multinomial")
def _multinomial(
    logits: Array, *, key: Array, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Array:
    shape = check_size((logits.shape[0], sample_size), jnp)
    return jax.random.categorical(_seeded(key, seed), logits[:, None], shape=shape).astype(jax_dtype(dtype))
