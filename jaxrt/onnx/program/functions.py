"""The bodies of operators that the standard defines as functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from jaxrt.onnx.program.build import BodyBuilder, opsets_of, pruned, with_arrays
from jaxrt.onnx.program.nodes import Body, OnnxNode
from jaxrt.onnx.program.support import check_support, schema_of
from jaxrt.onnx.values import OperatorError, is_symbolic


def expanded(node: OnnxNode, inputs: Sequence[Any]) -> tuple[Body, dict[str, np.ndarray]]:
    """The body that computes `node` from these values, and the constants that it reads."""
    schema = schema_of(node.domain, node.kind, node.opset)
    assert schema is not None
    if node.bodies:
        raise OperatorError("a graph as the attribute of a function is not implemented.")
    defaults = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.type}
    given = {key: onnx.helper.make_attribute(key, value) for key, value in node.attributes.items()}
    proto = onnx.helper.make_node(node.kind, node.inputs, node.outputs, domain=node.domain)
    proto.attribute.extend({**defaults, **given}.values())
    function = onnx.FunctionProto.FromString(_function(schema, node.opset, proto, inputs))
    function.attribute_proto.extend(defaults.values())

    builder = BodyBuilder()
    body = builder.call(function, node, {node.domain: node.opset, **opsets_of(function.opset_import)})
    body = pruned(body, body.outputs)
    # The user's graph has one node here, so errors and profiles name that.
    body = replace(body, nodes=tuple(replace(inner, name=node.name) for inner in body.nodes))
    check_support(body)
    arrays = {name: _array(builder.stored[name]) for name in body.captures}
    return with_arrays(body, lambda _, stored: _array(stored)), arrays


def _function(schema: Any, opset: int, proto: onnx.NodeProto, inputs: Sequence[Any]) -> bytes:
    def newest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    data: bytes
    if versions := schema.context_dependent_function_opset_versions:
        types = [_type(value).SerializeToString() for value in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            newest(versions), proto.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    if not onnx.FunctionProto.FromString(data).node:
        raise OperatorError("the standard has no definition of it for these attributes and types.")
    return bytes(data)


def _type(value: Any) -> onnx.TypeProto:
    if value is None or isinstance(value, list):
        return onnx.TypeProto()
    dtype = np.dtype(np.int64 if is_symbolic(value) else value.dtype)
    shape = [None if is_symbolic(size) else size for size in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def _array(stored: Any) -> np.ndarray:
    return stored if isinstance(stored, np.ndarray) else onnx.numpy_helper.to_array(stored)
