"""Host buffers that JAX can take over without a copy."""

import contextlib
import mmap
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
    spans = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE if size >= _OWN_PAGES_FROM else 0 for size in sizes]
    if not any(spans) or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [aligned_bytes(size) for size in sizes]
    region = mmap.mmap(-1, sum(spans), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    buffers, start = [], 0
    for size, span in zip(sizes, spans, strict=True):
        buffer = np.frombuffer(region, np.uint8, size, start) if span else aligned_bytes(size)
        if span:
            weakref.finalize(buffer, _release, region, start, span).atexit = False
        buffers.append(buffer)
        start += span
    return buffers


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
