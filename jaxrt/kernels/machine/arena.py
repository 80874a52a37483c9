"""Fits the temporary buffers of a program into as little memory as their lifetimes allow."""

from bisect import insort
from collections.abc import Container, Sequence

from jaxrt.kernels.machine.views import Buffer

ALIGNMENT = 16
"""Words of 32 bits in a cache line, and in the widest vector."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(
    steps: Sequence[tuple[Sequence[Buffer], int]], placed: Container[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer that is not yet `placed`, and the size of the whole.

    A step is the buffers that it touches, and how many of the steps that follow it repeats.
    """
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for buffer, (first, last) in _lifetimes(steps).items():
        if buffer in placed:
            continue
        live = [block for block in live if block[2] >= first]
        size, offset = aligned(buffer.size), 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        insort(live, (offset, offset + size, last))
        offsets[buffer] = offset
        total = max(total, offset + size)
    return offsets, total


def _lifetimes(steps: Sequence[tuple[Sequence[Buffer], int]]) -> dict[Buffer, tuple[int, int]]:
    """The first and last step that needs each buffer, in order of the first."""
    loops = [(position, position + body) for position, (_, body) in enumerate(steps) if body]
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, (buffers, _) in enumerate(steps):
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (position,))[0], position
    for buffer, (first, last) in lifetimes.items():
        # Unless each round makes it anew, what a loop touches is needed for the whole loop.
        for start, end in loops:
            if first <= end and last >= start and not start < first <= last <= end:
                first, last = min(first, start), max(last, end)
        lifetimes[buffer] = first, last
    return dict(sorted(lifetimes.items(), key=lambda item: item[1]))
