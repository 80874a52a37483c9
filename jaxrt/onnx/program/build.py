"""Turns ONNX's graphs and functions into one `Body`."""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from jaxrt.errors import CheckpointError
from jaxrt.onnx.program.nodes import Body, OnnxNode
from jaxrt.onnx.program.source import Stored

MAX_NODES = 1_000_000
"""With functions inlined."""
MAX_NESTING = 32
"""Of subgraphs and calls of functions together."""

_Key = tuple[str, str, str]
_NUMBERS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


@dataclass(frozen=True)
class Context:
    """Where nodes are: the values that they see, and the call of a function that they are part of."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0


class BodyBuilder:
    """A value keeps its name unless another scope has taken it. Stored tensors gather in `stored`."""

    def __init__(self, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.stored: dict[str, Stored] = {}
        self.initializers: set[str] = set()
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._counts: dict[_Key, int | None] = {}
        self._taken: dict[str, int] = {}

    def main(self, graph: onnx.GraphProto, opsets: Mapping[str, int], given: Iterable[str]) -> Body:
        """The whole graph, not yet sorted. The inputs in `given` take the place of their initializers."""
        if (count := self._count(graph.node, 0)) > MAX_NODES:
            raise CheckpointError(
                f"it has {count:,} nodes with its functions, over the limit of {MAX_NODES:,}"
            )
        return self._graph(graph, Context(opsets), set(given))

    def call(self, function: onnx.FunctionProto, node: OnnxNode, opsets: Mapping[str, int]) -> Body:
        """A function's body for one node, which reads and makes that node's values."""
        self._taken.update(dict.fromkeys((*node.inputs, *node.outputs), 0))
        nodes = self._inlined(function, node, Context(opsets))
        return Body(tuple(filter(None, node.inputs)), tuple(nodes), tuple(filter(None, node.outputs)), ())

    def _count(self, nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        """Counts without inlining, since a few functions that call each other twice make very many."""
        _check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            total += sum(self._count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            if function := self._functions.get(key := (_domain(node.domain), node.op_type, node.overload)):
                if key not in self._counts:
                    self._counts[key] = None
                    self._counts[key] = self._count(function.node, depth + 1)
                if (count := self._counts[key]) is None:
                    raise CheckpointError(f"its function {node.op_type!r} calls itself, which is a cycle")
                total += count
        return total

    def _graph(self, graph: onnx.GraphProto, outer: Context, given: set[str] | None = None) -> Body:
        context = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1)
        stored = [(t.name, t) for t in graph.initializer] + [
            (t.values.name, t) for t in graph.sparse_initializer
        ]
        held = {name for name, _ in stored} - (given or set())
        inputs = tuple(self._define(end.name, context) for end in graph.input if end.name not in held)
        for name, tensor in stored:
            if name in held:
                self.stored[unique := self._define(name, context)] = tensor
                self.initializers.add(unique)
        nodes = self._nodes(graph.node, context)
        return Body(inputs, tuple(nodes), tuple(_found(end.name, context) for end in graph.output), ())

    def _nodes(self, protos: Sequence[onnx.NodeProto], context: Context) -> list[OnnxNode]:
        _check_nesting(context.depth)
        made = [tuple(self._define(name, context) for name in proto.output) for proto in protos]
        nodes = []
        for proto, outputs in zip(protos, made, strict=True):
            name = context.prefix + (proto.name or next(filter(None, proto.output), proto.op_type))
            domain, inputs = _domain(proto.domain), tuple(_found(name, context) for name in proto.input)
            attributes = self._attributes(proto.attribute, context)
            opset = context.opsets.get(domain, 0)
            node = OnnxNode(
                name, domain, proto.op_type, opset, _trimmed(inputs), _trimmed(outputs), attributes
            )
            if function := self._functions.get((domain, proto.op_type, proto.overload)):
                nodes += self._inlined(function, node, context)
            elif not self._is_stored(node):
                nodes.append(node)
        return nodes

    def _inlined(self, function: onnx.FunctionProto, node: OnnxNode, outer: Context) -> list[OnnxNode]:
        defaults = self._attributes(function.attribute_proto, outer)
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise CheckpointError(f"{node} has more inputs or outputs than its function")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, node.inputs, strict=False))
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        attributes = {**defaults, **node.attributes}
        context = Context(opsets, ChainMap(names), attributes, f"{node.name}/", outer.depth + 1)
        nodes = self._nodes(function.node, context)
        ends = zip(function.output, node.outputs, strict=False)
        return nodes + [
            OnnxNode(node.name, "", "Identity", 16, (_found(inner, context),), (name,), {})
            for inner, name in ends
            if name
        ]

    def _attributes(self, protos: Iterable[onnx.AttributeProto], context: Context) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[proto.name] = self._value(onnx.helper.get_attribute_value(proto), context)
            elif proto.ref_attr_name in context.attributes:
                attributes[proto.name] = context.attributes[proto.ref_attr_name]
        return attributes

    def _value(self, value: Any, context: Context) -> Any:
        if isinstance(value, list):
            return tuple(self._value(item, context) for item in value)
        if isinstance(value, onnx.GraphProto):
            return self._graph(value, context)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _is_stored(self, node: OnnxNode) -> bool:
        """Takes the tensor of a `Constant`."""
        if (node.domain, node.kind, len(node.attributes), len(node.outputs)) != ("", "Constant", 1, 1):
            return False
        [(key, value)] = node.attributes.items()
        if key in _NUMBERS:
            value = np.array(value, _NUMBERS[key])
        if is_tensor := key in (*_NUMBERS, "value", "sparse_value") and isinstance(value, Stored):
            self.stored[node.outputs[0]] = value
        return is_tensor

    def _define(self, name: str, context: Context) -> str:
        if not name:
            return ""
        if name in context.names.maps[0]:
            raise CheckpointError(f"it is damaged: the value {name!r} is made twice")
        unique = base = context.prefix + name
        while unique in self._taken:
            self._taken[base] += 1
            unique = f"{base}#{self._taken[base]}"
        self._taken[unique], context.names[name] = 0, unique
        return unique


def pruned(body: Body, outputs: Sequence[str]) -> Body:
    """Only the nodes that `outputs` need, each after those that it reads, and else in the file's order."""
    makers = {name: index for index, node in enumerate(body.nodes) for name in node.outputs if name}
    needed: dict[int, OnnxNode] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    waits: dict[int, int] = {}
    stack = [makers[name] for name in outputs if name in makers]
    while stack:
        if (index := stack.pop()) not in needed:
            needed[index] = node = _with_pruned_bodies(body.nodes[index])
            earlier = {makers[name] for name in node.reads if name in makers}
            waits[index] = len(earlier)
            for maker in earlier:
                readers[maker].append(index)
            stack += earlier
    ready, nodes = sorted(index for index, count in waits.items() if not count), []
    while ready:
        nodes.append(needed.pop(index := heapq.heappop(ready)))
        for reader in readers[index]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if needed:
        raise CheckpointError(f"its graph has a cycle, which {needed[min(needed)]} is part of or depends on")
    read = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    own = {*makers, *body.inputs}
    return Body(body.inputs, tuple(nodes), tuple(outputs), tuple(name for name in read if name not in own))


def with_arrays(body: Body, read: Callable[[str, Stored], np.ndarray]) -> Body:
    """Reads the tensors in attributes. No part of the parsed file is kept, as each holds on to all of it."""

    def own(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(own(name, item) for item in value)
        if isinstance(value, Body):
            return with_arrays(value, read)
        if isinstance(value, onnx.TypeProto):
            return onnx.TypeProto.FromString(value.SerializeToString())
        return read(name, value) if isinstance(value, Stored) else value

    nodes = (
        replace(node, attributes={key: own(node.name, x) for key, x in node.attributes.items()})
        for node in body.nodes
    )
    return replace(body, nodes=tuple(nodes))


def _with_pruned_bodies(node: OnnxNode) -> OnnxNode:
    bodies = {key: pruned(x, x.outputs) for key, x in node.attributes.items() if isinstance(x, Body)}
    return replace(node, attributes={**node.attributes, **bodies}) if bodies else node


def _found(name: str, context: Context) -> str:
    if name and name not in context.names:
        raise CheckpointError(f"it is damaged: the value {name!r} is read, and nothing makes it")
    return name and context.names[name]


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise CheckpointError(
            f"its subgraphs and functions nest deeper than the limit of {MAX_NESTING} levels"
        )


def _trimmed(names: tuple[str, ...]) -> tuple[str, ...]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
