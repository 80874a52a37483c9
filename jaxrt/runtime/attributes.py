"""Notices when a traced call changes a Python attribute, which a compiled program cannot repeat."""

import contextlib
import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxrt.errors import Error
from jaxrt.record import flax_nodes, is_tensor, join

_CONTAINERS = (list, dict, set)
_ABSENT = object()


@contextlib.contextmanager
def unchanged(roots: Sequence[tuple[str, Any]]) -> Iterator[None]:
    """Raises if the block changes a Python attribute under one of the named objects, and undoes it."""
    watched = [(name, node, _attributes(node)) for name, node in _nodes(roots)]
    contents = {
        id(value): copy.copy(value)
        for _, _, before in watched
        for value in before.values()
        if isinstance(value, _CONTAINERS)
    }
    changed = []
    try:
        yield
    finally:
        for name, node, before in watched:
            after = _attributes(node)
            for key in {**before, **after}:
                old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
                if not _same(contents.get(id(old), old), new):
                    changed.append(join(name, key))
                    _undo(node, key, old, contents.get(id(old)))
    if changed:
        raise Error(
            f"the model changes the Python attribute {changed[0]!r} while it runs, which a compiled plan "
            "would do only once. Keep the value in an nnx.Variable, or pass it through carry=."
        )


def _nodes(roots: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for prefix, root in roots:
        if flax_nodes.is_nnx(root):
            yield from ((join(prefix, *path[1:]), node) for path, node in flax_nodes.nnx_nodes([root]))
        elif _is_plain_object(root):
            yield prefix, root


def _is_plain_object(node: Any) -> bool:
    return (
        hasattr(node, "__dict__")
        and jax.tree.structure(node) == jax.tree.structure(0)
        and not isinstance(node, types.FunctionType | types.ModuleType | type)
        and not flax_nodes.is_linen(node)
        and not hasattr(node, "flatten_state")
        and type(node).__module__.partition(".")[0] not in ("jax", "jaxlib", "flax")
    )


def _attributes(node: Any) -> dict[str, Any]:
    """What a plan cannot track. In an NNX object, whatever holds arrays is tracked as leaves."""
    if not flax_nodes.is_nnx(node):
        return dict(vars(node))
    return {
        key: value
        for key, value in vars(node).items()
        if not (str(key).startswith("_pytree__") or _holds_leaves(node, key, value))
    }


def _holds_leaves(node: Any, key: str, value: Any) -> bool:
    if is_tensor(value) or flax_nodes.is_nnx(value):
        return True
    return bool(vars(node).get("_pytree__nodes", {}).get(key, False))


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and type(old) is type(new):
        return len(old) == len(new) and all(map(_same, old, new))
    simple = isinstance(old, bool | int | float | str | set) and type(old) is type(new)
    return old is new or (simple and old == new)


def _undo(node: Any, key: str, old: Any, contents: Any) -> None:
    if old is _ABSENT:
        del vars(node)[key]
        return
    vars(node)[key] = old
    if contents is not None:
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(contents)
