"""Tensors that are stored in GGUF's blocks, or in fewer bits than a byte."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxrt.errors import Error
from jaxrt.onnx.table import Array, Known, operator
from jaxrt.onnx.values import OperatorError, dtype_of
from jaxrt.tensor.dtypes import SrcDtype
from jaxrt.tensor.raw import RawTensor

_FORMATS = {f"gguf:{dtype.value.lower()}": dtype for dtype in SrcDtype if dtype.quantized}


@operator("DequantizePacked")
def _dequantize_blocks(x: Known, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    if format not in _FORMATS:
        raise OperatorError(f"the format {format!r} is not implemented, only {', '.join(_FORMATS)}.")
    if not math.prod(shape):
        return np.zeros(shape, dtype_of(output_dtype))
    try:
        return RawTensor("x", shape, _FORMATS[format], x).numpy().astype(dtype_of(output_dtype))
    except Error as error:
        raise OperatorError(str(error)) from error


def unpacked(x: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, lowest bits first."""
    if bits == 8:
        return x
    codes = jnp.stack([(x >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(*x.shape[:-1], x.shape[-1] * 8 // bits)
