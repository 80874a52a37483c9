"""Families of primitives that several passes treat alike."""

from typing import Any

import jax.numpy as jnp
import numpy as np

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz
    complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
    polygamma population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh xor zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
"""Each element of the result depends only on the same element of each input."""


def neutral(reduction: str, dtype: Any) -> np.ndarray:
    """The value that changes no `sum`, `prod`, `max`, `min`, `logsumexp`, `and`, `or` or `xor`."""
    if reduction in ("sum", "or", "xor", "prod"):
        return np.asarray(reduction == "prod").astype(dtype)
    if reduction == "and":
        return ~np.zeros((), dtype)
    if dtype == np.bool_:
        return np.asarray(reduction == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min, dtype)
    return np.asarray(np.inf if reduction == "min" else -np.inf, dtype)
