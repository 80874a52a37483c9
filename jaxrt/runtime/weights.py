"""A plan's weights: one copy for all of its sessions and programs."""

import functools
import hashlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrt.optimize import Recipe
from jaxrt.runtime.placement import Placement, to_host


class Weights(Mapping[str, jax.Array]):
    """The weights as the model has them, and those that the optimizer derives from them."""

    def __init__(self, arrays: Mapping[str, jax.Array], placement: Placement) -> None:
        self._arrays, self._placement = dict(arrays), placement
        # A derived weight lasts as long as some program uses it.
        self._derived: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self.structs = {name: placement.struct(array, array.sharding) for name, array in arrays.items()}

    def __getitem__(self, name: str) -> jax.Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.structs)

    def __len__(self) -> int:
        return len(self.structs)

    def __contains__(self, name: object) -> bool:
        return name in self.structs

    def derive(self, name: str, recipes: Mapping[str, Recipe]) -> jax.Array:
        """One of the model's weights, or the result of its recipe."""
        if name not in recipes:
            return self[name]
        with self._lock:
            if (array := self._derived.get(name)) is None:
                array = recipes[name].make(
                    *(self.derive(source, recipes) for source in recipes[name].sources)
                )
                sharding = self._placement.sharding(getattr(array, "sharding", None))
                array = self._derived[name] = jax.device_put(array, sharding)
        result: jax.Array = array
        return result

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the names, types and bits of the weights, wherever they are placed."""
        digest = hashlib.sha256()
        for name in sorted(self):
            data = to_host(self[name])
            digest.update(f"{name}\0{data.dtype.name}\0{data.shape}\0".encode())
            digest.update(data.ravel().view("uint8").data)
        return f"sha256:{digest.hexdigest()}"
