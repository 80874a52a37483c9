"""`save`."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrt.errors import CheckpointError
from jaxrt.formats import write_checkpoint
from jaxrt.record import is_tensor
from jaxrt.tensor import RawTensor, SrcDtype
from jaxrt.tensor.memory import aligned_bytes
from jaxrt.weights import casts
from jaxrt.weights.layers import Leaf
from jaxrt.weights.layouts import Layout, Layouts
from jaxrt.weights.model import Model, describe, is_key
from jaxrt.weights.rules import Array
from jaxrt.weights.scopes import Tensor
from jaxrt.weights.sources import Replacements, renamed
from jaxrt.weights.torch_names import Exporter
from jaxrt.weights.walk import Index


def save(
    path: str | os.PathLike[str],
    model: Any,
    *,
    layout: Layout = "flax",
    rename: Replacements | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model or any pytree. A save that fails leaves what was at `path`.

    Args:
        path: its suffix gives the format: `.safetensors`, `.npz` or `.gguf`. Any other is an Orbax folder.
        model: an NNX module, Linen variables, a bound Linen module or any pytree.
        layout: `"flax"` writes the leaves as they are. `"torch"` writes the state dict of the PyTorch
            twin, without random streams. A mapping from a regex to a layout, or to a function of the
            leaf's array, gives exceptions to `"torch"`.
        rename: a mapping from a regex to its replacement, applied in order to the names to be written.
        metadata: text to store beside the tensors.
    """
    layouts, described = Layouts.parse(layout, "torch"), describe(model)
    leaves = described.leaves.values()
    if abstract := [leaf.name for leaf in leaves if isinstance(leaf.value, jax.ShapeDtypeStruct)]:
        raise CheckpointError(
            f"cannot save {path}: {abstract[0]!r} is abstract. Build or load the model first."
        )
    scalars = {leaf.name: leaf.value for leaf in leaves if not is_tensor(leaf.value)}
    framework = "torch" if layouts.default == "torch" else "flax"
    if framework == "torch":
        tensors = _for_torch(described, layouts)
    else:
        tensors = {
            leaf.name: RawTensor.from_array(leaf.name, leaf.value) for leaf in leaves if is_tensor(leaf.value)
        }
    names = renamed([*tensors, *scalars], rename or {})
    write_checkpoint(
        path,
        {names[name]: raw for name, raw in tensors.items()},
        scalars={names[name]: value for name, value in scalars.items()},
        metadata=metadata,
        framework=framework,
    )


def _for_torch(model: Model, layouts: Layouts) -> dict[str, RawTensor]:
    tensors = Exporter(model.root, layouts, _slice).tensors(model.root)
    return {name: _raw(name, tensor) for name, tensor in tensors.items()}


def _slice(leaf: Leaf, index: Index) -> Tensor:
    def read() -> Array:
        value = jax.random.key_data(leaf.value) if is_key(leaf.value) else leaf.value
        return np.asarray(value)[(*index, ...)]

    return Tensor((leaf.name,), leaf.shape[len(index) :], leaf.dtype, read)


def _raw(name: str, tensor: Tensor) -> RawTensor:
    dtype = SrcDtype.of(tensor.dtype)

    def read() -> Array:
        out = aligned_bytes(dtype.nbytes(tensor.shape)).view(dtype.numpy).reshape(tensor.shape)
        casts.write_array(tensor.read(), out)
        return out

    return RawTensor(name, tensor.shape, dtype, read)
