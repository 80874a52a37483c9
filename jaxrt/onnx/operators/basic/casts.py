"""Changes of dtype."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.table import Array, Shaped, operator
from jaxrt.onnx.values import as_array, dtype_of, is_known, is_symbolic, jax_dtype

Rounding = Literal["up", "down", "nearest"]


@operator("Cast")
def _cast(x: Array, *, xp: Any, to: int, saturate: Literal[0, 1] = 1, round_mode: Rounding = "up") -> Array:
    return cast(x, dtype_of(to), bool(saturate), round_mode)


@operator("CastLike")
def _cast_like(
    x: Array, like: Shaped, *, xp: Any, saturate: Literal[0, 1] = 1, round_mode: Rounding = "up"
) -> Array:
    return cast(x, np.dtype(np.int64) if is_symbolic(like) else like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def _bit_cast(x: Array, *, to: int) -> Array:
    dtype = jax_dtype(to)
    if dtype != dtype_of(to) or dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype_of(to)} differ in width, or need jax_enable_x64")
    return x.view(dtype)


def cast(x: Array, dtype: np.dtype[Any], saturate: bool = True, rounding: Rounding = "up") -> Array:
    """ONNX's conversion, which keeps a known value known if NumPy has the dtype."""
    if is_symbolic(x) and dtype.name in ("int32", "int64"):
        return x
    if is_known(x) and not is_symbolic(x) and dtype.isbuiltin == 1:
        return x.astype(dtype)
    x, dtype = as_array(x), np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if x.dtype == dtype:
        return x
    if _is_tiny(x.dtype):
        x = x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
    if not _is_tiny(dtype):
        return x.astype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        whole, limits = x.astype(jnp.int32), jnp.iinfo(dtype)
        if jnp.issubdtype(x.dtype, jnp.floating):  # Out of range it is undefined, and the reference gives 0.
            whole = jnp.where((whole >= limits.min) & (whole <= limits.max), whole, 0)
        return whole.astype(dtype)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if dtype.name == "float8_e8m0fnu":
        return _power_of_two(x, saturate, rounding).view(dtype)
    if saturate or not dtype.name.startswith("float8"):
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -largest, largest)
    return x.astype(dtype)


def _is_tiny(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 1 and dtype.isbuiltin != 1


def _power_of_two(x: Array, saturate: bool, rounding: Rounding) -> Array:
    """The biased exponent, from the bits of a float32, to which a rounding is a carry out of the mantissa."""
    bits = jnp.abs(x.astype(jnp.float32)).view(jnp.uint32)
    exponent = (bits + {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[rounding]) >> 23
    exponent = jnp.minimum(exponent, 254) if saturate else exponent
    return jnp.where(jnp.isfinite(x), exponent, 255).astype(jnp.uint8)
