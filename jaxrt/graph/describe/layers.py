"""Finds the layer of each operation.

A trace does not say which object a method ran on, and equal blocks may even share one trace. So a call
is named for the leaves that it reads, which serves NNX, Linen and plain functions alike.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from jaxrt.graph.describe.calls import Invocation, scopes
from jaxrt.graph.ir import Graph, Operation, Value
from jaxrt.graph.source import is_jax, is_users, is_written, source

Path = tuple[str, ...]


class Place(NamedTuple):
    layer: str
    source: str


class _Leaf(NamedTuple):
    name: str
    owner: Path
    rank: int
    """A weight says most about a layer. State, and an array that a function closes over, may lie anywhere."""


def locate(graph: Graph) -> dict[Operation, Place]:
    """Where each operation belongs. One that a pass has added, such as a delay, goes with what it serves."""
    written, reads = list(filter(is_written, graph.operations)), _reads(graph)
    running = dict(zip(written, scopes(written), strict=True))
    names = _names(running, reads)
    layers = {}
    for operation, around in running.items():
        own = [_owner(reads[operation])] if reads[operation] else []
        found = own or [names[scope] for scope in reversed(around) if scope in names] or [()]
        layers[operation] = ".".join(found[0])
    sources = {operation: line for operation in written if (line := source(operation))}
    layers, sources = _spread(graph, layers), _spread(graph, sources)
    return {operation: Place(layers[operation], sources[operation]) for operation in graph.operations}


def _spread(graph: Graph, known: Mapping[Operation, str]) -> dict[Operation, str]:
    """A label for every operation: its own, or else that of one that it feeds, or that feeds it."""
    labels, readers, producers = dict(known), graph.consumers(), graph.producers()
    for operation in reversed(graph.operations):
        after = [labels[x] for value in operation.outputs for x in readers.get(value, ()) if x in labels]
        if after:
            labels.setdefault(operation, after[0])
    for operation in graph.operations:
        before = (labels[producers[value]] for value in operation.inputs if value in producers)
        labels.setdefault(operation, next(before, ""))
    return labels


def _reads(graph: Graph) -> dict[Operation, list[_Leaf]]:
    """The leaves that each operation reads, also through operations on leaves alone."""
    # What a stream adds to the state starts with "@", and belongs to no layer by its name.
    values = {name: x for name, x in (*graph.weights.items(), *graph.state.items()) if name[:1] != "@"}
    owners = _with_parameters({name: _path(name) for name in values})
    leaves: dict[Value, list[_Leaf]] = {
        value: [_Leaf(name, owners[name], 2 * (name in graph.state) + name.startswith("closure."))]
        for name, value in values.items()
    }
    reads = {}
    for operation in graph.operations:
        inputs = [value for value in operation.inputs if value.constant is None]
        reads[operation] = found = list(dict.fromkeys(x for value in inputs for x in leaves.get(value, ())))
        if found and all(value in leaves for value in inputs):
            leaves.update(dict.fromkeys(operation.outputs, found))
    return reads


def _path(leaf: str) -> Path:
    """What holds a leaf. A random stream is no layer of its own."""
    return tuple(takewhile(lambda part: part != "rngs", leaf.split(".")[:-1]))


def _with_parameters(owners: Mapping[str, Path]) -> dict[str, Path]:
    """Linen keeps a layer's other collections, such as `batch_stats`, in trees beside that of `params`."""
    known = {path[:end] for path in owners.values() for end in range(len(path) + 1) if "params" in path[:end]}

    def moved(path: Path) -> Path:
        twins = ((*path[:i], "params", *path[i + 1 :]) for i in range(len(path) - 1))
        return next((twin for twin in twins if twin in known), path)

    return {name: moved(path) for name, path in owners.items()}


def _names(
    running: Mapping[Operation, Sequence[Invocation]], reads: Mapping[Operation, Sequence[_Leaf]]
) -> dict[Invocation, Path]:
    """A name for each call and round that reads leaves."""
    everywhere = Counter(leaf for operation in running for leaf in reads[operation])
    inside: dict[Invocation, Counter[_Leaf]] = defaultdict(Counter)
    parents: dict[Invocation, Invocation | None] = {}
    for operation, around in running.items():
        if reads[operation]:
            for scope in around:
                inside[scope].update(reads[operation])
            modules = list(filter(_is_module, around))
            parents.update(zip(modules, [None, *modules], strict=False))
    names = {}
    for scope, counts in inside.items():
        # A leaf that others read too, such as a tied embedding, has its name from one of them.
        names[scope] = _owner([leaf for leaf in counts if counts[leaf] == everywhere[leaf]] or counts)
    # If all of a module's leaves are in one child, or in one list of children, it is what holds those.
    for child, parent in reversed(parents.items()):
        if parent and parent.code and is_users(parent.code.co_filename):
            holder = _holder(names[child])
            names[parent] = holder if names[parent][: len(holder)] == holder else names[parent]
    return names


def _owner(leaves: Collection[_Leaf]) -> Path:
    best = min(leaf.rank for leaf in leaves)
    levels = zip(*(leaf.owner for leaf in leaves if leaf.rank == best), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _is_module(scope: Invocation) -> bool:
    return scope.code is not None and scope.code.co_name == "__call__" and not is_jax(scope.code.co_filename)


def _holder(path: Path) -> Path:
    """The path of the object that has this one as an attribute, or in a list."""
    return _holder(path[:-1]) if path and path[-1].isdigit() else path[:-1]
