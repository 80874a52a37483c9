"""The one table of kinds: families of primitives, and tests of an operation, that passes treat alike."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.graph.ir import Operation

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


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
PLAIN = {*COMPARISONS, "add", "sub", "mul", "div", "neg", "max", "min", "abs", "and", "or", "not", "select_n"}
PLAIN |= {"convert_element_type", "copy", "stop_gradient"}
"""The elementwise operations that masks are built from."""

PRODUCTS = ("dot_general", "conv_general_dilated")
REDUCTIONS = tuple(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor"))
RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
POOLINGS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
CALLS = ("jit", "remat2")
"""The calls that can be left after `inline`."""

RESHAPES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient"}
"""What may pass `is_reshape`. The fingerprints of saved streams leave these out, so the set cannot change."""
MOVES = {"concatenate", "pad", "rev", "slice", "stack", "transpose", "unstack", "sharding_constraint"}
"""Others whose results are entries of their inputs, from places that are fixed."""

SIZES = {"shape", "new_sizes", "start_indices", "limit_indices", "sizes", "slice_sizes", "fft_lengths"}
SIZES |= {"length", "reps"}
"""The parameters that spell out sizes."""
PADDINGS = {"padding", "padding_config"}


def is_reshape(operation: Operation) -> bool:
    """Whether an operation keeps every element, in order and in the same dtype."""
    if operation.kind not in RESHAPES or (
        operation.kind == "reshape" and operation.params["dimensions"] is not None
    ):
        return False
    x, y, order = operation.inputs[0], operation.outputs[0], operation.params.get("broadcast_dimensions", ())
    return bool(x.dtype == y.dtype and x.size == y.size and list(order) == sorted(order))


def is_trim(operation: Operation) -> bool:
    """Whether an operation only crops or pads the far ends of axes."""
    if operation.kind == "pad":
        return not any(low or interior for low, _, interior in operation.params["padding_config"])
    params = operation.params
    return (
        operation.kind == "slice" and not any(params["start_indices"]) and set(params["strides"] or ()) <= {1}
    )


def is_pure(operation: Operation) -> bool:
    """Whether an operation is plain arithmetic, which can be moved, shared or run ahead of time."""
    if operation.kind.endswith("callback") or operation.kind in ("ffi_call", "rng_uniform"):
        return False
    # Nested programs and Python functions cannot be told apart by how they print.
    if any(hasattr(x, "eqns") or callable(x) for x in jax.tree.leaves(list(operation.params.values()))):
        return False
    plain = all(isinstance(x.dtype, np.dtype) for x in (*operation.inputs, *operation.outputs))
    return plain and not operation.effects


def uses_references(operation: Operation) -> bool:
    """Whether an operation makes, reads or writes a `jax.Ref`."""
    return operation.effects and any(x.is_reference for x in (*operation.inputs, *operation.outputs))


def reduction_of(kind: str) -> str:
    """What a primitive combines elements with: `max` for `reduce_window_max`, `cummax` or `argmax`."""
    return kind.rpartition("_")[2].removeprefix("cum").removeprefix("arg")


def neutral(kind: str, dtype: Any) -> np.ndarray:
    """The value that changes no result of a reduction, which is named as `reduction_of` takes or gives it."""
    reduction = reduction_of(kind)
    if reduction in ("sum", "or", "xor", "prod"):
        return np.asarray(reduction == "prod").astype(dtype)
    if reduction == "and":
        return ~np.zeros((), dtype)
    if dtype == np.bool_:
        return np.asarray(reduction == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min, dtype)
    most = np.asarray(np.inf, dtype)
    most = np.asarray(jnp.finfo(dtype).max, dtype) if np.isnan(most) else most
    return most if reduction == "min" else np.asarray(-most, dtype)
