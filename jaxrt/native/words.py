"""The 64-bit words that programs, bundles and states are written in. csrc/engine/reader.h reads them."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxrt.errors import Error

DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "complex64", "complex128"),
)
"""In the order of `jaxrt_dtype`, which starts at 1."""

_BLOCK = 1 << 16


def dtype_code(dtype: Any) -> int:
    if str(dtype) not in DTYPES:
        raise Error(f"the native engine has no arrays of {dtype}. Cast to one of {', '.join(DTYPES)}.")
    return DTYPES.index(str(dtype)) + 1


def checksum(data: Any, first: int = 0) -> int:
    """Of a buffer of whole words, which starts at word `first`. Those of the parts add up, modulo 2**64."""
    words, total = np.frombuffer(data, "<u8"), 0
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        odd = 2 * np.arange(first + start, first + start + len(block), dtype=np.uint64) + np.uint64(1)
        mixed = (block + np.uint64(1)) * (odd * np.uint64(0x9E3779B97F4A7C15))
        total += int((mixed ^ (mixed >> np.uint64(32))).sum())
    return total % 2**64


class WordWriter:
    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, *numbers: int) -> Self:
        self._data += b"".join((int(number) % 2**64).to_bytes(8, "little") for number in numbers)
        return self

    def raw(self, data: bytes) -> Self:
        """Bytes, and zeros up to a whole word."""
        self._data += data + bytes(-len(data) % 8)
        return self

    def numbers(self, numbers: Iterable[int]) -> Self:
        array = numbers if isinstance(numbers, np.ndarray) else np.array(list(numbers), "<i8")
        return self.add(len(array)).raw(array.astype("<i8").tobytes())

    def text(self, text: str) -> Self:
        data = text.encode(errors="backslashreplace")
        return self.add(len(data)).raw(data + b"\0")

    def words(self) -> NDArray[np.int64]:
        return np.frombuffer(bytes(self._data), "<i8")
