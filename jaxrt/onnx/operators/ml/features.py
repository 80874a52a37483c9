"""Prepares features, and fits lines to them. Attributes hold the numbers, so none is a parameter."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.table import Array, operator
from jaxrt.onnx.values import as_array

DOMAIN = "ai.onnx.ml"


def _row(values: Any, like: Array) -> Array:
    return jax.lax.broadcast_to_rank(as_array(np.asarray(values)).astype(like.dtype), like.ndim)


@operator("ArrayFeatureExtractor", domain=DOMAIN)
def _extract(x: Array, indices: Array) -> Array:
    return jnp.take(jnp.atleast_2d(x), indices.ravel(), -1)


@operator("Binarizer", domain=DOMAIN)
def _binarize(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@operator("Scaler", domain=DOMAIN)
def _scale(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    return ((x - _row(offset, x)) * _row(scale, x)).astype(np.float32)


@operator("Normalizer", domain=DOMAIN)
def _normalize(x: Array, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Array:
    x = x.astype(np.float32)
    size = x.max(-1, keepdims=True) if norm == "MAX" else jnp.linalg.norm(x, int(norm[1]), -1, True)
    return x / jnp.where(size == 0, 1, size)


@operator("Imputer", domain=DOMAIN)
def _impute(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    found = jnp.isnan(x) if np.isnan(missing) else x == missing
    return jnp.where(found, _row(imputed_value_floats or imputed_value_int64s, x), x)


def _first(*options: tuple[Any, Any]) -> Array:
    """The one attribute that is given, of several that differ in their dtype."""
    for value, dtype in options:
        if value is not None:
            return as_array(np.asarray(value, dtype))
    raise ValueError("it needs both keys and values")


@operator("LabelEncoder", domain=DOMAIN, since=2)
def _relabel(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Any = None,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_tensor: Any = None,
) -> Array:
    keys = _first((keys_tensor, None), (keys_floats, "f4"), (keys_int64s, "i8")).reshape(*[1] * x.ndim, -1)
    values = _first((values_tensor, None), (values_floats, "f4"), (values_int64s, "i8"))
    usual = default_float if jnp.issubdtype(values.dtype, jnp.floating) else default_int64
    default = _first((default_tensor, None), (usual, values.dtype)).reshape(())
    same = (x[..., None] == keys) | (jnp.isnan(x[..., None]) & jnp.isnan(keys))
    return jnp.where(same.any(-1), values[::-1][same[..., ::-1].argmax(-1)], default)


@operator("LinearRegressor", domain=DOMAIN)
def _regress(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    post_transform: Literal["NONE"] = "NONE",
    targets: int = 1,
) -> Array:
    y = jnp.atleast_2d(x).astype(np.float32) @ np.array(coefficients, np.float32).reshape(targets, -1).T
    return y + _row(intercepts, y)
