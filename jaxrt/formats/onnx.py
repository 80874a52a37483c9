"""ONNX initializers. The protobuf is walked in place, since `onnx.load` would read every tensor."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jaxrt.errors import CheckpointError, require
from jaxrt.formats.checkpoint import Contents
from jaxrt.formats.limits import blame, check_count, check_depth
from jaxrt.formats.paths import inside
from jaxrt.formats.protobuf import Message
from jaxrt.formats.span import File, Span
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
_MODEL_GRAPH, _MODEL_OPSETS, _MODEL_PROPERTIES = 7, 8, 14
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_GRAPH_NODES, _GRAPH_INITIALIZERS, _GRAPH_SPARSE = 1, 5, 15
_NODE_OUTPUTS, _NODE_NAME, _NODE_ATTRIBUTES = 2, 3, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS = 1, 6, 11
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _LOCATION = 1, 2, 8, 9, 13, 14


def read(span: Span) -> Contents:
    model = Message(span)
    if not model.count(_MODEL_GRAPH) or not (model.count(_MODEL_OPSETS) or model.integer(1) in (1, 2)):
        raise CheckpointError("it starts like an ONNX model but has no graph or opset, so it is cut short")
    metadata: dict[str, Any] = {
        key: model.text(field) for field, key in _MODEL_TEXTS.items() if model.text(field)
    }
    metadata |= {"ir_version": model.integer(1), **_pairs(model, _MODEL_PROPERTIES)}
    contents = Contents("onnx", metadata=metadata)
    external: dict[Path, File] = {}
    for graph, scope in _graphs(next(model.messages(_MODEL_GRAPH)), "", 1):
        check_count(len(contents.tensors) + graph.count(_GRAPH_INITIALIZERS))
        for sparse in graph.messages(_GRAPH_SPARSE):
            contents.skipped[next(sparse.messages(1)).text(_NAME)] = "a sparse tensor"
        for tensor in graph.messages(_GRAPH_INITIALIZERS):
            name = tensor.text(_NAME)
            # Sibling subgraphs are separate scopes, and may use one name for different tensors.
            name = scope + name if name in contents.tensors else name
            if tensor.integer(_DATA_TYPE) == _STRINGS:
                contents.skipped[name] = "an array of text is not a tensor"
            else:
                contents.add(_tensor(name, tensor, external))
    contents.files += external.values()
    return contents


def _graphs(graph: Message, scope: str, depth: int) -> Iterator[tuple[Message, str]]:
    check_depth(depth)
    yield graph, scope
    for index, node in enumerate(graph.messages(_GRAPH_NODES)):
        for attribute in node.messages(_NODE_ATTRIBUTES):
            inner = [*attribute.messages(_ATTRIBUTE_GRAPH), *attribute.messages(_ATTRIBUTE_GRAPHS)]
            for number, subgraph in enumerate(inner):
                label = f"{node.text(_NODE_NAME) or index}.{attribute.text(_ATTRIBUTE_NAME)}{number or ''}"
                yield from _graphs(subgraph, f"{scope}{label}.", depth + 1)


def _pairs(message: Message, field: int) -> dict[str, str]:
    return {entry.text(1): entry.text(2) for entry in message.messages(field)}


def _tensor(name: str, tensor: Message, external: dict[Path, File]) -> RawTensor:
    kind, shape, whole = tensor.integer(_DATA_TYPE), tensor.integers(_DIMS), tensor.span
    if kind not in _DTYPES:
        raise CheckpointError(f"tensor {name!r} has the unknown ONNX type {kind}")
    dtype = _DTYPES[kind]
    size = RawTensor(name, shape, dtype, bytes).nbytes
    stored_size = -(-size * _PACKED_BITS.get(kind, 8) // 8)
    data = tensor.part(_RAW_DATA)
    if tensor.integer(_LOCATION):
        data = _external(
            name, _pairs(tensor, _EXTERNAL_DATA), whole.source.path.parent, stored_size, external
        )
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


def _external(name: str, place: dict[str, str], folder: Path, size: int, files: dict[Path, File]) -> Span:
    path = inside(folder, place["location"])
    if not path.exists():
        raise CheckpointError(
            f"its external data file {place['location']} is missing. Put it beside the model."
        )
    with blame(path):
        if path not in files:
            files[path] = File(path)
        return (
            files[path]
            .span()
            .part(int(place.get("offset") or 0), int(place.get("length") or size), repr(name))
        )
