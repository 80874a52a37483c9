"""Where a plan's arrays live: on one device, or over a mesh."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from jaxrt.errors import Error, InputError
from jaxrt.tensor import Signature


@dataclass(frozen=True)
class Placement:
    """`whole` is the sharding of an array that is not split: the one device, or replication."""

    whole: Any
    mesh: Mesh | None = None

    @classmethod
    def of(cls, device: Any = None, mesh: Mesh | None = None) -> "Placement":
        if mesh is None:
            return cls(SingleDeviceSharding(find_device(device)))
        if device is not None:
            raise Error("pass device= or mesh=, not both: a mesh names its own devices.")
        if not isinstance(mesh, Mesh):
            raise Error(f"mesh must be a jax.sharding.Mesh, and not a {type(mesh).__name__}.")
        return cls(NamedSharding(mesh, PartitionSpec()), mesh)

    @property
    def platform(self) -> str:
        return str(next(iter(self.whole.device_set)).platform)

    def sharding(self, own: Any, declared: PartitionSpec | None = None) -> Any:
        """Where something goes that has the sharding `own`, or else declares a partition."""
        spec = own.spec if isinstance(own, NamedSharding) and any(own.spec) else declared
        return self.whole if self.mesh is None or not spec else NamedSharding(self.mesh, spec)

    def put(self, array: Any, sharding: Any = None) -> jax.Array:
        """`array` on the devices. A JAX array that is there already is shared; NumPy data is copied."""
        sharding = sharding or self.whole
        if not isinstance(array, jax.Array):
            host = np.array(array, jax.dtypes.canonicalize_dtype(np.asarray(array).dtype))
        elif array.sharding == sharding:
            return array
        elif sharding.is_fully_addressable or not array.is_fully_addressable:
            placed: jax.Array = jax.device_put(array, sharding)
            return placed
        elif is_key(array):
            return wrap_key(self.put(jax.random.key_data(array), sharding), array.dtype)
        else:
            host = np.asarray(array)
        if sharding.is_fully_addressable:
            placed = jax.device_put(host, sharding)
            return placed
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

    def struct(self, like: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding or self.whole)

    def inputs(
        self, signature: Signature, sizes: Mapping[str, int], *, traced: bool = False
    ) -> list[jax.ShapeDtypeStruct]:
        """The inputs at `sizes`, each with its sharding; if `traced`, only where that is part of a type."""
        structs = []
        for spec, place in zip(signature.specs, signature.places, strict=True):
            struct, sharding = spec.at(sizes), self.sharding(spec.sharding)
            try:
                sharding.shard_shape(struct.shape)
            except ValueError:
                raise InputError(
                    f"{place} has shape {struct.shape}, which {sharding.spec} cannot split evenly over the "
                    f"mesh {dict(sharding.mesh.shape)}. Pad it, or choose a size that divides."
                ) from None
            typed = self.mesh is not None and bool(self.mesh.explicit_axes)
            structs.append(self.struct(struct, sharding) if typed or not traced else struct)
        return structs

    def constrain(self, array: Any, sharding: Any) -> Any:
        """Inside a program, keeps a result on `sharding`."""
        if self.mesh is None:
            return array
        if self.mesh.explicit_axes:
            return jax.reshard(array, sharding)
        return jax.lax.with_sharding_constraint(array, sharding)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """While it is open, a bare `PartitionSpec` in a traced model refers to this mesh."""
        if self.mesh is None:
            return contextlib.nullcontext()
        scope: contextlib.AbstractContextManager[Any] = jax.sharding.use_abstract_mesh(
            self.mesh.abstract_mesh
        )
        return scope


def find_device(device: Any) -> Any:
    """The device that `"cpu"`, `"gpu"`, `"tpu"`, `"gpu:1"`, a `jax.Device` or `None` stands for."""
    if device is None:
        device = jax.config.values["jax_default_device"] or jax.local_devices()[0]
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device).partition(":")
    try:
        return jax.local_devices(backend=platform or "none")[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        found = ", ".join(f"{d.platform}:{i}" for i, d in enumerate(jax.local_devices()))
        raise Error(
            f"there is no device {device!r}; JAX has {found}. "
            "A GPU needs jaxrt's `cuda` extra, and a TPU its `tpu` extra."
        ) from None


def mesh_of(arrays: Iterable[Any]) -> Mesh | None:
    """The mesh of the first array that spans several devices."""
    for array in arrays:
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) and sharding.mesh.size > 1:
            return sharding.mesh
    return None


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def wrap_key(data: Any, dtype: Any) -> jax.Array:
    """Typed keys of `dtype` from their uint32 data."""
    impls = []
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype))
    keys: jax.Array = jax.random.wrap_key_data(data, impl=impls[0])
    return keys


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """The whole of an array as NumPy data; for keys, their uint32 data."""
    if is_key(array):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
