"""Typed PRNG keys, and the uint32 data that stands for them in buffers and files."""

from typing import Any

import jax
import jax.numpy as jnp


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed keys, or describes one."""
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def unwrap_key(value: Any) -> Any:
    """The uint32 data of typed keys. Anything else is returned as it is."""
    return jax.random.key_data(value) if is_key(value) else value


def wrap_key(data: Any, dtype: Any) -> jax.Array:
    """Typed keys of `dtype` from their uint32 data."""
    impls = []
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype))
    keys: jax.Array = jax.random.wrap_key_data(data, impl=impls[0])
    return keys
