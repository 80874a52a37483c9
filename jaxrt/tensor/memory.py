"""Host buffers that JAX can take over without a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """An uninitialised buffer that starts on a 64-byte boundary."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A row-major, little-endian copy in a buffer of `aligned_bytes`."""
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    copy = aligned_bytes(array.nbytes).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The row-major, little-endian bytes of an array: a view if it is already stored that way."""
    if not array.flags.c_contiguous or array.dtype.byteorder == ">":
        array = aligned_copy(array)
    return array.reshape(-1).view(np.uint8)
