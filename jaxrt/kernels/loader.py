"""Finds the native libraries, chooses an instruction set, and calls kernels through `jax.ffi`."""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrt.errors import Error

SWITCH = "JAXRT_KERNELS"
"""The environment variable that is `auto`, `off`, or the instruction set to use."""

INSTRUCTION_SETS = ("avx512", "avx2", "portable")
"""The fastest first."""

_FOLDER = Path(__file__).parent / "lib"
_lock = threading.RLock()
_registered: set[tuple[str, str]] = set()


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that kernels were built for and that this processor has, the fastest first."""
    return tuple(name for name in INSTRUCTION_SETS if supports(name))


def supports(instructions: str) -> bool:
    """Whether kernels are built and the processor has an instruction set, or `"avx512bf16"`."""
    with _lock:
        runtime = _runtime(_FOLDER)
    return runtime is not None and bool(runtime.jaxrt_supports(instructions.encode()))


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
    instructions = instruction_set()
    with _lock:
        return instructions is not None and _library(_FOLDER, family, instructions) is not None


def status() -> str:
    """One line that says which path is active on the CPU, and why."""
    instructions = instruction_set()
    families = [path.name.removeprefix("lib").rpartition("_")[0] for path in _FOLDER.glob("*_portable.so")]
    if any([available(family) for family in families]):  # noqa: C419 (each must be given its chance to warn)
        products = " with bfloat16 products" if instructions == "avx512" and supports("avx512bf16") else ""
        return f"native kernels for {instructions}{products}"
    if not families:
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
    run: Callable[..., Any] = jax.ffi.ffi_call(
        register(family, kernel), results, input_output_aliases=dict(aliases or {}), vmap_method=vmap_method
    )
    return run(*operands, **attributes)


def register(family: str, kernel: str) -> str:
    """Makes a kernel of an `available` family known to XLA, and returns the name that it has there."""
    instructions = instruction_set()
    if instructions is None or not available(family):
        raise Error(f"The native `{family}` kernels cannot be called. The CPU runs on {status()}.")
    with _lock:
        _registered.add((family, kernel))
        return _register(_library(_FOLDER, family, instructions), family, kernel, instructions)


def registered() -> list[tuple[str, str]]:
    """What another process must `register` to load any program that was compiled here as things are now."""
    with _lock:
        return [(family, kernel) for family, kernel in sorted(_registered) if available(family)]


def function(family: str, name: str, instructions: str) -> Any:
    """A plain C function, `jaxrt_NAME`, of a family that was `available` for these instructions."""
    with _lock:
        library = _library(_FOLDER, family, instructions)
    if library is None:
        raise Error(f"The native `{family}` kernels cannot be loaded. The CPU runs on {status()}.")
    return library[f"jaxrt_{name}"]


@functools.cache
def _runtime(folder: Path) -> ctypes.CDLL | None:
    path = folder / "libjaxrt_runtime.so"
    if not path.exists():
        return None
    try:
        runtime = ctypes.CDLL(str(path))
        runtime.jaxrt_supports.restype = ctypes.c_bool
    except (OSError, AttributeError) as error:
        _warn_once(folder, str(error))
        return None
    return runtime


@functools.cache
def _library(folder: Path, family: str, instructions: str) -> ctypes.CDLL | None:
    path = folder / f"lib{family}_{instructions}.so"
    if not path.exists():
        return None
    try:
        # Until the backend is up, JAX only queues a handler, and a refusal would then break the backend.
        jax.devices("cpu")
        library = ctypes.CDLL(str(path))
        _register(library, family, "probe", instructions)
    except (OSError, AttributeError, RuntimeError) as error:
        _warn_once(folder, str(error))
        return None
    return library


@functools.cache
def _register(library: ctypes.CDLL, family: str, kernel: str, instructions: str) -> str:
    target = f"jaxrt_{family}_{kernel}_{instructions}"
    handler = jax.ffi.pycapsule(library[f"jaxrt_{kernel}"])
    if hasattr(library, f"jaxrt_{kernel}_is_stateful"):
        handler = {"instantiate": handler, "execute": handler}
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return target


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
