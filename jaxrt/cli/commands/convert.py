"""`jaxrt convert`: one checkpoint format to another."""

import copy
import enum
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from jaxrt.cli.io.bundles import refuse_bundle
from jaxrt.cli.io.terminal import readable_size
from jaxrt.errors import CheckpointError, Error, printable
from jaxrt.formats import Checkpoint, format_for, open_checkpoint, write_checkpoint
from jaxrt.formats.contents.cast import cast, is_floating
from jaxrt.formats.contents.leftovers import skipped_around
from jaxrt.tensor import RawTensor, SrcDtype
from jaxrt.weights import conversions


class Dtype(enum.StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8_0 = "Q8_0"


# Each type, and the number that GGUF's `general.file_type` has for it.
_DTYPES = {
    Dtype.F32: (SrcDtype.FLOAT32, 0),
    Dtype.F16: (SrcDtype.FLOAT16, 1),
    Dtype.BF16: (SrcDtype.BFLOAT16, 32),
    Dtype.Q8_0: (SrcDtype.Q8_0, 7),
}
_NPZ_METADATA_BYTES = 60_000
_CONFIGS = ("adapter_config", "quantization_config")
"""The metadata that changes what tensors mean."""


def convert(
    source: Annotated[str, typer.Argument(help="A file, a folder or hf://owner/name.")],
    target: Annotated[str, typer.Argument(help="A .safetensors, .npz or .gguf file, or an Orbax folder.")],
    dtype: Annotated[
        Dtype | None,
        typer.Option(case_sensitive=False, help="The type for floats. Q8_0 needs a .gguf target."),
    ] = None,
    prefix: Annotated[
        str, typer.Option(help="Take only the names under this one, and drop it from them.")
    ] = "",
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX=TEXT", help="Rewrite names. Repeat it to apply several."),
    ] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX", help="Leave out the stored names that match, readable or not."),
    ] = None,
) -> None:
    """Write a checkpoint in another format or type. Tensors keep their layout."""
    refuse_bundle(source, "a checkpoint")
    format = format_for(target)
    if dtype is Dtype.Q8_0 and format != "gguf":
        raise Error(f"only GGUF holds Q8_0, and {target} would be {format}. Give the target a .gguf suffix.")
    with open_checkpoint(source) as stored:
        prefix = prefix.rstrip(".")
        checkpoint, names = _selected(stored, prefix)
        dropped = _dropped(checkpoint, drop or ())
        skipped = skipped_around(checkpoint, prefix)
        _check_whole(checkpoint, [n for n in skipped if n in checkpoint.unread and n not in dropped])
        names = _renamed({old: new for old, new in names.items() if old not in dropped}, rename or ())
        if prefix or rename:
            conversions.check_adapter(checkpoint, names, dropped)
        quantized = {names[old] for old in conversions.quantized(checkpoint, names)}
        tensors = {new: checkpoint[old] for old, new in names.items() if old in checkpoint}
        scalars = {new: checkpoint.scalars[old] for old, new in names.items() if old not in checkpoint}
        if dtype:
            for_llama_cpp = checkpoint.format == format == "gguf"
            plain = {name: raw for name, raw in tensors.items() if name not in quantized}
            tensors |= {name: _typed(raw, _DTYPES[dtype][0], for_llama_cpp) for name, raw in plain.items()}
        if format != "gguf":
            tensors = {n: cast(r, SrcDtype.FLOAT32) if r.dtype.quantized else r for n, r in tensors.items()}
        size = sum(raw.nbytes for raw in tensors.values())
        columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task("", total=size)
            tensors = {n: _counted(r, lambda done: progress.advance(task, done)) for n, r in tensors.items()}
            metadata = _metadata(checkpoint, format, dtype)
            write_checkpoint(
                target, tensors, scalars=scalars, metadata=metadata, framework=checkpoint.framework
            )
    print(f"wrote {printable(target)}: {format}, {len(tensors):,} tensors, {readable_size(size)}")
    for name, reason in list(skipped.items())[:10]:
        print(printable(f"left out {name}: {reason}"))
    if len(skipped) > 10:
        print(f"left out {len(skipped) - 10:,} more; `jaxrt inspect` lists them")
    if foreign := [name for name, raw in tensors.items() if raw.usage.is_foreign]:
        print(printable(f"noted for jaxrt.load that these need not have PyTorch's layout: {_some(foreign)}"))
    if dtype and quantized:
        print(printable(f"kept the types of quantized weights and their scales: {_some(sorted(quantized))}"))
    if len(metadata) < len(checkpoint.metadata):
        print("left out the metadata: npz has no room for it")


def _selected(stored: Checkpoint, prefix: str) -> tuple[Checkpoint, dict[str, str]]:
    """Each name under the prefix → that name without it."""
    start = f"{prefix}." if prefix else ""
    for checkpoint in (stored.leaves(), stored):
        names = {n: n.removeprefix(start) for n in (*checkpoint, *checkpoint.scalars) if n.startswith(start)}
        if names or not len(stored):
            return checkpoint, names
    _check_whole(stored, [name for name in stored.unread if f"{name}.".startswith(start)])
    tops = sorted({name.partition(".")[0] for name in stored.leaves()})
    raise CheckpointError(
        f"{stored.source} has nothing under {prefix!r}. Its names start with {_some(tops)}."
    )


def _dropped(checkpoint: Checkpoint, patterns: Sequence[str]) -> set[str]:
    names = [*checkpoint, *checkpoint.scalars, *checkpoint.skipped]
    dropped: set[str] = set()
    for pattern in patterns:
        try:
            found = set(filter(re.compile(pattern).search, names))
        except re.error as error:
            raise Error(f"--drop {pattern!r} is not a valid regex: {error}") from None
        if not found:
            raise Error(f"--drop {pattern!r} matches none of the names: {_some(names)}")
        dropped |= found
    return dropped


def _check_whole(checkpoint: Checkpoint, lost: Sequence[str]) -> None:
    if lost:
        lines = [f"  {name!r}: {printable(checkpoint.skipped[name])}" for name in lost[:10]]
        lines += [f"  and {len(lost) - 10:,} more, which `jaxrt inspect` lists"] * (len(lost) > 10)
        raise CheckpointError(
            f"{checkpoint.source} has tensors that jaxrt cannot read, and a conversion would lose them:\n"
            + "\n".join(lines)
            + "\nPass --drop REGEX to do without them, or --prefix NAME to convert another part."
        )


def _renamed(names: dict[str, str], rules: Sequence[str]) -> dict[str, str]:
    for rule in rules:
        pattern, equals, replacement = rule.rpartition("=")
        if not equals:
            raise Error(f"--rename {rule!r} has no `=`. Write REGEX=TEXT.")
        try:
            regex = re.compile(pattern)
            if not any(map(regex.search, names.values())):
                raise Error(f"--rename {rule!r} matches none of the names: {_some(names.values())}")
            names = {old: regex.sub(replacement, name) for old, name in names.items()}
        except (re.error, IndexError) as error:
            raise Error(f"--rename {rule!r} is not a valid regex and replacement: {error}") from None
    origins: dict[str, str] = {}
    for old, new in names.items():
        if origins.setdefault(new, old) != old:
            raise Error(f"--rename gives both {origins[new]!r} and {old!r} the name {new!r}")
    return names


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:10])) + (", ..." if names[10:] else "")


def _typed(raw: RawTensor, dtype: SrcDtype, for_llama_cpp: bool) -> RawTensor:
    if not is_floating(raw.dtype):
        return raw
    # llama.cpp wants its norms and biases as they are, in float32.
    if len(raw.shape) < 2 and (dtype.quantized or (for_llama_cpp and dtype is not SrcDtype.FLOAT32)):
        return raw
    return raw if raw.shape and raw.shape[-1] % dtype.block[0] else cast(raw, dtype)


def _counted(raw: RawTensor, advance: Callable[[int], None]) -> RawTensor:
    def load() -> Any:
        data = raw.read()
        advance(data.size)
        return data

    return RawTensor(raw.name, raw.shape, raw.dtype, load, usage=raw.usage)


def _metadata(checkpoint: Checkpoint, format: str, dtype: Dtype | None) -> dict[str, Any]:
    metadata = copy.copy(checkpoint.metadata)
    if dtype and "general.file_type" in metadata:
        metadata["general.file_type"] = _DTYPES[dtype][1]
    if format == "npz" and len(json.dumps(metadata)) > _NPZ_METADATA_BYTES:
        return {key: metadata[key] for key in _CONFIGS if key in metadata}
    return metadata
