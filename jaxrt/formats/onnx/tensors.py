"""ONNX's tensors: raw, in lists, packed, external or sparse."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrt.errors import CheckpointError, require
from jaxrt.formats.contents.sparse import densified
from jaxrt.formats.io.limits import blame
from jaxrt.formats.io.paths import inside
from jaxrt.formats.io.protobuf import Message
from jaxrt.formats.io.span import File, Span
from jaxrt.tensor import RawTensor, SrcDtype
from jaxrt.tensor.memory import aligned_copy

# fmt: off
_DTYPES = {number: SrcDtype(name) for number, name in {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
    16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
    21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
    27: "float6_e2m3fn", 28: "float6_e3m2fn",
}.items()}
# fmt: on
_PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
_STRINGS = 8

# Field numbers, from onnx.proto.
_DIMS, _DATA_TYPE, NAME, _RAW_DATA, _EXTERNAL_DATA, _LOCATION = 1, 2, 8, 9, 13, 14
SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = 1, 2, 3

Files = dict[Path, File]


def pairs(message: Message, field: int) -> dict[str, str]:
    return {entry.text(1): entry.text(2) for entry in message.messages(field)}


def sparse(name: str, tensor: Message, external: Files) -> RawTensor | None:
    values = dense(name, next(tensor.messages(SPARSE_VALUES)), external)
    indices = dense(name, next(tensor.messages(_SPARSE_INDICES)), external)
    if values is None or indices is None:
        return None
    shape = tensor.integers(_SPARSE_DIMS)

    def coordinates() -> Any:
        places = indices.numpy()
        return np.unravel_index(places, shape) if places.ndim == 1 else places.T

    return densified(tensor.span.source.path, values, shape, coordinates)


def dense(name: str, tensor: Message, external: Files) -> RawTensor | None:
    """The lazy tensor, or `None` for an array of text."""
    kind, shape, whole = tensor.integer(_DATA_TYPE), tensor.integers(_DIMS), tensor.span
    if kind == _STRINGS:
        return None
    if kind not in _DTYPES:
        raise CheckpointError(f"tensor {name!r} has the unknown ONNX type {kind}")
    dtype = _DTYPES[kind]
    size = RawTensor(name, shape, dtype, bytes).nbytes
    data = tensor.part(_RAW_DATA)
    if tensor.integer(_LOCATION):
        place, folder = pairs(tensor, _EXTERNAL_DATA), whole.source.path.parent
        data = external_span(name, place, folder, stored_bytes(kind, size), external)
    if data is not None and kind not in _PACKED_BITS:
        return data.tensor(name, shape, dtype)
    if not size:
        return RawTensor(name, shape, dtype, b"")
    if size // dtype.numpy.itemsize > 4 * (data or whole).size:
        raise CheckpointError(f"it is damaged: it cannot hold the {size:,} bytes of tensor {name!r}")

    def decode() -> NDArray[Any]:
        """Lists of numbers and packed types are left to ONNX's own decoder."""
        onnx = require("onnx", "onnx", f"Reading the ONNX tensor {name!r}")
        with blame(whole.source.path):
            if data is None:
                proto = onnx.TensorProto.FromString(whole.read())
            else:
                proto = onnx.TensorProto(dims=shape, data_type=kind, raw_data=data.read())
            proto.data_location = onnx.TensorProto.DEFAULT
            values = onnx.numpy_helper.to_array(proto)
            return RawTensor(name, shape, dtype, aligned_copy(values)).read()

    return RawTensor(name, shape, dtype, decode)


def stored_bytes(kind: int, size: int) -> int:
    """What a file takes for a tensor of `size` bytes in memory, where no element has less than a byte."""
    return -(-size * _PACKED_BITS.get(kind, 8) // 8)


def external_span(name: str, place: dict[str, str], folder: Path, size: int, files: Files) -> Span:
    """The bytes of a tensor in another file, which must be inside `folder`."""
    path = inside(folder, place["location"])
    if not path.exists():
        raise CheckpointError(
            f"its external data file {place['location']} is missing. Put it beside the model."
        )
    with blame(path):
        if path not in files:
            files[path] = File(path)
        # Like ONNX Runtime, this takes a length of zero to mean the length that the shape gives.
        offset, length = (int(place.get(key) or 0) for key in ("offset", "length"))
        return files[path].span().part(offset, length or size, repr(name))
