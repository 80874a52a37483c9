"""Pytree structures and dtypes as JSON, so that an artifact needs no class of the model's."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.errors import CheckpointError, Error
from jaxrt.tensor import Signature
from jaxrt.tensor.keys import is_key


def encode_structure(structure: Any, *, records: bool) -> Any:
    """A named tuple comes back as one of another class. With `records`, so does any node with named fields.

    Inputs cannot be such nodes, since the program would ignore the fields that are not arrays.
    """

    def encode(node: Any) -> Any:
        if node is None or type(node) is int:
            return node
        if type(node) in (tuple, list):
            return {type(node).__name__: [encode(child) for child in node]}
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if type(node) is dict and all(isinstance(key, str | int) for key in node):
            return {"dict": [[path[0].key, encode(child)] for path, child in children]}
        names = [getattr(path[0], "name", "") for path, _ in children]
        allowed = records or _is_named_tuple(node)
        if allowed and all(name.isidentifier() and not name.startswith("_") for name in names):
            return {
                "record": [[name, encode(child)] for name, (_, child) in zip(names, children, strict=True)]
            }
        raise Error(
            f"cannot export a {type(node).__name__} among the {'outputs' if records else 'inputs'}, since "
            "an artifact cannot hold that class. Use tuples, named tuples, lists and dicts."
        )

    return encode(structure.unflatten([0] * structure.num_leaves))


def decode_structure(encoded: Any) -> Any:
    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, children),) = node.items()
        if kind in ("tuple", "list"):
            return (tuple if kind == "tuple" else list)(map(decode, children))
        fields = {key: decode(child) for key, child in children}
        return fields if kind == "dict" else namedtuple("Record", fields)(**fields)

    return jax.tree.structure(decode(encoded))


def has_named_tuples(structure: Any) -> bool:
    tree = structure.unflatten([0] * structure.num_leaves)
    return any(map(_is_named_tuple, jax.tree.leaves(tree, is_leaf=_is_named_tuple)))


class StoredSignature(Signature):
    """For a named tuple, whose class is gone, it takes any named tuple or dict with the same fields."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(inputs)
        self._inputs = tuple(inputs)

    def flatten(self, inputs: Sequence[Any]) -> list[Any]:
        return super().flatten(_recast(tuple(inputs), self._inputs))


def _recast(given: Any, like: Any) -> Any:
    """`given` with the named tuples of `like`. What does not fit is left as it is, to be refused."""
    if _is_named_tuple(like):
        fields = given._asdict() if _is_named_tuple(given) else given
        fits = isinstance(fields, dict) and fields.keys() == set(like._fields)
        return like._make(_recast(fields[name], x) for name, x in like._asdict().items()) if fits else given
    if type(given) is not type(like):
        return given
    if isinstance(like, dict):
        return {key: _recast(child, like.get(key)) for key, child in given.items()}
    if isinstance(like, tuple | list) and len(given) == len(like):
        return type(like)(map(_recast, given, like))
    return given


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def encode_dtype(dtype: Any) -> str:
    like = jax.ShapeDtypeStruct((), dtype)
    if not is_key(like):
        return str(dtype)
    impls = []
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), like)
    return f"key:{impls[0]}"


def decode_dtype(name: str) -> Any:
    if name.startswith("key:"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=name.removeprefix("key:"))).dtype
    dtype = jnp.dtype(name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise CheckpointError(
            f"this exported plan computes in {name}, which JAX would narrow. Turn on jax_enable_x64."
        )
    return dtype
