"""What an idiom finds, if it may be rewritten only where its sizes follow the length."""

from collections.abc import Callable
from typing import NamedTuple

from jaxrt.graph import Editor, Operation


class Spot(NamedTuple):
    """`rewrite` is for when at least `needs` of the `sizes` follow the length."""

    operation: Operation
    sizes: tuple[int, ...]
    needs: int
    rewrite: Callable[[Editor], None]
