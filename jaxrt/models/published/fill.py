"""Builds a model straight from a checkpoint, with no random initialization."""

import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrt.errors import CheckpointError
from jaxrt.formats import Checkpoint
from jaxrt.graph.collector import collector_paused
from jaxrt.models.published.names import Names
from jaxrt.runtime.shelf.seal import seal
from jaxrt.runtime.shelf.store import kept
from jaxrt.tensor import RawTensor
from jaxrt.weights import load
from jaxrt.weights.rules import TORCH_NAMES

M = TypeVar("M", bound=nnx.Module)


@collector_paused()
def fill(build: Callable[..., M], checkpoint: Checkpoint, names: Names, param_dtype: Any = None) -> M:
    """`build(rngs=...)` with the checkpoint's values, in `param_dtype` or else each in its file's dtype."""
    name = seal(lambda: build)
    model = kept(("model", name), lambda: abstract(build)) if name else abstract(build)
    tensors = _renamed(checkpoint, names)
    if "head.weight" in tensors and "embed.weight" in tensors and not hasattr(model, "head"):
        _check_tied(tensors.pop("head.weight"), tensors["embed.weight"], checkpoint.source)
    elif "head.weight" in tensors and hasattr(model, "embed") and not hasattr(model, "head"):
        tensors["embed.weight"] = tensors.pop("head.weight")
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        dtype = param_dtype or _stored_dtype(tensors, ".".join(map(str, path)))
        variable.set_value(jax.ShapeDtypeStruct(variable.get_value().shape, dtype))
    return load(checkpoint, model, prefix="", rename=lambda _: tensors, layout=names.layout)


def abstract(build: Callable[..., M]) -> M:
    """`build(rngs=...)` with shapes for values."""

    def with_one_key() -> M:
        # Tracing the counter of a real `nnx.Rngs`, once for each leaf, takes longer than reading the weights.
        key = jax.random.key(0)
        return build(rngs=SimpleNamespace(params=lambda: key))

    return nnx.eval_shape(with_one_key)


def _renamed(checkpoint: Checkpoint, names: Names) -> dict[str, RawTensor]:
    tensors: dict[str, RawTensor] = {}
    for stored, tensor in checkpoint.items():
        if re.search(names.unused, stored):
            continue
        name = stored
        for pattern, replacement in names.rename.items():
            name = re.sub(pattern, replacement, name)
        if name in tensors:
            raise CheckpointError(
                f"{checkpoint.source} has two tensors for {name}: {tensors[name].name} and {stored}."
            )
        tensors[name] = names.adapt(stored, tensor)
    return tensors


def _stored_dtype(tensors: Mapping[str, RawTensor], leaf: str) -> Any:
    """A 16-bit float stays as it is. Anything else, quantized blocks too, is held in float32."""
    layer, _, key = leaf.rpartition(".")
    tensor = tensors.get(f"{layer}.{TORCH_NAMES.get(key, key)}") or tensors.get(leaf)
    return tensor.dtype.numpy if tensor and tensor.dtype.value in ("bfloat16", "float16") else jnp.float32


def _check_tied(head: RawTensor, embedding: RawTensor, source: str) -> None:
    if head.shape != embedding.shape or not np.array_equal(head.numpy(), embedding.numpy()):
        raise CheckpointError(
            f"the config of {source} ties the head to the embedding, but {head.name} and {embedding.name} "
            "differ. If the head was trained apart, set tie_word_embeddings to false."
        )
