"""What flows between nodes.

A value is *known* if it is a NumPy array: a constant, or the result of arithmetic on shapes. It has ONNX's
own dtype, or `object` if it holds symbolic sizes. Other tensors are JAX arrays, whose dtypes JAX may narrow
to 32 bits. A sequence is a list, and an absent input or an empty optional is `None`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import get_opaque_trace_state

from jaxrt.errors import Error

MAX_ELEMENTS = 2**32
"""Of a tensor that a node makes from a shape."""
MAX_KNOWN_ELEMENTS = 2**25
"""Of such a tensor, if it is made at trace time."""


class OperatorError(Error):
    """A node cannot be run, at any size. The text gives the cause alone: the caller names the node."""


class DataDependenceError(OperatorError):
    """A shape depends on data, which is not there while a model is traced."""


def dtype_of(code: int) -> np.dtype[Any]:
    """The NumPy dtype for a member of `TensorProto.DataType`."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise OperatorError(f"the type {code} is unknown. A newer `onnx` package may know it.")
    if code == onnx.TensorProto.STRING:
        raise OperatorError("tensors of text are not implemented. Cut the graph with `outputs=`.")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def jax_dtype(code: int) -> np.dtype[Any]:
    """Like `dtype_of`, for an array of JAX's, which has 64 bits only under `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype_of(code)))


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def is_symbolic(value: Any) -> bool:
    """Whether `value` is a symbolic size, or a known array that holds one."""
    return bool(value.dtype == object) if is_known(value) else jax.export.is_symbolic_dim(value)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_tracing() -> bool:
    """Whether this runs under a transformation of JAX's, even if no array at hand shows it."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here != get_opaque_trace_state())


def check_size(shape: Sequence[Any], xp: Any) -> tuple[Any, ...]:
    """`shape`, unless a few numbers in a file would have `xp` fill all memory."""
    fixed, limit = [n for n in shape if not is_symbolic(n)], MAX_KNOWN_ELEMENTS if xp is np else MAX_ELEMENTS
    if min(fixed, default=0) < 0:
        raise ValueError(f"{list(shape)} is no shape")
    if math.prod(fixed) > limit:
        raise OperatorError(
            f"it would make a tensor of shape {list(shape)}, over the limit of {limit:,} elements."
        )
    return tuple(shape)


def sizes(items: Iterable[Any]) -> np.ndarray:
    """A known vector of sizes, any of which may be symbolic."""
    items = list(items)
    if not any(map(is_symbolic, items)):
        return np.array(items, np.int64)
    vector = np.empty(len(items), object)
    for index, item in enumerate(items):
        vector[index] = item if is_symbolic(item) else int(item)
    return vector


def settled(result: Any) -> Any:
    """What NumPy made, as a value. Its scalars become arrays, and sizes without symbols become int64."""
    if isinstance(result, np.ndarray):
        return sizes(result.flat).reshape(result.shape) if result.dtype == object else result
    if isinstance(result, np.generic | bool | int | float):
        return np.asarray(result)
    return sizes([result]).reshape(()) if is_symbolic(result) else result


def same_size(a: Any, b: Any) -> bool:
    """`a == b`. JAX's own test of symbolic sizes says False where this raises, as it depends on the sizes."""
    return bool(a == b or not (a > b or a < b))


def known(value: Any) -> np.ndarray:
    """The numbers in a tensor that decides a shape."""
    if is_traced(value):
        raise DataDependenceError(
            "a shape depends on data here, and a compiled program has fixed shapes. Call the model eagerly, "
            "fix the input that decides it with `constants=`, or end the graph before it with `outputs=`."
        )
    return np.asarray(value)


def as_array(value: Any) -> Any:
    """A tensor as a JAX array, or a sequence as a list of them. An integer that would wrap is an error."""
    if isinstance(value, list):
        return list(map(as_array, value))
    if not is_known(value):
        return value
    if is_symbolic(value):
        items = [jnp.asarray(x, int) if is_symbolic(x) else as_array(np.array(x)) for x in value.flat]
        return items[0].reshape(value.shape) if value.size == 1 else jnp.stack(items).reshape(value.shape)
    return jnp.asarray(narrowed(value))


def narrowed(array: np.ndarray) -> np.ndarray:
    """`array` in the dtype that JAX would give it."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise OperatorError(
                    f"the {array.dtype} {extreme} does not fit {dtype}, which JAX computes in. "
                    "Turn on jax_enable_x64."
                )
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def axis_in(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} at rank {rank}")
    return axis % rank
