"""Gives each buffer an address, and encodes instructions as csrc/machine/program.h reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrt.kernels.loader import call
from jaxrt.kernels.machine.arena import ALIGNMENT, aligned, allocate
from jaxrt.kernels.machine.views import Buffer, View
from jaxrt.kernels.machine.words import NARROW, Words

_SERIAL = ("shuffle", "order", "pick")
"""These take one word at a time, so they gain nothing from whole vectors."""


class Instruction(NamedTuple):
    """One step of the machine. csrc/machine/opcodes.h lists the opcodes.

    The operands all have the shape `(taps, depth, rows, columns)`, and the first is written. A
    `repeat`, a `while` or a `when` runs the next `body` instructions.
    """

    opcode: str
    operands: tuple[View, ...]
    body: int = 0


@dataclass(frozen=True, eq=False)
class Bytecode:
    """Instructions in the form that the kernel takes. It checks them when XLA loads the call."""

    family: str
    opcodes: str
    code: NDArray[np.int32]
    constants: NDArray[Any]
    inputs: NDArray[np.int32]
    outputs: NDArray[np.int32]
    arena: int

    def run(self, results: Sequence[jax.ShapeDtypeStruct], *arguments: Any) -> list[jax.Array]:
        """Calls the kernel, on arrays of its words. Under `jax.vmap` it runs once for each lane."""
        attributes = {name: value for name, value in vars(self).items() if name != "family"}
        return list(
            call(self.family, "run", list(results), *arguments, vmap_method="expand_dims", **attributes)
        )


def assemble(
    instructions: Sequence[Instruction],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    parts: Mapping[Buffer, tuple[Buffer, int]],
    words: Words = NARROW,
) -> Bytecode:
    """`parts` places buffers inside inputs, each at an offset. What has no other place is in the arena."""
    outer = [*inputs, *outputs]
    places = {buffer: (number, 0) for number, buffer in enumerate(outer)}
    places.update((part, (places[whole][0], offset)) for part, (whole, offset) in parts.items())

    used = dict.fromkeys(view.buffer for instruction in instructions for view in instruction.operands)
    tables, end = [], 0
    for buffer in used:
        if buffer.words is not None:
            places[buffer] = len(outer), end
            tables.append(np.resize(buffer.words, aligned(buffer.size)))
            end += tables[-1].size
    constants = np.concatenate([*tables, np.zeros(ALIGNMENT, words.whole)])

    steps = [([view.buffer.root for view in step.operands], step.body) for step in instructions]
    offsets, arena = allocate(steps, placed=places)
    places.update((buffer, (len(outer) + 1, offset)) for buffer, offset in offsets.items())
    # With room to spare at the end of the arena, a whole vector can be read from anywhere in it.
    sizes = [*(buffer.size for buffer in outer), constants.size, arena + ALIGNMENT]

    opcodes: dict[str, int] = {}
    code: list[int] = []
    for opcode, operands, body in instructions:
        out, *others = operands
        shape = out.shape
        if opcode == "seek":
            shape = (*shape[:3], shape[3] + (ALIGNMENT if others[0].buffer in offsets else 0))
            places[out.buffer] = len(sizes), 0
            sizes.append(shape[3])
        padded = opcode not in _SERIAL and out.buffer in offsets and _can_pad(operands, places, sizes)
        code += opcodes.setdefault(opcode, len(opcodes)), body, padded, *shape
        for view in operands:
            number, offset = places[view.buffer]
            code += number, offset + view.offset, *view.strides

    return Bytecode(
        family=words.family,
        opcodes=" ".join(opcodes),
        code=np.array(code, np.int32),
        constants=constants,
        inputs=np.array(sizes[: len(inputs)], np.int32),
        outputs=np.array(sizes[len(inputs) : len(outer)], np.int32),
        arena=arena + ALIGNMENT,
    )


def _can_pad(operands: Sequence[View], places: Mapping[Buffer, tuple[int, int]], sizes: list[int]) -> bool:
    """Whether the columns can be rounded up to whole vectors, with junk written only to padding."""
    out = operands[0]
    columns = out.shape[3]
    spare = aligned(columns) - columns
    if not spare or out.strides[3] != 1 or columns != out.buffer.size:
        return False
    for view in operands[1:]:
        number, offset = places[view.buffer]
        if offset + view.span[1] + spare * view.strides[3] > sizes[number]:
            return False
    return True
