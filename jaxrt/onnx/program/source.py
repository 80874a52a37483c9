"""Parses a model without its large tensors, which are read from the file one by one."""

import contextlib
import math
import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx

from jaxrt.errors import CheckpointError
from jaxrt.formats.io.limits import check_depth, check_header
from jaxrt.formats.io.paths import local
from jaxrt.formats.io.protobuf import Message, fields
from jaxrt.formats.io.span import File, Memory, Span
from jaxrt.formats.onnx import tensors
from jaxrt.formats.sources import hub
from jaxrt.onnx.values import dtype_of
from jaxrt.tensor.memory import aligned_copy

Stored = onnx.TensorProto | onnx.SparseTensorProto | np.ndarray

_LARGE_BYTES = 4096
_IN_PLACE = "jaxrt:in place"
"""The key of the external data of a tensor that was left in the model's own file."""


class OnnxFile(contextlib.AbstractContextManager["OnnxFile"]):
    """A path, a hub address or a `ModelProto`. Its files are open until the block ends."""

    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto) -> None:
        self._files: tensors.Files = {}
        self._spans: dict[str, Span] = {}
        self._address = source if isinstance(source, str) and source.startswith(hub.SCHEME) else None
        self._given = source if isinstance(source, onnx.ModelProto) else None
        self.path: Path | None = None
        if self._address:
            self.path = hub.download(self._address, weights=False)
        elif isinstance(source, str | os.PathLike):
            self.path = local(source, "An ONNX model")
        elif self._given is None:
            raise CheckpointError(
                f"a {type(source).__name__} is no ONNX model. Pass a path, an hf:// address or a ModelProto."
            )

    def parse(self) -> onnx.ModelProto:
        model = self._given or onnx.ModelProto()
        if self.path:
            if self.path.is_dir():
                found = sorted(str(path.relative_to(self.path)) for path in self.path.glob("*.onnx"))
                raise CheckpointError(f"it is a folder. Name one file, such as {(*found, 'model.onnx')[0]}.")
            self._files[self.path] = file = File(self.path)
            self._merge(model, file.span(), 1)
        if not model.HasField("graph") or not model.opset_import:
            raise CheckpointError("it has no graph or no opset, so it is cut short, or not an ONNX model")
        return model

    def read(self, name: str, tensor: Stored) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        if isinstance(tensor, onnx.SparseTensorProto):
            parts = {part: self.read(name, getattr(tensor, part)) for part in ("values", "indices")}
            inline = {part: onnx.numpy_helper.from_array(array) for part, array in parts.items()}
            data = onnx.SparseTensorProto(dims=tensor.dims, **inline).SerializeToString()
            raw = tensors.sparse(name, Message(Memory(self.path or Path(name), data).span()), {})
            assert raw is not None
            return raw.numpy()
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise CheckpointError(f"it is damaged: tensor {name!r} has the shape {shape}")
        size = tensors.stored_bytes(tensor.data_type, math.prod(shape) * dtype.itemsize)
        if (span := self._span(name, tensor, size)) is not None:
            if span.size != size:
                raise CheckpointError(f"tensor {name!r} takes {size:,} bytes, but is given {span.size:,}")
            if size == math.prod(shape) * dtype.itemsize:
                return span().view(dtype).reshape(shape)
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=span.read())
        elif size > 8 * tensor.ByteSize():
            raise CheckpointError(f"it is damaged: it cannot hold the {size:,} bytes of tensor {name!r}")
        return aligned_copy(onnx.numpy_helper.to_array(tensor))

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def _span(self, name: str, tensor: onnx.TensorProto, size: int) -> Span | None:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return self._spans[place[_IN_PLACE]] if _IN_PLACE in place else None
        if self.path is None:
            raise CheckpointError(
                f"tensor {name!r} is external data, and a ModelProto has no folder. Pass the model's path."
            )
        location = PurePosixPath(place.get("location", ""))
        is_below = not location.is_absolute() and ".." not in location.parts
        if self._address and is_below and not (self.path.parent / location).exists():
            hub.download(f"{self._address.rpartition('/')[0]}/{location}")
        return tensors.external_span(name, place, self.path.parent, size, self._files)

    def _merge(self, proto: Any, span: Span, depth: int) -> None:
        """Leaves runs of small fields to protobuf, and descends into the large ones."""
        check_depth(depth)
        done = 0

        def catch_up(stop: int) -> None:
            if not isinstance(proto, onnx.TensorProto):
                check_header(stop - done)
            proto.MergeFromString(span.part(done, stop - done).read())

        for number, start, part in fields(span):
            if isinstance(part, int) or part.size < _LARGE_BYTES:
                continue
            field = proto.DESCRIPTOR.fields_by_number.get(number)
            is_data = field and field.full_name in (
                "onnx.TensorProto.raw_data",
                "onnx.TensorProto.float_data",
            )
            if not (is_data or (field and field.message_type)):
                continue
            catch_up(start)
            done = part.start + part.size - span.start
            if is_data:
                self._spans[key := str(len(self._spans))] = part
                proto.external_data.add(key=_IN_PLACE, value=key)
            else:
                inner = getattr(proto, field.name)
                self._merge(inner.add() if hasattr(inner, "add") else inner, part, depth + 1)
        catch_up(span.size)
