"""Pytree structures and dtypes as JSON, so that an artifact needs no class of the model's."""

from collections import namedtuple
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.errors import CheckpointError, Error
from jaxrt.tensor.keys import is_key


def encode_structure(structure: Any, *, records: bool) -> Any:
    """With `records`, a node with named fields is allowed, and comes back as a named tuple."""

    def encode(node: Any) -> Any:
        if node is None or type(node) is int:
            return node
        if type(node) in (tuple, list):
            return {type(node).__name__: [encode(child) for child in node]}
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if type(node) is dict and all(isinstance(key, str | int) for key in node):
            return {"dict": [[path[0].key, encode(child)] for path, child in children]}
        names = [getattr(path[0], "name", "") for path, _ in children]
        if records and all(name.isidentifier() and not name.startswith("_") for name in names):
            return {
                "record": [[name, encode(child)] for name, (_, child) in zip(names, children, strict=True)]
            }
        raise Error(
            f"cannot export a {type(node).__name__} among the {'outputs' if records else 'inputs'}, since "
            "an artifact cannot hold that class. Use tuples, lists and dicts."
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
