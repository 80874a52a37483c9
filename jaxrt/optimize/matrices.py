"""Finds the products whose one side is a matrix of weights, and chooses how that is stored."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Operation, Value
from jaxrt.kernels import panels
from jaxrt.optimize.contract import UnfitWeightsError
from jaxrt.optimize.editor import Editor
from jaxrt.optimize.moves import Move, as_move, replay, undo
from jaxrt.optimize.patterns import other_axes

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
_SAMPLE = 4096


@dataclass(frozen=True)
class Matrix:
    """A static value that `moves` turn into `[depth, columns]`, in the dtype that the model stores."""

    source: Value
    moves: tuple[Move, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.moves[-1].after


@dataclass(frozen=True)
class Linear:
    """A `dot_general` of a computed `x` with a matrix."""

    operation: Operation
    x: Value
    contracted: tuple[int, ...]
    matrix: Matrix
    flipped: bool
    """Whether the matrix is on the left, so that its axes come first in the result."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in other_axes(self.x, self.contracted))

    @property
    def result(self) -> Value:
        return self.operation.outputs[0]

    def as_rows(self, x: jax.Array) -> jax.Array:
        """x as `[*row_shape, depth]`."""
        order = (*other_axes(self.x, self.contracted), *self.contracted)
        return x.transpose(order).reshape(*self.row_shape, -1)

    def as_result(self, y: jax.Array) -> jax.Array:
        """`[*row_shape, columns]` in the shape and dtype that the operation gives."""
        y = jnp.moveaxis(y, -1, 0) if self.flipped else y
        return y.reshape(self.result.shape).astype(self.result.dtype)


def find_linear(editor: Editor, operation: Operation) -> Linear | None:
    if not is_float_product(operation):
        return None
    contracted, batch = operation.params["dimension_numbers"]
    static = [editor.is_static(x) for x in operation.inputs]
    if batch[0] or static[0] == static[1]:
        return None
    side = static.index(True)
    value = operation.inputs[side]
    order = tuple(map(int, (*contracted[side], *other_axes(value, contracted[side]))))
    depth = math.prod(value.shape[axis] for axis in contracted[side])
    moves = [Move(value.shape, order, (depth, value.size // depth))]
    while (maker := editor.producer(value)) and (as_move(maker) or _widens(maker)):
        moves[:0] = filter(None, [as_move(maker)])
        value = maker.inputs[0]
    x_axes = tuple(map(int, contracted[1 - side]))
    return Linear(operation, operation.inputs[1 - side], x_axes, Matrix(value, tuple(moves)), side == 0)


def is_float_product(operation: Operation) -> bool:
    """Whether an operation is a `dot_general` in at most 32 bits that leaves the algorithm open."""
    if operation.kind != "dot_general" or not isinstance(operation.params["precision"], tuple | None):
        return False
    return all(x.dtype in FLOATS and x.size for x in (*operation.inputs, *operation.outputs))


def _widens(operation: Operation) -> bool:
    is_cast = operation.kind == "convert_element_type"
    return is_cast and operation.inputs[0].dtype in FLOATS and operation.outputs[0].dtype == jnp.float32


def quantize(matrix: jax.Array) -> jax.Array:
    """`[depth, columns]` as int8 multiples of each column's `step`."""
    return jnp.round(matrix.astype(jnp.float32) / step(matrix)).astype(jnp.int8)


def step(matrix: jax.Array) -> jax.Array:
    largest = jnp.max(jnp.abs(matrix.astype(jnp.float32)), axis=0)
    return jnp.where(jnp.isfinite(matrix).all(0), jnp.where(largest == 0, 1.0, largest / 127), jnp.nan)


def steps(editor: Editor, matrix: Matrix) -> Value:
    """The weight that has the `step` of each column."""
    like = jax.ShapeDtypeStruct(matrix.shape[1:], jnp.float32)
    return editor.derive(
        f"steps{_tag(matrix)}", partial(_steps, moves=matrix.moves), matrix.source, like=like
    )


def rounded(editor: Editor, matrix: Matrix, dtype: Any) -> Value:
    """The matrix as a weight `[columns, depth]` of bfloat16 or int8."""
    make = partial(_rounded, moves=matrix.moves, dtype=dtype)
    return editor.derive(f"{jnp.dtype(dtype)}{_tag(matrix)}", make, matrix.source)


def packed(editor: Editor, matrix: Matrix, lossy: Any = None) -> Value:
    """The matrix as a weight in panels: rounded to the dtype `lossy`, or else as narrow as is exact."""
    source, width = matrix.source, panels.panel_width()
    exact = lossy is None or source.dtype == lossy

    def tag(dtype: Any) -> str:
        return f"panels{width}:{'exact ' * exact}{jnp.dtype(dtype)}{_tag(matrix)}"

    dtype = lossy or source.dtype
    if lossy is None and dtype == jnp.float32:
        held = (dtype for dtype in FLOATS if editor.holds(tag(dtype), source))
        dtype = next(held, None) or _narrowest(np.asarray(editor.data(source)))

    def make(weight: Any) -> jax.Array:
        if exact and weight.dtype != dtype and (weight := _narrowed(np.asarray(weight), dtype)) is None:
            raise UnfitWeightsError(f"A matrix no longer fits {jnp.dtype(dtype)} exactly.")
        result: jax.Array = _pack(weight, moves=matrix.moves, dtype=dtype, width=width)
        return result

    def restore(array: jax.Array) -> Any:
        weight = _unpack(array, moves=matrix.moves)
        # XLA would flush the smallest numbers to zero while it widens them.
        return weight if weight.dtype == source.dtype else np.asarray(weight).astype(source.dtype)

    like = jax.ShapeDtypeStruct(panels.packed_shape(matrix.shape[0], matrix.shape[1], dtype, width), dtype)
    return editor.derive(tag(dtype), make, source, like=like, restore=restore if exact else None)


def _tag(matrix: Matrix) -> str:
    return "".join(f"{list(move.order)}{list(move.after)}" for move in matrix.moves).replace(" ", "")


def _narrowest(weight: np.ndarray) -> Any:
    sample = weight.flat[:: max(1, weight.size // _SAMPLE)]
    # A matrix of a few values, as one that starts at zero, will not stay narrow once it is trained.
    if len(np.unique(sample)) > 16:
        for dtype in FLOATS[1:]:
            if _narrowed(sample, dtype) is not None and _narrowed(weight, dtype) is not None:
                return dtype
    return jnp.float32


def _narrowed(weight: np.ndarray, dtype: Any) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        narrow = weight.astype(dtype)
    return (
        narrow if np.array_equal(narrow.astype(np.float32).view(np.uint32), weight.view(np.uint32)) else None
    )


def _convert(matrix: jax.Array, dtype: Any) -> jax.Array:
    return quantize(matrix) if dtype == jnp.int8 else matrix.astype(dtype)


@partial(jax.jit, static_argnames="moves")
def _steps(weight: jax.Array, moves: tuple[Move, ...]) -> jax.Array:
    return step(replay(moves, weight))


@partial(jax.jit, static_argnames=("moves", "dtype"))
def _rounded(weight: jax.Array, moves: tuple[Move, ...], dtype: Any) -> jax.Array:
    return _convert(replay(moves, weight), dtype).T


@partial(jax.jit, static_argnames=("moves", "dtype", "width"))
def _pack(weight: jax.Array, moves: tuple[Move, ...], dtype: Any, width: int) -> jax.Array:
    matrix = panels.on_bits(partial(replay, moves), weight)
    return panels.pack(_convert(matrix, dtype), width)


@partial(jax.jit, static_argnames="moves")
def _unpack(array: jax.Array, moves: tuple[Move, ...]) -> jax.Array:
    return panels.on_bits(partial(undo, moves), panels.unpack(array, *moves[-1].after))
