"""Host buffers that JAX can take over without a copy."""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
_OWN_PAGES_FROM = 1 << 16


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """An uninitialised buffer that starts on a 64-byte boundary."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def aligned_buffers(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    """Aligned buffers of those sizes, each of which is freed when it alone is dropped.

    Page faults are most of what a load costs. So the larger buffers share one mapping of huge pages,
    which no single weight under several megabytes would get.
    """
    pages = _HugePages(sum(map(_span, sizes)))
    return [pages.take(size) for size in sizes]


def lasting_bytes(size: int) -> NDArray[np.uint8]:
    """Like one of `aligned_buffers`, for buffers that are made one by one and kept for about as long."""
    return _LASTING.take(size)


class _HugePages:
    """Cuts buffers from mappings of at least `step` bytes."""

    def __init__(self, step: int) -> None:
        self._step, self._used = step, 0
        self._region: weakref.ref[mmap.mmap] | None = None
        self._lock = threading.Lock()

    def take(self, size: int) -> NDArray[np.uint8]:
        if not (span := _span(size)):
            return aligned_bytes(size)
        with self._lock:
            region = self._region() if self._region else None
            if region is None or self._used + span > len(region):
                region = mmap.mmap(-1, max(span, self._step), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
                    region.madvise(mmap.MADV_HUGEPAGE)
                self._region, self._used = weakref.ref(region), 0
            start, self._used = self._used, self._used + span
        buffer = np.frombuffer(region, np.uint8, size, start)
        weakref.finalize(buffer, _release, region, start, span).atexit = False
        return buffer


_LASTING = _HugePages(64 << 20)


def _span(size: int) -> int:
    """The whole pages that a buffer gets, or 0 if it is left to the allocator."""
    has_own = size >= _OWN_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE")
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE if has_own else 0


def _release(region: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):
        # Without the first, the kernel would fill the hole again to make a huge page.
        region.madvise(mmap.MADV_NOHUGEPAGE)
    region.madvise(mmap.MADV_DONTNEED, start, size)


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
