"""The arrays and C tensors of one kind of call, which are made once so that a frame costs little Python."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrt.errors import InputError, require
from jaxrt.native.library import CTensor
from jaxrt.native.words import DTYPES

_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def numpy_dtype(code: int) -> np.dtype[Any]:
    if (name := DTYPES[code - 1]) == "bfloat16":
        require("ml_dtypes", "all", "An array of bfloat16")
    return np.dtype(name)


def conformed(value: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """`value` as an array of `dtype`, narrowed only as JAX would."""
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array, whose mask would be lost. Pass its .filled(...).")
    is_number = type(value) in (bool, int, float, complex)
    if not (is_number or hasattr(value, "__array__")) or not isinstance(
        getattr(value, "dtype", dtype), np.dtype
    ):
        raise InputError(f"{name} is a {type(value).__name__}. Pass a NumPy array of {dtype}.")
    array = np.asarray(value)
    found = array.dtype.name
    fits = np.result_type(value, dtype) == dtype if is_number else dtype.name in (found, _NARROWED.get(found))
    if not fits:
        raise InputError(f"{name} is {found}, but the bundle needs {dtype}. Cast it with .astype.")
    if dtype.kind in "iu" and array.size and array.dtype != dtype:
        limits = np.iinfo(dtype)
        if not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise InputError(f"{name} holds a number that does not fit {dtype}. Pass smaller values.")
    return array.astype(dtype, copy=False)


class Staging:
    """For inputs of some shapes, or `None` for one that is as before, and outputs of up to `rooms` bytes."""

    def __init__(self, inputs: Sequence[NDArray[Any] | None], rooms: Sequence[int]) -> None:
        self.inputs = [None if x is None else np.empty(x.shape, x.dtype) for x in inputs]
        self._rooms = [np.empty(room + 1, np.uint8) for room in rooms]
        self._tensors = tensors = (CTensor * (len(inputs) + len(rooms)))()
        for tensor, x in zip(tensors, (*self.inputs, *self._rooms), strict=True):
            if x is not None:
                if x.ndim > 8:
                    raise InputError(f"an input has {x.ndim} axes, and a bundle's have at most 8.")
                tensor.data, tensor.bytes, tensor.rank = x.ctypes.data, x.nbytes, x.ndim
                tensor.dtype, tensor.shape[: x.ndim] = DTYPES.index(x.dtype.name) + 1, x.shape
        self.given = ctypes.c_void_p(ctypes.addressof(tensors))
        self.wanted = ctypes.c_void_p(ctypes.addressof(tensors) + len(inputs) * ctypes.sizeof(CTensor))
        self.nbytes = sum(x.nbytes for x in (*self.inputs, *self._rooms) if x is not None)
        self._labels = memoryview(tensors).cast("B")[len(inputs) * ctypes.sizeof(CTensor) :]
        self._latest: tuple[bytes, list[NDArray[Any]]] = b"", []

    def outputs(self) -> list[NDArray[Any]]:
        """Views of what the last call gave."""
        if (labels := self._labels.tobytes()) != self._latest[0]:
            tensors = self._tensors[len(self.inputs) :]
            views = [
                np.ndarray(y.shape[: y.rank], numpy_dtype(y.dtype), room)
                for y, room in zip(tensors, self._rooms, strict=True)
            ]
            self._latest = labels, views
        return self._latest[1]
