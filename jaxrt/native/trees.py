"""How a bundle's inputs and outputs nest, from the JSON that `runtime/export/encoding.py` writes."""

import functools
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

from jaxrt.errors import InputError


def flattened(tree: Any, structure: Any) -> Iterator[Any]:
    """The leaves of `tree`. `None` may stand for a whole part of it."""
    if not isinstance(structure, dict):
        yield from () if structure is None else (tree,)
        return
    ((kind, children),) = structure.items()
    is_listed = kind in ("tuple", "list")
    keys = range(len(children)) if is_listed else [key for key, _ in children]
    given = tree._asdict() if not is_listed and hasattr(tree, "_asdict") else tree
    given = dict(enumerate(given)) if is_listed and isinstance(given, tuple | list) else given
    if given is not None and not (isinstance(given, dict) and given.keys() == set(keys)):
        wanted = f"{len(children)} items" if is_listed else f"the keys {keys}"
        found = (
            f"{len(tree)} items"
            if isinstance(tree, tuple | list)
            else list(tree)
            if isinstance(tree, dict)
            else type(tree).__name__
        )
        raise InputError(
            f"the inputs do not have the bundle's structure: it takes {wanted}, and was given {found}."
        )
    for key, child in zip(keys, children, strict=True):
        yield from flattened(None if given is None else given[key], child if is_listed else child[1])


def nested(leaves: Iterator[Any], structure: Any) -> Any:
    if not isinstance(structure, dict):
        return None if structure is None else next(leaves)
    ((kind, children),) = structure.items()
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(nested(leaves, child) for child in children)
    fields = {key: nested(leaves, child) for key, child in children}
    return fields if kind == "dict" else _record(tuple(fields))(**fields)


@functools.cache
def _record(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields)
