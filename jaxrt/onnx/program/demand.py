"""Finds the values that must be known at trace time, and can be."""

from collections.abc import Iterable, Iterator

from jaxrt.onnx.program.nodes import Body, OnnxNode
from jaxrt.onnx.program.support import draws, operator_of
from jaxrt.onnx.table import Role

_DEMANDING = ("known", "ints", "number", "setting")


def demanded(body: Body, varying: Iterable[str]) -> frozenset[str]:
    """The values that decide a shape or are a setting, and all they come from, short of `varying`."""
    nodes = list(body.walk())
    varying = {*varying, *(name for node in nodes for inner in node.bodies for name in inner.inputs)}
    for node in nodes:
        if draws(node) or not varying.isdisjoint(_sources(node)):
            varying.update(node.outputs)
    wanted: set[str] = set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(_sources(node))
        wanted.update(name for name, role in _roles(node) if role in _DEMANDING and name not in varying)
    return frozenset(wanted)


def _roles(node: OnnxNode) -> Iterator[tuple[str, Role]]:
    meaning = operator_of(node)
    for index, name in enumerate(node.inputs):
        parameter = meaning.input_at(index) if meaning else None
        if name:
            yield name, meaning.roles[parameter.name] if meaning and parameter else "array"


def _sources(node: OnnxNode) -> list[str]:
    """The values whose numbers reach a node's outputs."""
    own = [name for name, role in _roles(node) if role != "shaped"]
    return [*own, *(name for body in node.bodies for name in body.outputs)]
