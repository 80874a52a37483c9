"""A plan's outputs: named, shown and written."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrt.errors import InputError, printable
from jaxrt.formats.io.atomic import replacing_file
from jaxrt.formats.io.limits import blame
from jaxrt.formats.io.paths import local
from jaxrt.pulse.pulsed import Timing
from jaxrt.record import path_name
from jaxrt.runtime.placement import to_host

Named = dict[str, Any]
_SHOWN = 6


def named(outputs: Any, names: Sequence[str] | None = None) -> Named:
    """Outputs on the host, by `names` or else by their keys.

    A lone one is then `output`, and a tuple's are `output.0` and so on.
    """
    if names:
        parts = dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))
        return {key: x for name, part in parts.items() for key, x in named({name: part}).items()}
    has_no_keys = isinstance(outputs, jax.Array | np.ndarray) or type(outputs) in (tuple, list)
    tree = {"output": outputs} if has_no_keys else outputs
    return {path_name(path): to_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def joined(timings: Sequence[Timing | None], pieces: Sequence[Named]) -> Named:
    """What a stream gave, as whole sequences. An output without a time axis is its last value."""
    return {
        name: np.concatenate([piece[name] for piece in pieces], timing.axis) if timing else pieces[-1][name]
        for name, timing in zip(pieces[0], timings, strict=True)
    }


def summary(name: str, array: Any) -> str:
    values = [f"{value:.4g}" for value in array.flat[:_SHOWN].tolist()] + ["..."] * (array.size > _SHOWN)
    return f"{printable(name)}: {array.dtype}{list(array.shape)} [{' '.join(values)}]"


def check_target(path: Path | None, *suffixes: str) -> None:
    """Refuses an output path before any work is done for it."""
    if path and local(path, "an output file").suffix.lower() not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}.")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    # NumPy's formats have no bfloat16 or float8, and float32 holds those exactly.
    plain = {
        name: x if x.dtype.type.__module__ == "numpy" else x.astype(np.float32) for name, x in arrays.items()
    }
    single = path.suffix.lower() == ".npy"
    if single and len(plain) != 1:
        raise InputError(f"{path} can hold one array, and there are {len(plain)}. Name an .npz file.")
    with blame(path, "write"), replacing_file(path) as file:
        if single:
            np.save(file, *plain.values())
        else:
            # `np.savez` would take an output named `file` for its own parameter.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in plain.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
