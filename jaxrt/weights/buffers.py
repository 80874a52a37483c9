"""Host memory that is quick to touch for the first time, and that JAX takes over without a copy."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxrt.tensor.memory import aligned_bytes

_OWN_PAGES_FROM = 1 << 16


def allocate(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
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
