"""Strided views of buffers. Slicing, transposing, reversing and broadcasting one moves no data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A run of words, compared by identity.

    A constant has its `words`. A window has the `parent` in which a `seek` instruction places it.
    """

    size: int
    words: NDArray[Any] | None = None
    parent: "Buffer | None" = None

    @property
    def root(self) -> "Buffer":
        return self if self.parent is None else self.parent.root


class View(NamedTuple):
    """The tensor whose element `index` is word `offset + index · strides` of `buffer`."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def over(cls, buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """All of `buffer`, with the axes stored in `order`, the outermost first. Others are broadcast."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride *= shape[axis]
        return cls(buffer, 0, tuple(shape), tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> list[int]:
        """The axes along which the address changes, the one with the longest stride first."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis])
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + 1

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its buffer, in row-major order."""
        flat = self.reshaped([self.buffer.size]) if self.size == self.buffer.size else None
        return flat is not None and (flat.strides == (1,) or self.size == 1)

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        stride = self.strides[axis]
        shape, strides = _put(self.shape, axis, size), _put(self.strides, axis, stride * step)
        return View(self.buffer, self.offset + start * stride, shape, strides)

    def flipped(self, axis: int) -> "View":
        return self.sliced(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def transposed(self, axes: Iterable[int]) -> "View":
        """Axes that are left out are held at index 0."""
        axes = tuple(axes)
        shape, strides = tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes)
        return View(self.buffer, self.offset, shape, strides)

    def broadcast(self, shape: Sequence[int], axes: Iterable[int] | None = None) -> "View":
        """As `lax.broadcast_in_dim`. By default the view's axes are the first of the result."""
        strides = [0] * len(shape)
        for own, axis in enumerate(range(len(self.shape)) if axes is None else axes):
            strides[axis] = self.strides[own] if self.shape[own] > 1 else 0
        return View(self.buffer, self.offset, tuple(shape), tuple(strides))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The same elements in another shape, or `None` if no strides describe that."""
        if not self.size:
            return View.over(self.buffer, shape)
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides = []
        left, stride = 1, 0
        for size in reversed(shape):
            while left % size:
                outer_size, outer_stride = old.pop()
                if left > 1 and outer_stride != left * stride:
                    return None
                left, stride = left * outer_size, stride if left > 1 else outer_stride
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return View(self.buffer, self.offset, tuple(shape), tuple(reversed(strides)))

    def read(self, words: NDArray[Any]) -> NDArray[Any]:
        """The view's elements, given the content of its buffer."""
        steps = [np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return np.asarray(words[self.offset + sum(np.ix_(*steps))])


def _put(items: tuple[int, ...], position: int, item: int) -> tuple[int, ...]:
    return (*items[:position], item, *items[position + 1 :])
