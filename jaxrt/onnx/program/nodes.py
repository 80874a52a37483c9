"""A model's graph as plain data: sorted, with its functions inlined, and with one name for each value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxrt.errors import printable


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An input or an output that is left out has the name `""`."""

    name: str
    domain: str
    kind: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its bodies take from outside."""
        return [*filter(None, self.inputs), *(name for body in self.bodies for name in body.captures)]

    def __str__(self) -> str:
        return printable(f"node {self.name!r} ({self.kind})")


@dataclass(frozen=True, eq=False)
class Body:
    """A graph. `captures` are the values that it reads and does not make, stored tensors included."""

    inputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]

    def walk(self) -> Iterator[OnnxNode]:
        """Every node, each after those of its bodies."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node
