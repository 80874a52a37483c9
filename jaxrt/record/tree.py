"""Splits any mix of pytrees, NNX objects and bound Linen modules into named leaves and a skeleton."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrt.record import flax_nodes
from jaxrt.record.sink import Scalar, StateSink, StateSource, join

Build = Callable[[StateSource], Any]


@dataclass
class Record:
    """The leaves of some objects, and what is known about them."""

    sink: StateSink = field(default_factory=StateSink)
    variables: dict[str, Any] = field(default_factory=dict)
    """The `nnx.Variable` that holds a leaf, for the leaves that one holds."""
    boxes: dict[str, Any] = field(default_factory=dict)
    """The Linen `Partitioned` box that holds a leaf, for the leaves that one holds."""
    random: set[str] = field(default_factory=set)
    """The keys and counters of random streams."""
    hooked: set[str] = field(default_factory=set)
    """The tensors that a class's own `flatten_state` pushed."""
    opaque: dict[str, Any] = field(default_factory=dict)
    """What is neither an array nor a number, and so is no leaf."""
    linen_keys: set[str] = field(default_factory=set)
    """The random keys of bound Linen modules, which have no counter."""

    @property
    def leaves(self) -> dict[str, Any]:
        return dict([*self.sink.tensors, *self.sink.scalars])


def split(roots: Sequence[tuple[str, Any]], *, module_hooks: bool = True) -> tuple[Record, Build]:
    """Records each `(prefix, object)`, and returns a function that builds a list of new ones.

    Variables that the objects share are recorded once, and shared again. The function holds no leaves.
    With `module_hooks` false, NNX modules show all of their variables even if they define
    `flatten_state`.
    """
    splitter = _Splitter(Record(), module_hooks)
    return splitter.record, splitter.forest(roots)


def source_of(leaves: Mapping[str, Any]) -> StateSource:
    """A source that hands out `leaves`."""
    sink = StateSink()
    for name, leaf in leaves.items():
        (sink.push_tensor if is_tensor(leaf) else sink.push_scalar)("", name, leaf)
    return StateSource(sink)


def is_tensor(leaf: Any) -> bool:
    """Whether a leaf is an array, or stands for one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def path_name(path: Sequence[Any]) -> str:
    """A JAX key path as a dotted name."""
    return join(*(jax.tree_util.keystr((key,), simple=True) for key in path))


def _has_hooks(node: Any) -> bool:
    return hasattr(type(node), "flatten_state") and hasattr(type(node), "unflatten_state")


def _is_node(node: Any) -> bool:
    return (
        _has_hooks(node)
        or flax_nodes.is_nnx(node)
        or flax_nodes.is_bound_linen(node)
        or flax_nodes.is_box(node)
    )


@dataclass(frozen=True)
class _Splitter:
    record: Record
    module_hooks: bool

    def forest(self, roots: Sequence[tuple[str, Any]]) -> Build:
        structures: list[Any] = []
        nodes = []
        for prefix, root in roots:
            found, structure = jax.tree.flatten_with_path(root, is_leaf=_is_node)
            structures.append(structure)
            nodes += [(join(prefix, path_name(path)), node) for path, node in found]
        graph_nodes = [(name, node) for name, node in nodes if flax_nodes.is_nnx(node)]
        build_graph = self.graph(graph_nodes) if graph_nodes else lambda source: []
        builders = [None if flax_nodes.is_nnx(node) else self.node(name, node) for name, node in nodes]

        def build(source: StateSource) -> list[Any]:
            from_graph = iter(build_graph(source))
            built = (next(from_graph) if builder is None else builder(source) for builder in builders)
            return [s.unflatten([next(built) for _ in range(s.num_leaves)]) for s in structures]

        return build

    def node(self, name: str, node: Any) -> Build:
        if is_tensor(node):
            self.record.sink.push_tensor("", name, node)
        elif isinstance(node, Scalar):
            self.record.sink.push_scalar("", name, node)
        elif _has_hooks(node):
            self.hook(name, node)
            return lambda source: _refill(copy.deepcopy(node), name, source)
        elif flax_nodes.is_bound_linen(node):
            return self.linen(name, node)
        elif flax_nodes.is_box(node):
            self.record.boxes[name] = node
            shell, build = node.replace_boxed(None), self.forest([(name, node.value)])
            return lambda source: shell.replace_boxed(build(source)[0])
        else:
            self.record.opaque[name] = node
            return lambda source: node
        return lambda source: source.take(name)

    def hook(self, name: str, node: Any) -> None:
        sink, count = self.record.sink, len(self.record.sink.tensors)
        node.flatten_state(name, sink)
        self.record.hooked.update(leaf for leaf, _ in sink.tensors[count:])

    def linen(self, name: str, module: Any) -> Build:
        variables, keys, rebind = flax_nodes.unbind_linen(module)
        streams = {join(name, "rngs", stream) for stream in keys}
        self.record.random.update(streams)
        self.record.linen_keys.update(streams)
        build = self.forest([(name, variables), (join(name, "rngs"), keys)])
        return lambda source: rebind(*build(source))

    def graph(self, roots: Sequence[tuple[str, Any]]) -> Build:
        """Splits NNX objects together, which is what keeps the ties between them."""
        prefixes, objects = zip(*roots, strict=True)

        def name_of(path: tuple[Any, ...]) -> str:
            return join(prefixes[path[0]], *path[1:])

        hooked = flax_nodes.outermost(objects, _has_hooks) if self.module_hooks else {}
        for path, node in hooked.items():
            self.hook(name_of(path), node)
        parts, merge = flax_nodes.split_nnx(objects)
        builders = [
            _kept(value)
            if any(path[: len(above)] == above for above in hooked)
            else self.part(name_of(path), value, variable)
            for path, value, variable in parts
        ]
        hooked_paths = list(hooked)

        def build(source: StateSource) -> Any:
            built = merge([builder(source) for builder in builders])
            for path in hooked_paths:
                node = flax_nodes.node_at(built, path)
                flax_nodes.replace_node(built, path, _refill(node, name_of(path), source))
            return built

        return build

    def part(self, name: str, value: Any, variable: Any) -> Build:
        sink = self.record.sink
        tensors, scalars = len(sink.tensors), len(sink.scalars)
        build = self.forest([(name, value)])
        if variable is not None:
            names = [leaf for leaf, _ in (*sink.tensors[tensors:], *sink.scalars[scalars:])]
            self.record.variables.update(dict.fromkeys(names, variable))
            if flax_nodes.is_random(variable):
                self.record.random.update(names)
        return lambda source: build(source)[0]


def _kept(value: Any) -> Build:
    return lambda source: value


def _refill(node: Any, name: str, source: StateSource) -> Any:
    """Calls a hook, which may return a new object or fill in its own."""
    result = node.unflatten_state(name, source)
    return node if result is None else result
