"""Groups the operations of a description by the user's layers."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from jaxrt.graph.describe import OperationDescription

Depth = Annotated[int | None, Option(min=1, help="Merge the layers whose paths start with the same N parts.")]


def by_layer(operations: Sequence[OperationDescription], depth: int | None) -> dict[str, list[int]]:
    """The positions of each layer's operations. Those of no layer go by their function, in brackets."""
    groups: dict[str, list[int]] = {}
    for position, operation in enumerate(operations):
        function = operation.source.partition(" (")[2].removesuffix(")").partition(".<locals>.<")[0]
        layer = ".".join(operation.layer.split(".")[:depth])
        groups.setdefault(layer or f"({function or 'model'})", []).append(position)
    return groups
