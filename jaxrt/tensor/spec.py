"""What one input array must look like."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.tensor.symbols import Dim

_SHORT = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


@dataclass(frozen=True)
class Spec:
    """A dtype and a shape that may have symbols. `sharding` is where an input goes on a mesh."""

    dtype: Any
    dims: tuple[Dim, ...]
    sharding: Any = None

    @classmethod
    def of(cls, example: Any) -> "Spec":
        """From a string such as `"f32[B,2*T+1]"`, a `jax.ShapeDtypeStruct`, an array or a number."""
        if isinstance(example, Spec):
            return example
        if isinstance(example, str):
            return _parse(example)
        if isinstance(example, bool | int | float | complex):
            example = np.asarray(example)
        if not (hasattr(example, "shape") and hasattr(example, "dtype")):
            raise Error(
                f"a {type(example).__name__} does not describe an input. Pass a spec such as "
                '"float32[B,T,80]", a jax.ShapeDtypeStruct or an example array.'
            )
        dtype = jax.dtypes.canonicalize_dtype(example.dtype, allow_extended_dtype=True)
        dims = tuple(Dim.parse(str(size)) for size in example.shape)
        return cls(dtype, dims, getattr(example, "sharding", None))

    def at(self, sizes: Mapping[str, int]) -> jax.ShapeDtypeStruct:
        shape = tuple(dim.at(sizes) for dim in self.dims)
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise InputError(f"{self} has a negative size at {format_sizes(sizes)}. Use larger sizes.")
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())


def _parse(text: str) -> Spec:
    match = re.fullmatch(r"\s*(\w+)\s*\[(.*)\]\s*", text)
    if not match:
        raise Error(f'cannot read the spec {text!r}. Write a dtype and a shape, as in "float32[B,T,80]".')
    name = re.sub(r"^(bf|[fiuc])(?=\d+$)", lambda short: _SHORT[short[1]], match[1])
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(name))
        if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            raise TypeError(name)
    except TypeError:
        raise Error(
            f"the spec {text!r} has the unknown dtype {match[1]!r}. Use one such as f32, bf16, i32 or bool."
        ) from None
    sizes = match[2].strip().removesuffix(",")
    return Spec(dtype, tuple(map(Dim.parse, sizes.split(","))) if sizes else ())


def conform(value: Any, dtype: Any, place: str) -> Any:
    """`value` as an array of `dtype`, narrowed only as JAX would. NumPy data is always copied."""
    if type(value) is np.ndarray and value.dtype is dtype:
        return value.copy()
    if isinstance(value, jax.Array):
        if value.dtype == dtype:
            return value
        if not (jax.typeof(value).weak_type and jnp.result_type(value, dtype) == dtype):
            raise _wrong_dtype(value.dtype, dtype, place)
        return value.astype(dtype) if isinstance(value, jax.core.Tracer) else _narrow(value, dtype, place)
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{place} is a masked array, whose mask would be lost. Pass its .filled(...).")
    if isinstance(value, np.ndarray | np.generic):
        if jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("=")) != dtype:
            raise _wrong_dtype(value.dtype, dtype, place)
    elif not isinstance(value, bool | int | float | complex):
        raise InputError(f"{place} is a {type(value).__name__}. Pass a NumPy or JAX array of {dtype}.")
    elif not isinstance(dtype, np.dtype) or jnp.result_type(type(value)(0), dtype) != dtype:
        raise _wrong_dtype(type(value).__name__, dtype, place)
    return _narrow(value, dtype, place)


def _narrow(value: Any, dtype: Any, place: str) -> Any:
    array = np.asarray(value)
    if array.dtype != dtype and array.size and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise InputError(
                    f"{place} holds {extreme}, which does not fit {dtype}. Pass smaller values, "
                    "or turn on jax_enable_x64 and plan for a wider dtype."
                )
    return array.astype(dtype, order="C")


def _wrong_dtype(found: Any, dtype: Any, place: str) -> InputError:
    return InputError(f"{place} is {found}, but the plan needs {dtype}. Cast it with .astype.")
