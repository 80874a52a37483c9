"""What the rewrites share."""

from collections.abc import Collection, Iterable, Sequence

from jaxrt.graph import Operation, Value

Rewrite = tuple[list[Operation], tuple[Value, ...]] | None
"""The operations to put in the place of one, and its new results, or `None` to keep it."""


def leading_to(
    operations: Sequence[Operation], wanted: Iterable[Value], known: Collection[Value] = ()
) -> tuple[Operation, ...]:
    """The operations that it takes to get from the `known` values to the `wanted` ones."""
    needed, kept = set(wanted), []
    for operation in reversed(operations):
        if any(value in needed and value not in known for value in operation.outputs):
            kept.append(operation)
            needed.update(operation.inputs)
    return tuple(reversed(kept))
