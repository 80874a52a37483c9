"""Finds the native libraries, chooses an instruction set, and calls kernels through `jax.ffi`."""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrt.errors import Error

SWITCH = "JAXRT_KERNELS"
"""The environment variable that is `auto`, `off`, or the instruction set to use."""

INSTRUCTION_SETS = ("avx512", "avx2", "portable")
"""The fastest first."""

_FOLDER, _NAME = Path(__file__).parent / "lib", "libjaxrt_xla.so"
_lock = threading.RLock()

TARGET = "jaxrt"
"""The one function that XLA calls. Its attributes say which kernel it is to run."""


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that kernels were built for and that this processor has, the fastest first."""
    return tuple(name for name in INSTRUCTION_SETS if supports(name))


def supports(instructions: str) -> bool:
    """Whether kernels are built and the processor has an instruction set, or `"avx512bf16"`."""
    with _lock:
        library = _library(_FOLDER)
    return library is not None and bool(library.jaxrt_supports(instructions.encode()))


def instruction_set() -> str | None:
    """The instruction set that programs compiled from now on use, or `None` if they run on XLA alone."""
    wanted = os.environ.get(SWITCH, "").strip().lower() or "auto"
    if wanted not in ("auto", "off", *INSTRUCTION_SETS):
        raise Error(f"{SWITCH} is {wanted!r}. Set it to auto, off, {', '.join(INSTRUCTION_SETS)}.")
    usable = () if wanted == "off" else instruction_sets()
    if wanted == "auto" or not usable:
        return next(iter(usable), None)
    if wanted not in usable:
        _warn_once(_FOLDER, f"{SWITCH} asks for {wanted}, which this processor lacks")
        return None
    return wanted


def available(family: str) -> bool:
    """Whether the kernels of `csrc/FAMILY.cc` can be called."""
    with _lock:
        return instruction_set() is not None and _is_registered(_FOLDER) and _has(_FOLDER, family)


def status() -> str:
    """One line that says which path is active on the CPU, and why."""
    instructions = instruction_set()
    if available("machine"):
        products = " with bfloat16 products" if instructions == "avx512" and supports("avx512bf16") else ""
        return f"native kernels for {instructions}{products}"
    if not (_FOLDER / _NAME).exists():
        return "XLA alone: jaxrt was installed without a C++ compiler, so it has no native kernels"
    if os.environ.get(SWITCH, "").strip().lower() == "off":
        return f"XLA alone: {SWITCH} is off"
    return "XLA alone: the native kernels do not fit this jaxlib or processor"


def call(
    family: str,
    kernel: str,
    results: Any,
    *operands: Any,
    aliases: Mapping[int, int] | None = None,
    vmap_method: str | None = None,
    **attributes: Any,
) -> Any:
    """Calls a kernel of an `available` family. `results` is one `ShapeDtypeStruct`, or a sequence.

    `aliases` maps an operand's position to that of the result that overwrites it.
    """
    if not available(family):
        raise Error(f"The native `{family}` kernels cannot be called. The CPU runs on {status()}.")
    return call_named(f"{family}.{kernel}", results, operands, aliases, vmap_method, attributes)


def call_named(
    kernel: str,
    results: Any,
    operands: Sequence[Any],
    aliases: Mapping[int, int] | None,
    vmap_method: str | None,
    attributes: Mapping[str, Any],
) -> Any:
    run: Callable[..., Any] = jax.ffi.ffi_call(
        TARGET, results, input_output_aliases=dict(aliases or {}), vmap_method=vmap_method
    )
    return run(*operands, kernel=kernel, instructions=instruction_set(), **attributes)


def function(name: str) -> Any:
    """A plain C function, `jaxrt_NAME`, which a kernel's file exports."""
    with _lock:
        library = _library(_FOLDER)
    if library is None:
        raise Error(f"The native kernels cannot be loaded. The CPU runs on {status()}.")
    return library[f"jaxrt_{name}"]


@functools.cache
def _library(folder: Path) -> ctypes.CDLL | None:
    if not (folder / _NAME).exists():
        return None
    try:
        library = ctypes.CDLL(str(folder / _NAME))
        library.jaxrt_supports.restype = library.jaxrt_has_family.restype = ctypes.c_bool
    except (OSError, AttributeError) as error:
        _warn_once(folder, str(error))
        return None
    return library


@functools.cache
def _is_registered(folder: Path) -> bool:
    try:
        # Until the backend is up, JAX only queues a handler, and a refusal would then break the backend.
        jax.devices("cpu")
        handler = jax.ffi.pycapsule(function("xla_call"))
        jax.ffi.register_ffi_target(TARGET, {"instantiate": handler, "execute": handler}, platform="cpu")
    except (AttributeError, RuntimeError) as error:
        _warn_once(folder, str(error))
        return False
    return True


@functools.cache
def _has(folder: Path, family: str) -> bool:
    library = _library(folder)
    return library is not None and bool(library.jaxrt_has_family(family.encode()))


_warned: set[Path] = set()


def _warn_once(folder: Path, cause: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(
            f"jaxrt leaves its native kernels unused, and runs more slowly on XLA alone: {cause}. "
            f"Reinstall jaxrt to rebuild them, or set {SWITCH}=off to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
