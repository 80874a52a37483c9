"""A plan's flat inputs: from arrays in files, from audio, from text, or seeded."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.cli.io.audio import is_audio, read_audio
from jaxrt.cli.plans.bundled import Bundled
from jaxrt.cli.plans.subject import Subject, sizes_for
from jaxrt.errors import InputError
from jaxrt.formats import open_checkpoint
from jaxrt.runtime import Plan

_UNFED = " For an input that an output feeds, pass --state, and for one that never changes, --constant."
# What text gives an input, by the name that transformers has for it.
_FROM_IDS: dict[str, Callable[[Any], Any]] = {
    "input_ids": np.asarray,
    "attention_mask": np.ones_like,
    "token_type_ids": np.zeros_like,
    "position_ids": lambda ids: np.arange(ids.shape[1])[None],
}


def read_arrays(path: Path) -> dict[str, Any]:
    """Every array in a file. That of a `.npy` file is named `""`."""
    with open_checkpoint(path) as checkpoint:
        return {name: raw.numpy() for name, raw in checkpoint.items()}


def picked(arrays: Mapping[str, Any], names: Sequence[str]) -> list[Any] | None:
    """An array for each name: by that name, or in order if the arrays have none or there is just one."""
    unnamed = [f"arr_{index}" for index in range(len(names))]
    for keys in (names, unnamed if len(arrays) == len(names) else None):
        if keys is not None and all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    return list(arrays.values()) if len(arrays) == len(names) == 1 else None


def read_inputs(
    subject: Subject | Bundled, files: Sequence[Path], sample_rate: int | None = None
) -> list[Any]:
    """One array for each input: from a file each, or all from one file."""
    names = subject.names
    if len(files) == 1 and is_audio(files[0]):
        return [_audio_input(subject, files[0], audio_rate(subject, sample_rate))]
    contents = [read_arrays(file) for file in files]
    if len(contents) == 1 and (together := picked(contents[0], names)) is not None:
        return together
    if len(contents) == len(names) and all(len(arrays) == 1 for arrays in contents):
        return [array for arrays in contents for array in arrays.values()]
    held = (
        f"{file} holds {list(arrays)[:8] if len(arrays) != 1 else 'one array'}"
        for file, arrays in zip(files, contents, strict=True)
    )
    raise InputError(
        f"the plan takes the inputs {list(names)}, {subject.signature}, but "
        f"{' and '.join(held) or 'no file was given'}. "
        "Give one .npy file for each, or one .npz file with those names."
        + _UNFED
        * (isinstance(subject, Subject) and subject.is_onnx and len(names) > 1)
    )


def audio_rate(subject: Subject | Bundled, given: int | None) -> int:
    if not (rate := given or subject.sample_rate):
        raise InputError(
            "audio needs the model's rate. Pass --sample-rate, or set `sample_rate:` under `stream:`."
        )
    return rate


def text_inputs(subject: Subject | Bundled, texts: Sequence[str], tokenizer: str | None) -> list[list[Any]]:
    """For each text, its token ids `[1, T]` and a mask of ones, or what the inputs' names stand for."""
    specs, tokenizer = subject.signature.specs, tokenizer or subject.tokenizer
    is_named = "input_ids" in subject.names and set(subject.names) <= _FROM_IDS.keys()
    roles = list(subject.names if is_named else ("input_ids", "attention_mask")[: len(specs)])
    ids = specs[roles.index("input_ids")] if specs and len(roles) == len(specs) else None
    if ids is None or len(ids.dims) != 2 or not jnp.issubdtype(ids.dtype, np.integer):
        raise InputError(f"text gives token ids [1,T] and a mask, but the plan takes {subject.signature}.")
    if tokenizer is None:
        raise InputError("text needs a tokenizer. Pass --tokenizer, or set `tokenizer:` in the config.")
    if tokenizer == "bytes":
        rows = [list(text.encode(errors="surrogateescape")) for text in texts]
    else:
        from jaxrt.models import Tokenizer

        rows = list(map(Tokenizer.from_pretrained(tokenizer).encode, texts))
    if not all(rows):
        raise InputError("a text is empty. Give at least one character.")
    dtypes = [
        np.int32 if role == "input_ids" else spec.dtype for role, spec in zip(roles, specs, strict=True)
    ]
    return [
        [_FROM_IDS[role](np.array([row])).astype(dtype) for role, dtype in zip(roles, dtypes, strict=True)]
        for row in rows
    ]


def sample_inputs(plan: Plan | Bundled, given: Mapping[str, int]) -> list[Any]:
    """Seeded inputs. Floats are normal. Other types are 0 or 1 in the first input, and 1 in the rest.

    Those are valid as token ids and as masks, whatever the vocabulary.
    """
    rng, arrays = np.random.default_rng(0), []
    sizes = plan.sizes(given) if isinstance(plan, Bundled) else sizes_for(plan, given)
    for index, x in enumerate(plan.signature.at(sizes)):
        is_float = jnp.issubdtype(x.dtype, np.inexact)
        values = rng.standard_normal(x.shape) if is_float else rng.integers(min(index, 1), 2, x.shape)
        arrays.append(np.asarray(values).astype(x.dtype))
    return arrays


def _audio_input(subject: Subject | Bundled, file: Path, rate: int) -> Any:
    """Samples on the axis of time. The other axes have size 1, but for at most one of two channels."""
    signature = subject.signature
    dims = signature.specs[0].dims if len(signature.specs) == 1 else ()
    timed = [axis for axis, dim in enumerate(dims) if subject.symbol in dim.symbols]
    others = [dim.at(dict.fromkeys(dim.symbols, 1)) for axis, dim in enumerate(dims) if axis not in timed]
    channels = int(np.prod(others))
    if len(timed) != 1 or channels not in (1, 2) or signature.specs[0].dtype != np.float32:
        raise InputError(
            f"an audio file gives one or two channels of float32 along {subject.symbol}, "
            f"but the plan takes {signature}."
        )
    return np.moveaxis(read_audio(file, rate, channels).reshape(-1, *others), 0, timed[0])
