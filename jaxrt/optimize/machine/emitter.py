"""Collects instructions. Rules say what to compute, and the emitter decides where the data lies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from jaxrt.graph import Value
from jaxrt.kernels.machine import Buffer, Instruction, View, Words
from jaxrt.optimize.machine.axes import Axis, merged, take_longest, tiles, with_loops
from jaxrt.optimize.machine.tensors import Chosen, Joined, Operand, Reshaped, join

_NARROWEST_COPY = 4
"""Rows shorter than this are quicker to copy word by word."""


def fresh(shape: Sequence[int], order: Sequence[int] | None = None) -> View:
    """A view of a new buffer. See `View.over` for `order`."""
    size = math.prod(shape if order is None else (shape[axis] for axis in order))
    return View.over(Buffer(size), shape, order)


class Emitter:
    """The instructions so far, and the buffers that can be made from weights at plan time.

    Each of those is a weight, by its name, or a row-major copy of a view of another one. Loops beyond an
    instruction's own become up to `most_unrolled` instructions, and past that a `repeat`.
    """

    def __init__(self, words: Words, most_unrolled: float = math.inf) -> None:
        self.words, self.most_unrolled = words, most_unrolled
        self.overwritten: set[Value] = set()
        """The values that an update changes in place, so that no view of one may be kept."""
        self.instructions: list[Instruction] = []
        self.weights: dict[Buffer, str | View] = {}
        self._constants: dict[bytes, Buffer] = {}
        self._copies: dict[object, View] = {}

    def constant(self, data: Any, dtype: Any = None) -> View:
        words = self.words.of(np.asarray(data, dtype))
        return View.over(
            self._constants.setdefault(words.tobytes(), Buffer(words.size, words)), np.shape(data)
        )

    def weight(self, name: str, shape: Sequence[int]) -> View:
        view = fresh(shape)
        self.weights[view.buffer] = name
        return view

    def is_static(self, view: View) -> bool:
        """Whether a view is known at plan time, so that arranging it is free."""
        return view.buffer.words is not None or view.buffer in self.weights

    def view(self, x: Operand) -> View:
        """`x` in one place."""
        if isinstance(x, View):
            return x
        if x not in self._copies:
            copy = self._copies.get(x.inner) if isinstance(x, Reshaped) else None
            self._copies[x] = (copy and copy.reshaped(x.shape)) or self.write(fresh(x.shape), x)
        return self._copies[x]

    def arranged(self, x: View, order: Sequence[int]) -> View:
        """`x` with its axes stored densely in `order`. The broadcast ones stay broadcast."""
        stored = [axis for axis in order if x.shape[axis] > 1 and x.strides[axis]]
        source = x.transposed(stored)
        if source not in self._copies:
            if source.is_whole:
                copy = source
            elif x.buffer.words is not None:
                copy = self.constant(source.read(x.buffer.words))
            elif x.buffer in self.weights:
                copy = fresh(source.shape)
                self.weights[copy.buffer] = source
            else:
                copy = self.write(fresh(source.shape), source)
            self._copies[source] = copy
        return self._copies[source].broadcast(x.shape, stored)

    def slice(self, x: Operand, axis: int, start: int, size: int, step: int = 1) -> Operand:
        if size == x.shape[axis]:
            return x
        if not isinstance(x, Joined) or x in self._copies or not size:
            return self.view(x).sliced(axis, start, size, step)
        if axis != x.axis:
            return join([self.slice(part, axis, start, size, step) for part in x.parts], x.axis)
        parts = []
        for part in x.parts:
            count = min(size, len(range(start, part.shape[axis], step)))
            if count:
                parts.append(self.slice(part, axis, start, count, step))
            start, size = start + count * step - part.shape[axis], size - count
        return join(parts, axis)

    def transpose(self, x: Operand, axes: Sequence[int]) -> Operand:
        if list(axes) == sorted(axes):
            return x
        if not isinstance(x, Joined) or x in self._copies:
            return self.view(x).transposed(axes)
        return join([self.transpose(part, axes) for part in x.parts], list(axes).index(x.axis))

    def write(self, out: View, x: Operand) -> View:
        """Copies `x` to `out`, which has its shape, and returns `out`."""
        x = x if isinstance(x, View) else self._copies.get(x, x)
        if isinstance(x, Joined):
            start = 0
            for part in x.parts:
                self.write(out.sliced(x.axis, start, part.shape[x.axis]), part)
                start += part.shape[x.axis]
        elif isinstance(x, Chosen):
            for number, option in enumerate(x.options):
                with self.when(x.which, number):
                    self.write(out, option)
        elif isinstance(x, Reshaped):
            inner = out.reshaped(x.inner.shape)
            self.write(inner or out, x.inner if inner else self.view(x))
        elif out.size:
            loops = merged([out, x], out.varying) or [Axis(1, (1, 0))]
            size, (to, source) = loops[-1]
            dense = to == 1 and source in (0, 1) and (size >= _NARROWEST_COPY or len(loops) == 1)
            columns = loops.pop() if dense else take_longest(loops)
            self.emit("copy" if dense else "shuffle", [out, x], loops, columns)
        return out

    def map(self, opcode: str, *inputs: Operand) -> View:
        """Applies an elementwise instruction. Inputs are scalars, or have one rank and broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        views = [self.view(x).broadcast(shape) for x in inputs]
        # The result is laid out like the fullest input, and computed only once along a common broadcast.
        orders = sorted((view.varying for view in views), key=len, reverse=True)
        order = orders[0] if all(set(orders[0]).issuperset(axes) for axes in orders[1:]) else None
        order = sorted(set().union(*orders)) if order is None else order
        out = fresh(shape, order)
        if order:
            views = [x if x.strides[order[-1]] in (0, 1) else self.arranged(x, order) for x in views]
        loops = merged([out, *views], order) or [Axis(1, (1, *(0 for _ in views)))]
        self.emit(opcode, [out, *views], loops[:-1], loops[-1])
        return out

    def emit(self, opcode: str, views: Sequence[View], outer: list[Axis], columns: Axis | None) -> None:
        rows = take_longest(outer)
        for operands in self.tiles(views, outer, [], [None, None, rows, columns]):
            self.instructions.append(Instruction(opcode, operands))

    def tiles(
        self,
        views: Sequence[View],
        free: Sequence[Axis],
        summed: Sequence[Axis],
        inner: Sequence[Axis | None],
    ) -> Iterator[tuple[View, ...]]:
        """As `axes.tiles` over `free` and `summed`. Each tile must be used before the next is asked for."""
        rest = list(free)
        count = math.prod(axis.size for axis in (*free, *summed))
        if count <= self.most_unrolled or (rolled := take_longest(rest)) is None:
            yield from tiles(views, [*free, *summed], inner)
            return
        whole = with_loops(views, [rolled, *rest, *summed, *filter(None, inner)])
        with self.repeat(rolled.size) as index:
            yield from self.tiles([self.window(x, 0, index, 1) for x in whole], rest, summed, inner)

    @contextmanager
    def repeat(self, count: int) -> Iterator[View]:
        """Runs the instructions of the `with` block `count` times. Yields the number of the round."""
        counter = fresh(())
        with self._body("repeat", counter.broadcast((1, 1, count, 1))):
            yield counter

    def as_long_as(self, x: View) -> AbstractContextManager[None]:
        """Runs the instructions of the `with` block until they leave the scalar `x` at 0."""
        return self._body("while", x.broadcast((1, 1, 1, 1)))

    def when(self, x: View, value: int) -> AbstractContextManager[None]:
        """Runs the instructions of the `with` block only if the first element of `x` is `value`."""
        operands = x.transposed([]), self.constant(value, np.int32)
        return self._body("when", *(view.broadcast((1, 1, 1, 1)) for view in operands))

    @contextmanager
    def _body(self, opcode: str, *operands: View) -> Iterator[None]:
        # Afterwards, a copy that the body makes may be stale, or may never have been made.
        start, copies = len(self.instructions), dict(self._copies)
        yield
        self._copies = copies
        self.instructions.insert(start, Instruction(opcode, operands, len(self.instructions) - start))

    def window(self, x: View, axis: int, start: View, size: int) -> View:
        """`size` entries of `x` along `axis`, from a `start` known only while running, and clamped."""
        first = x.sliced(axis, 0, size)
        if size == x.shape[axis] or not x.strides[axis] or not first.size:
            return first
        low, high = first.span
        window = Buffer(high - low, parent=x.buffer)
        shape = (1, 1, x.shape[axis] - size + 1, window.size)
        rows = View(x.buffer, low, shape, (0, 0, x.strides[axis], 1))
        operands = View.over(window, shape, [3]), rows, start.transposed([]).broadcast(shape)
        self.instructions.append(Instruction("seek", operands))
        return first._replace(buffer=window, offset=first.offset - low)
