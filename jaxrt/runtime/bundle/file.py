"""The file itself: a header, an index of words, and weights that can be mapped."""

import hashlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrt.formats.io.atomic import replacing_file
from jaxrt.kernels.program import LINE
from jaxrt.native.words import WordWriter, checksum
from jaxrt.runtime.placement import to_host

VERSION = 1
_PAGE = 4096
_HEADER = 48


class WeightArea:
    """Every array that programs read, each once."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._offsets: dict[Hashable, int] = {}
        self.nbytes = 0

    def add(self, array: Any, name: str | None = None) -> int:
        """Its offset. Arrays with one `name` are taken to be equal, and others are compared."""
        data = np.ascontiguousarray(to_host(array)).reshape(-1).view(np.uint8)
        if (key := name or hashlib.sha256(data.data).digest()) not in self._offsets:
            self._offsets[key] = self.nbytes
            self._arrays.append(data)
            self.nbytes += -(-data.size // LINE) * LINE
        return self._offsets[key]

    def pieces(self) -> list[Any]:
        """The area as buffers of whole words."""
        pieces: list[Any] = []
        for data in self._arrays:
            whole = data.size // LINE * LINE
            pieces += data[:whole], data[whole:].tobytes() + bytes(-data.size % LINE)
        return pieces

    def checksum(self) -> int:
        total = at = 0
        for piece in self.pieces():
            total, at = total + checksum(piece, at), at + len(piece) // 8
        return total


def write_file(path: Path, index: np.ndarray, weights: WeightArea) -> None:
    """Writes the file whole, or leaves what was there."""
    start = -(-(_HEADER + index.nbytes) // _PAGE) * _PAGE
    header = (
        WordWriter().raw(b"JAXRTBDL").add(VERSION, start + weights.nbytes, len(index), start, checksum(index))
    )
    with replacing_file(path) as file:
        file.writelines([header.words().data, index.data, bytes(start - _HEADER - index.nbytes)])
        file.writelines(weights.pieces())
