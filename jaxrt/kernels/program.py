"""Links a graph of kernel calls into one program over planned memory. csrc/engine/program.h runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrt.kernels.machine.arena import allocate
from jaxrt.kernels.machine.views import Buffer
from jaxrt.native.words import WordWriter, dtype_code

LINE = 64
"""Bytes in a cache line, to which every buffer is aligned."""


class Address(NamedTuple):
    space: int
    offset: int


@dataclass(eq=False)
class Slab:
    """The bytes of an array. Until it is linked, a temporary has no `address`."""

    nbytes: int
    address: Address | None = None


class Held(NamedTuple):
    """An array as a kernel sees it."""

    storage: Slab
    shape: tuple[int, ...]
    dtype: Any


class KernelCall(NamedTuple):
    kernel: str
    inputs: Sequence[Held]
    outputs: Sequence[Held]
    attributes: Mapping[str, Any]


def copy(source: Slab, target: Slab) -> KernelCall:
    ends = [Held(storage, (source.nbytes,), np.dtype(np.uint8)) for storage in (source, target)]
    return KernelCall("copy", ends[:1], ends[1:], {})


def plan_arena(calls: Sequence[KernelCall], start: Address) -> int:
    """Gives each temporary an address from `start` on, and returns the offset at which they end."""
    blocks: dict[Slab, Buffer] = {}
    touched = [
        [
            blocks.setdefault(x.storage, Buffer(-(-x.storage.nbytes // 4)))
            for x in (*call.inputs, *call.outputs)
            if x.storage.address is None
        ]
        for call in calls
    ]
    offsets, words = allocate([(buffers, 0) for buffers in touched], placed=())
    for storage, block in blocks.items():
        storage.address = Address(start.space, start.offset + 4 * offsets[block])
    return start.offset + 4 * words


def encode(calls: Sequence[KernelCall], spaces: Sequence[tuple[int, bool]]) -> NDArray[np.int64]:
    """`spaces` has the bytes of each, and whether it may be written."""
    writer = WordWriter().add(len(spaces), *(number for space in spaces for number in space), len(calls))
    for kernel, inputs, outputs, attributes in calls:
        writer.text(kernel).add(len(inputs), len(outputs))
        for storage, shape, dtype in (*inputs, *outputs):
            assert storage.address is not None
            writer.add(*storage.address, dtype_code(dtype), len(shape), *shape)
        writer.add(len(attributes))
        for name, value in attributes.items():
            array = np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else np.asarray(value)
            writer.text(name).add(dtype_code(array.dtype), array.size).raw(array.tobytes())
    return writer.words()
