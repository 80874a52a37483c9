"""Packs small leaves into few buffers, since every buffer that crosses a call costs time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, evaluate, trace
from jaxrt.runtime.placement import Placement, fetched, is_split, to_host
from jaxrt.tensor.keys import is_key, unwrap_key, wrap_key

SMALL = 16 * 1024
"""Up to this many bytes, copying a leaf in and out of a buffer costs less than passing it alone."""

_WORDS = (np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.float32))
"""These share one buffer, of the first, which no device rounds. Any other dtype has its own."""

_LINE = 64
"""Bytes in a cache line."""

Buffers = tuple[jax.Array, ...]


@dataclass(frozen=True)
class _Slot:
    name: str
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: Any
    """The shape and dtype are those of the leaf's data, which for keys is uint32."""


class Packing:
    """Which buffer holds each leaf. A large or sharded leaf is a buffer by itself."""

    def __init__(
        self, leaves: Mapping[str, jax.ShapeDtypeStruct], placement: Placement, small: int = SMALL
    ) -> None:
        self.leaves, self.placement = dict(leaves), placement
        groups: dict[Any, list[_Slot]] = {}
        packable, large = {}, []
        for name, leaf in leaves.items():
            data = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            if nbytes(data) > small or is_split(leaf.sharding):
                large.append(name)
            else:
                packable[name] = data
        # Leaves that fill whole cache lines go first, and so stay aligned.
        for name, data in sorted(packable.items(), key=lambda item: nbytes(item[1]) % _LINE > 0):
            slots = groups.setdefault(_holder(data.dtype), [])
            start = slots[-1].stop if slots else 0
            slots.append(_Slot(name, start, start + math.prod(data.shape), data.shape, data.dtype))
        self._groups = list(groups.values())
        self._large = large
        packed = (jax.ShapeDtypeStruct((slots[-1].stop,), dtype) for dtype, slots in groups.items())
        self.buffers = {
            **{f"[{struct.dtype}]": placement.struct(struct) for struct in packed},
            **{name: leaves[name] for name in large},
        }
        """The shape, dtype and sharding of each buffer, in order: packed ones first."""
        self.first_large = len(groups)

    @classmethod
    def of(cls, arrays: Mapping[str, jax.Array], placement: Placement) -> "Packing":
        """For arrays that are on the devices already."""
        return cls({name: placement.struct(x, x.sharding) for name, x in arrays.items()}, placement)

    def places(self) -> dict[str, tuple[int, int]]:
        """For each leaf, the index of its buffer, and the byte at which it starts there."""
        slots = ((index, slot) for index, group in enumerate(self._groups) for slot in group)
        packed = {slot.name: (index, slot.start * slot.dtype.itemsize) for index, slot in slots}
        return packed | {name: (index, 0) for index, name in enumerate(self._large, self.first_large)}

    def pack(self, leaves: Mapping[str, Any]) -> Buffers:
        """Buffers that hold `leaves`. A large JAX array is shared, not copied."""
        put = self.placement.put

        def data(slot: _Slot) -> Any:
            return np.asarray(to_host(leaves[slot.name]), slot.dtype).ravel().view(_holder(slot.dtype))

        packed = (np.concatenate(list(map(data, slots))) for slots in self._groups)
        return (*map(put, packed), *(put(leaves[name], self.leaves[name].sharding) for name in self._large))

    def unpack(self, buffers: Buffers) -> dict[str, jax.Array]:
        """The leaves in `buffers`. The large ones are the buffers themselves."""
        # Sliced on the host, where it needs no compiling.
        leaves = dict(zip(self._large, buffers[self.first_large :], strict=True))
        for slots, buffer in zip(self._groups, buffers, strict=False):
            host = fetched(buffer)
            for slot in slots:
                data = self.placement.put(host[slot.start : slot.stop].view(slot.dtype).reshape(slot.shape))
                leaves[slot.name] = self._typed(slot.name, data)
        return {name: leaves[name] for name in self.leaves}

    def split(self, buffers: Sequence[Any]) -> dict[str, Any]:
        """Like `unpack`, inside a program."""
        leaves = dict(zip(self._large, buffers[self.first_large :], strict=True))
        for slots, buffer in zip(self._groups, buffers, strict=False):
            for slot in slots:
                data = _bits_as(lax.slice(buffer, (slot.start,), (slot.stop,)), slot.dtype).reshape(
                    slot.shape
                )
                leaves[slot.name] = self._typed(slot.name, data)
        return leaves

    def join(self, leaves: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
        """The buffers that change when `updates` replace some of `leaves`, inside a program."""

        def data(slot: _Slot) -> Any:
            leaf = jnp.asarray(updates.get(slot.name, leaves[slot.name]))
            return _bits_as(unwrap_key(leaf).ravel(), _holder(slot.dtype))

        changed = {
            buffer: lax.concatenate(list(map(data, slots)), 0)
            for buffer, slots in zip(self.buffers, self._groups, strict=False)
            if any(slot.name in updates for slot in slots)
        }
        return changed | {name: updates[name] for name in self._large if name in updates}

    def _typed(self, name: str, data: Any) -> Any:
        return wrap_key(data, self.leaves[name].dtype) if is_key(self.leaves[name]) else data


def _holder(dtype: Any) -> Any:
    return _WORDS[0] if dtype in _WORDS else dtype


def _bits_as(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def nbytes(struct: jax.ShapeDtypeStruct | jax.core.ShapedArray) -> int:
    return int(math.prod(struct.shape) * struct.dtype.itemsize)


def with_packed_state(graph: Graph, packing: Packing) -> Graph:
    """The same graph, with the buffers of `packing` as its state."""

    def step(weights: dict[str, Any], buffers: dict[str, Any], inputs: list[Any]) -> Any:
        leaves = packing.split(list(buffers.values()))
        updates, outputs = evaluate(graph, weights, leaves, inputs)
        return packing.join(leaves, updates), outputs

    return trace(step, graph.weights, packing.buffers, graph.inputs, flat=False)
