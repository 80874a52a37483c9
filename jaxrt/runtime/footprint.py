"""Keeps down the memory that it costs a plan to hold its initial state beside its sessions' own."""

import ctypes
import mmap
from typing import Any

import jax
import numpy as np

from jaxrt.tensor.keys import is_key

_LARGE = 1 << 20


def is_zero(array: np.ndarray) -> bool:
    """Whether every bit is zero, which those of -0.0 are not."""
    data = array.ravel().view(np.uint8)
    return not (data[: mmap.PAGESIZE].any() or data.max(initial=0))


def is_blank(array: Any, sharding: Any) -> bool:
    """Whether `array` is large, all zero and bound for one CPU, so that `blank` can stand for it."""
    if array.nbytes < _LARGE or is_key(array) or [d.platform for d in sharding.device_set] != ["cpu"]:
        return False
    return is_zero(np.asarray(array))


def blank(like: Any, sharding: Any) -> jax.Array:
    """Zeros on pages that were never written, which the system backs with one. Copy them before donating."""
    pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    zeros: jax.Array = jax.device_put(np.frombuffer(pages, like.dtype).reshape(like.shape), sharding)
    return zeros


def without_memory(array: jax.Array) -> jax.Array:
    return blank(array, array.sharding) if is_blank(array, array.sharding) else array


def make_room(size: int) -> None:
    """Returns freed memory to the system, if the `size` bytes of state about to be copied are many.

    glibc keeps what the compiler and dropped objects have freed, out of reach of other threads.
    """
    if size >= 16 * _LARGE and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
