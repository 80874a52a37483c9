"""The C interface, as ctypes sees it. csrc/include/jaxrt.h documents it."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from jaxrt.errors import CheckpointError, Error, InputError, OutOfMemoryError

FOLDER = Path(__file__).parents[1] / "kernels" / "lib"
_ERRORS: dict[int, type[Error]] = {1: CheckpointError, 2: InputError, 3: InputError, 4: OutOfMemoryError}


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_int64 * 8),
    )


class CPort(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("dtype", c_int), ("rank", c_int), ("shape", c_int64 * 8)),
        *(("time_axis", c_int), ("delay", c_int64)),
    )


_FUNCTIONS = {
    "last_error": (c_char_p,),
    "open": (c_int, c_char_p, POINTER(c_void_p)),
    "verify": (c_int, c_void_p),
    **dict.fromkeys(("close", "stop"), (None, c_void_p)),
    **dict.fromkeys(("instructions", "notes"), (c_char_p, c_void_p)),
    **dict.fromkeys(("pulse", "frames"), (c_int64, c_void_p)),
    **dict.fromkeys(("input_count", "output_count", "variant_count", "reset"), (c_int, c_void_p)),
    **dict.fromkeys(("input", "output"), (c_int, c_void_p, c_int, c_int, POINTER(CPort))),
    "output_bytes": (c_size_t, c_void_p, c_int, c_int64),
    "start": (c_int, c_void_p, c_int, POINTER(c_void_p)),
    "fork": (c_int, c_void_p, POINTER(c_void_p)),
    "run": (c_int, c_void_p, c_void_p, c_void_p),
    "push_last": (c_int, c_void_p, c_void_p, c_void_p, c_int64),
    "flush": (c_int, c_void_p, c_void_p),
    "state_bytes": (c_size_t, c_void_p),
    **dict.fromkeys(("save_state", "restore_state"), (c_int, c_void_p, c_void_p, c_size_t)),
}


@functools.cache
def library() -> ctypes.CDLL:
    path = FOLDER / "libjaxrt.so"
    if not path.exists():
        raise Error(
            "jaxrt was installed without a C++ compiler, so it has no native engine, and can neither write "
            "nor run a bundle. Install a compiler, such as g++ or clang, and then jaxrt again."
        )
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"jaxrt's native engine cannot be loaded: {error}. Install jaxrt again.") from error
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"jaxrt_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def check(status: int) -> None:
    if status:
        raise _ERRORS[status](library().jaxrt_last_error().decode(errors="replace"))
