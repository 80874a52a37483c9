"""NumPy's `.npy`, and `.npz`, which is a zip file of them."""

import io
import json
import warnings
import zipfile
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from jaxrt.errors import CheckpointError
from jaxrt.formats import notes
from jaxrt.formats.archive import Archive
from jaxrt.formats.checkpoint import Contents
from jaxrt.formats.limits import parse_json
from jaxrt.formats.span import Cursor, Span
from jaxrt.tensor import RawTensor, SrcDtype
from jaxrt.tensor.memory import aligned_copy

_NUMPY_DTYPES = {
    dtype for dtype in SrcDtype if dtype.numpy.type.__module__ == "numpy" and not dtype.quantized
}
_MAX_COMMENT = 0xFFFF


class _NotNumbersError(CheckpointError):
    """The array holds text, dates, records or pickled objects."""


def read_npy(span: Span) -> Contents:
    return Contents("npy", tensors={"": _tensor("", span)})


def read_npz(archive: Archive) -> Contents:
    contents = Contents("npz")
    if ours := archive.comment.startswith(b'{"jaxrt"'):
        stored = parse_json(archive.comment)
        notes.check_version(stored[notes.KEY], notes.VERSION, "its jaxrt metadata")
        contents.framework, contents.metadata = stored["framework"], dict(stored["metadata"])
    for filename, member in archive.members.items():
        name = filename.removesuffix(".npy")
        note = parse_json(member.comment) if ours and member.comment else {}
        span = archive.open(filename, verify=True)
        if "scalar" in note:
            contents.scalars[name] = note["scalar"]
        elif name == filename and span.head(6) != npy_format.MAGIC_PREFIX:
            contents.skipped[name] = "a member that is not an array"
        else:
            try:
                raw = _tensor(name, span, note.get("dtype"))
            except _NotNumbersError as error:
                contents.skipped[name] = str(error)
            else:
                contents.add(raw)
    return contents


def _tensor(name: str, span: Span, noted: str | None = None) -> RawTensor:
    cursor = Cursor(span, buffered=256)
    version = npy_format.read_magic(cursor)
    if version[0] not in (1, 2, 3):
        raise CheckpointError(f"it has the unknown .npy version {version[0]}")
    size = cursor.take(2 if version[0] == 1 else 4)
    length = int.from_bytes(size, "little")
    if length > 10_000:  # NumPy's own limit
        raise CheckpointError(f"its .npy header of {length:,} bytes is too long to describe numbers")
    parse = npy_format.read_array_header_1_0 if version[0] == 1 else npy_format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of files from Python 2, and reads them.
        shape, fortran, dtype = parse(io.BytesIO(size + cursor.take(length)))
    if noted:
        dtype = SrcDtype(noted).numpy
    elif dtype == np.dtype("V2"):
        dtype = SrcDtype.BFLOAT16.numpy  # This is how `np.save` writes it, and how `jnp.load` reads it.
    elif dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        held = "pickled objects" if dtype.hasobject else dtype
        raise _NotNumbersError(f"an array of {held} is not a tensor")
    kind = SrcDtype.of(dtype)
    data = span.part(cursor.position, kind.nbytes(shape), f"array {name!r}" if name else "its array")
    if not fortran and dtype.byteorder != ">":
        return data.tensor(name, shape, kind)
    order: Any = "F" if fortran else "C"
    return RawTensor(name, shape, kind, lambda: aligned_copy(data().view(dtype).reshape(shape, order=order)))


def write_npz(file: BinaryIO, contents: Contents) -> None:
    """What NumPy cannot say goes in zip comments, so that `np.load` finds nothing but arrays."""
    comment = {notes.KEY: notes.VERSION, "framework": contents.framework, "metadata": contents.metadata}
    text = json.dumps(comment).encode()
    if len(text) > _MAX_COMMENT:
        raise CheckpointError(
            f"its metadata takes {len(text):,} bytes, and npz has room for {_MAX_COMMENT:,}"
        )
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = text
        for name, raw in contents.tensors.items():
            if raw.dtype in _NUMPY_DTYPES:
                _write_member(archive, name, raw.numpy(), {})
            else:
                bits = raw.read().view(f"V{raw.dtype.numpy.itemsize}").reshape(raw.shape)
                _write_member(archive, name, bits, {"dtype": raw.dtype.value})
        for name, value in contents.scalars.items():
            plain = np.asarray(value)
            _write_member(
                archive, name, np.asarray(str(value)) if plain.dtype.hasobject else plain, {"scalar": value}
            )


def _write_member(archive: zipfile.ZipFile, name: str, array: Any, note: dict[str, Any]) -> None:
    member = zipfile.ZipInfo(f"{name}.npy")
    if member.filename != f"{name}.npy":
        raise CheckpointError(f"a zip file cannot hold the name {name!r}")
    member.comment = json.dumps(note).encode() if note else b""
    with archive.open(member, "w", force_zip64=True) as stream:
        npy_format.write_array(stream, array, allow_pickle=False)
