"""The inputs and outputs of a command: arrays in files, and text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrt.cli.build import Subject
from jaxrt.errors import InputError
from jaxrt.formats import open_checkpoint
from jaxrt.formats.atomic import replacing_file
from jaxrt.formats.limits import blame
from jaxrt.record import path_name
from jaxrt.runtime.placement import to_host


def read_arrays(path: Path) -> dict[str, Any]:
    """Every array in a file. That of a `.npy` file is named `""`."""
    with open_checkpoint(path) as checkpoint:
        return {name: raw.numpy() for name, raw in checkpoint.items()}


def read_inputs(subject: Subject, files: Sequence[Path]) -> list[Any]:
    """One array for each input: from a file each, or by name from one file."""
    contents, names = [read_arrays(file) for file in files], subject.names
    if len(contents) == 1 and set(names) <= contents[0].keys():
        return [contents[0][name] for name in names]
    if len(contents) == 1 and list(contents[0]) == [f"arr_{index}" for index in range(len(names))]:
        return list(contents[0].values())
    if len(contents) == len(names) and all(len(arrays) == 1 for arrays in contents):
        return [array for arrays in contents for array in arrays.values()]
    found = "; ".join(
        f"{file} holds {list(arrays)[:8]}" for file, arrays in zip(files, contents, strict=True)
    )
    raise InputError(
        f"the plan takes the inputs {list(names)}, {subject.signature}, but {found or 'no file was given'}. "
        "Give one .npy file for each, or one .npz file with those names."
    )


def text_inputs(subject: Subject, texts: Sequence[str], tokenizer: str | None) -> list[list[Any]]:
    """For each text, its token ids `[1, T]`, and a mask of ones if the plan has a second input."""
    if tokenizer is None and subject.config:
        tokenizer = subject.config.tokenizer or subject.config.model.pretrained
    if tokenizer is None:
        raise InputError("text needs a tokenizer. Pass --tokenizer, or set `tokenizer:` in the config.")
    if len(subject.names) not in (1, 2):
        raise InputError(f"text gives token ids and a mask, but the plan takes {subject.signature}.")
    if tokenizer == "bytes":
        rows = [list(text.encode(errors="surrogateescape")) for text in texts]
    else:
        from jaxrt.models import Tokenizer

        rows = list(map(Tokenizer.from_pretrained(tokenizer).encode, texts))
    if not (rows and all(rows)):
        raise InputError("a text is empty. Give at least one character.")
    ids, masks = [np.array([row], np.int32) for row in rows], subject.signature.specs[1:]
    return [[row, *(np.ones(row.shape, mask.dtype) for mask in masks)] for row in ids]


def sample_inputs(subject: Subject, sizes: Mapping[str, int]) -> list[Any]:
    """Seeded inputs: normal floats, and ones for integers, which are valid as ids and as masks."""
    rng = np.random.default_rng(0)
    return [
        (
            rng.standard_normal(x.shape) if jax.numpy.issubdtype(x.dtype, np.inexact) else np.ones(x.shape)
        ).astype(x.dtype)
        for x in subject.signature.at(sizes)
    ]


def named(outputs: Any) -> dict[str, Any]:
    """Outputs on the host, by their place in the pytree. A lone one is `output`."""
    leaves = jax.tree.leaves_with_path(outputs)
    return {path_name(path) or "output": to_host(leaf) for path, leaf in leaves}


def check_target(path: Path | None, *suffixes: str) -> None:
    """Refuses an output path before any work is done for it."""
    if path and path.suffix.lower() not in suffixes:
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
            np.savez(file, **plain)


def summary(name: str, array: Any) -> str:
    values = np.array2string(array.ravel()[:6], precision=4, max_line_width=200).removesuffix("]")
    return f"{name}: {array.dtype}{list(array.shape)} {values}{' ...' if array.size > 6 else ''}]"
