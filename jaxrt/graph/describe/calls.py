"""Recovers, from their tracebacks, which operations one call of a function made, or one round of a loop."""

import dis
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from jaxrt.graph.ir import Operation
from jaxrt.graph.source import is_trace


@dataclass(frozen=True, eq=False)
class Invocation:
    """One call of `code`, or one round of a loop if that is `None`."""

    code: CodeType | None


class _Frame(NamedTuple):
    code: CodeType
    offset: int

    @property
    def loop(self) -> range | None:
        """The outermost loop around the instruction."""
        return next((loop for loop in _loops(self.code) if self.offset in loop), None)


def scopes(operations: Iterable[Operation]) -> Iterator[list[Invocation]]:
    """For each operation, in the order in which they were traced, what was running, the outermost first."""
    running: list[Invocation | None] = []  # Two for each frame: its call, and its round if it is in a loop.
    before: list[_Frame] = []
    last: tuple[Any, ...] = ()
    for operation in operations:
        places = operation.origin[::-1]
        parts = [_frames(place) for place in places]
        frames = [frame for part in parts for frame in part]
        # Within one equation, such as a call of `jit`, the code that made it has not moved.
        kept = _still_running(before, frames, still=sum(map(len, parts[: _shared(last, places)])))
        new = [
            x for f in frames[kept // 2 :] for x in (Invocation(f.code), Invocation(None) if f.loop else None)
        ]
        running[kept:] = new[kept % 2 :]
        before, last = frames, places
        yield list(filter(None, running))


def _still_running(before: list[_Frame], after: list[_Frame], still: int) -> int:
    """How many calls and rounds last from one operation to the next."""
    depth, deepest = _shared(before, after), min(len(before), len(after))
    if depth < deepest:
        old, new = before[depth], after[depth]
        if old.code is not new.code:
            return 2 * depth
        if old.offset < new.offset:
            return 2 * depth + 1 + (old.loop == new.loop)
    # The code has gone back, so some loop has come round: most likely the innermost.
    for outer in reversed(range(still, min(depth + 1, deepest))):
        if after[outer].loop and after[outer].loop == before[outer].loop:
            return 2 * outer + 1
    return 2 * depth


def _shared(a: Iterable[Any], b: Iterable[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def _frames(place: Any) -> list[_Frame]:
    frames = map(_Frame, *place.traceback.raw_frames()) if place.traceback else ()
    return list(takewhile(lambda frame: not is_trace(frame.code.co_name), frames))[::-1]


@functools.lru_cache(4096)
def _loops(code: CodeType) -> list[range]:
    """The offsets that each backward jump spans, the longest first."""
    jumps = (x for x in dis.get_instructions(code) if x.opcode in dis.hasjrel and x.argval < x.offset)
    return sorted((range(jump.argval, jump.offset + 1) for jump in jumps), key=len, reverse=True)
