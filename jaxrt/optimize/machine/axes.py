"""Turns a loop over many axes into instructions, each of which loops over four."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxrt.kernels.machine import View


class Axis(NamedTuple):
    """One loop that several views share, with the stride of each."""

    size: int
    strides: tuple[int, ...]


def merged(views: Sequence[View], axes: Iterable[int]) -> list[Axis]:
    """The fewest loops that visit `axes`, the outermost first, of views that have one shape."""
    loops: list[Axis] = []
    for axis in axes:
        size, strides = views[0].shape[axis], tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if loops and loops[-1].strides == tuple(stride * size for stride in strides):
            size *= loops.pop().size
        loops.append(Axis(size, strides))
    return loops


def with_loops(views: Sequence[View], loops: Sequence[Axis]) -> list[View]:
    """The views with one axis for each of the loops."""
    shape = tuple(axis.size for axis in loops)
    return [
        view._replace(shape=shape, strides=tuple(axis.strides[n] for axis in loops))
        for n, view in enumerate(views)
    ]


def take_longest(loops: list[Axis], among: Iterable[Axis] | None = None) -> Axis | None:
    """Removes the longest of `loops`, or the longest `among` them, and returns it."""
    longest = max(reversed(loops) if among is None else among, key=lambda axis: axis.size, default=None)
    if longest is not None:
        loops.remove(longest)
    return longest


def tiles(
    views: Sequence[View], outer: Sequence[Axis], inner: Sequence[Axis | None]
) -> Iterator[tuple[View, ...]]:
    """For each index of the `outer` loops, the views with only the four `inner` ones. `None` runs once."""
    loops = [axis or Axis(1, (0,) * len(views)) for axis in inner]
    shape = tuple(axis.size for axis in loops)
    strides = list(zip(*(axis.strides for axis in loops), strict=True))
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        moves = list(zip(index, outer, strict=True))
        yield tuple(
            View(view.buffer, view.offset + sum(i * axis.strides[n] for i, axis in moves), shape, strides[n])
            for n, view in enumerate(views)
        )
