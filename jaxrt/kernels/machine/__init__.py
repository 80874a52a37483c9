"""A kernel that runs a whole list of small operations in one call."""

from jaxrt.kernels.machine.arena import ALIGNMENT, aligned
from jaxrt.kernels.machine.assemble import Bytecode, Instruction, assemble
from jaxrt.kernels.machine.views import Buffer, View
from jaxrt.kernels.machine.words import NARROW, WIDE, Words, kind_of

__all__ = [
    "ALIGNMENT",
    "NARROW",
    "WIDE",
    "Buffer",
    "Bytecode",
    "Instruction",
    "View",
    "Words",
    "aligned",
    "assemble",
    "kind_of",
]
