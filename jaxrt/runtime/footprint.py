"""Keeps down the memory that it costs a plan to hold its initial state beside its sessions' own."""

import ctypes
import mmap
from typing import Any

import jax
import numpy as np

from jaxrt.tensor.keys import is_key

_LARGE = 1 << 20


def without_memory(array: Any, sharding: Any) -> Any:
    """`array`, or if it is large, all zero and bound for one CPU, an equal one on pages never written.

    The system backs all such pages with one. The result must be copied before it is donated.
    """
    if array.nbytes < _LARGE or is_key(array) or [d.platform for d in sharding.device_set] != ["cpu"]:
        return array
    data = np.asarray(array).reshape(-1).view(np.uint8)
    if data[: mmap.PAGESIZE].any() or data.max():
        return array
    pages = mmap.mmap(-1, data.size, flags=mmap.MAP_PRIVATE)
    return jax.device_put(np.frombuffer(pages, array.dtype).reshape(array.shape), sharding)


def make_room(size: int) -> None:
    """Returns freed memory to the system, if the `size` bytes of state about to be copied are many.

    glibc keeps what the compiler and dropped objects have freed, out of reach of other threads.
    """
    if size >= 16 * _LARGE and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
