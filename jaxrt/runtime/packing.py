"""Packs small leaves into one buffer for each dtype, since every buffer that crosses a call costs time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, evaluate, trace
from jaxrt.runtime.placement import Placement, is_key, to_host, wrap_key

SMALL = 16 * 1024
"""Up to this many bytes, copying a leaf in and out of a buffer costs less than passing it alone."""

Buffers = tuple[jax.Array, ...]


@dataclass(frozen=True)
class _Slot:
    name: str
    start: int
    stop: int
    shape: tuple[int, ...]
    """The shape of the stored data, which for keys is their uint32 data."""


class Layout:
    """Which buffer holds each leaf. A large or sharded leaf is a buffer by itself."""

    def __init__(self, leaves: Mapping[str, jax.ShapeDtypeStruct], placement: Placement) -> None:
        self.leaves, self.placement = dict(leaves), placement
        groups: dict[Any, list[_Slot]] = {}
        large = []
        for name, leaf in leaves.items():
            data = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            size = math.prod(data.shape)
            if size * data.dtype.itemsize > SMALL or not leaf.sharding.is_fully_replicated:
                large.append(name)
            else:
                slots = groups.setdefault(data.dtype, [])
                start = slots[-1].stop if slots else 0
                slots.append(_Slot(name, start, start + size, data.shape))
        self._groups = list(groups.values())
        self._large = large
        packed = (jax.ShapeDtypeStruct((slots[-1].stop,), dtype) for dtype, slots in groups.items())
        self.buffers = {
            **{f"[{struct.dtype}]": placement.struct(struct) for struct in packed},
            **{name: leaves[name] for name in large},
        }
        """The shape, dtype and sharding of each buffer, in order: packed ones first."""
        self.first_large = len(groups)

    def pack(self, leaves: Mapping[str, Any]) -> Buffers:
        """Buffers that hold `leaves`. A large JAX array is shared, not copied."""
        put = self.placement.put
        packed = (np.concatenate([to_host(leaves[s.name]).ravel() for s in slots]) for slots in self._groups)
        return (*map(put, packed), *(put(leaves[name], self.leaves[name].sharding) for name in self._large))

    def unpack(self, buffers: Buffers) -> dict[str, jax.Array]:
        """The leaves in `buffers`. The large ones are the buffers themselves."""
        # Sliced on the host, where it needs no compiling.
        leaves = dict(zip(self._large, buffers[self.first_large :], strict=True))
        for slots, buffer in zip(self._groups, buffers, strict=False):
            host = np.asarray(buffer)
            for slot in slots:
                data = self.placement.put(host[slot.start : slot.stop].reshape(slot.shape))
                leaves[slot.name] = self._typed(slot.name, data)
        return {name: leaves[name] for name in self.leaves}

    def split(self, buffers: Sequence[Any]) -> dict[str, Any]:
        """Like `unpack`, inside a program."""
        leaves = dict(zip(self._large, buffers[self.first_large :], strict=True))
        for slots, buffer in zip(self._groups, buffers, strict=False):
            for slot in slots:
                data = lax.slice(buffer, (slot.start,), (slot.stop,)).reshape(slot.shape)
                leaves[slot.name] = self._typed(slot.name, data)
        return leaves

    def join(self, leaves: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
        """The buffers that change when `updates` replace some of `leaves`, inside a program."""

        def data(name: str) -> Any:
            leaf = jnp.asarray(updates.get(name, leaves[name]))
            return (jax.random.key_data(leaf) if is_key(leaf) else leaf).ravel()

        changed = {
            buffer: lax.concatenate([data(slot.name) for slot in slots], 0)
            for buffer, slots in zip(self.buffers, self._groups, strict=False)
            if any(slot.name in updates for slot in slots)
        }
        return changed | {name: updates[name] for name in self._large if name in updates}

    def _typed(self, name: str, data: Any) -> Any:
        return wrap_key(data, self.leaves[name].dtype) if is_key(self.leaves[name]) else data


def with_packed_state(graph: Graph, layout: Layout) -> Graph:
    """The same graph, with the buffers of `layout` as its state."""

    def step(weights: dict[str, Any], buffers: dict[str, Any], inputs: list[Any]) -> Any:
        leaves = layout.split(list(buffers.values()))
        updates, outputs = evaluate(graph, weights, leaves, inputs)
        return layout.join(leaves, updates), outputs

    return trace(step, graph.weights, layout.buffers, graph.inputs, flat=False)
