"""Convolution and pooling in float32, on channels-last arrays with one to three spatial axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrt.kernels.loader import call

FAMILY = "convolution"
PANEL = 16
"""The output channels that are stored side by side in packed weights."""

MAX_AXES = 3


class Slide(NamedTuple):
    """How a window moves along one spatial axis. `spread` dilates the input, and `dilation` the window."""

    taps: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    spread: int = 1

    def outputs(self, inputs: int) -> int:
        padded = max(0, (inputs - 1) * self.spread + 1) + sum(self.padding)
        return max(0, (padded - (self.taps - 1) * self.dilation - 1) // self.stride + 1)


@dataclass(frozen=True)
class _Work:
    kernel: str
    window: tuple[Slide, ...]
    channels: int
    bounds: tuple[float, float] = (-math.inf, math.inf)


def pack(kernel: Any, groups: int) -> Any:
    """Lays out a NumPy or JAX kernel `[*taps, inputs / groups, outputs]` for `convolve`."""
    *_, inputs, outputs = kernel.shape
    if inputs == 1 and groups > 1:
        return kernel.reshape(-1, outputs)
    grouped = kernel.reshape(-1, groups, outputs // groups)
    if spare := -(outputs // groups) % PANEL:
        grouped = kernel.__array_namespace__().pad(grouped, ((0, 0), (0, 0), (0, spare)))
    return grouped.reshape(len(grouped), groups, -1, PANEL).transpose(1, 2, 0, 3)


def convolve(
    x: jax.Array,
    packed: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None = None,
    *,
    window: Sequence[Slide],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> jax.Array:
    """`clip(convolution + bias + residual, *bounds)` of `x [batch, *space, inputs]`.

    `bias` is `[outputs]`, and `residual` has the shape of the result.
    """
    depthwise = packed.ndim == 2
    if depthwise and (copies := len(bias) // x.shape[-1]) > 1:
        x = jnp.repeat(x, copies, axis=-1)
    work = _Work("depthwise" if depthwise else "convolve", tuple(window), len(bias), bounds)
    result: jax.Array = _convolve_p.bind(
        x, packed, bias, *(() if residual is None else (residual,)), work=work
    )
    return result


def max_pool(x: jax.Array, window: Sequence[Slide]) -> jax.Array:
    """The largest value in each window of `x [batch, *space, channels]`. Padding holds minus infinity."""
    result: jax.Array = _max_pool_p.bind(x, work=_Work("max_pool", tuple(window), x.shape[-1]))
    return result


def _result(x: Any, *_: Any, work: _Work) -> jax.core.ShapedArray:
    space = (slide.outputs(size) for slide, size in zip(work.window, x.shape[1:-1], strict=True))
    return jax.core.ShapedArray((x.shape[0], *space, work.channels), np.dtype(np.float32))


def _run(x: jax.Array, *operands: jax.Array, work: _Work) -> jax.Array:
    # The kernels take three spatial axes, and are fastest when those that do nothing come first.
    idle = (1, Slide())
    axes = [axis for axis in zip(x.shape[1:-1], work.window, strict=True) if axis != idle]
    sizes, window = zip(*[idle] * (MAX_AXES - len(axes)), *axes, strict=True)
    taps, strides, padding, dilation, spread = (np.array(x, np.int64) for x in zip(*window, strict=True))
    y: jax.Array = call(
        FAMILY,
        work.kernel,
        jax.ShapeDtypeStruct((len(x), *map(Slide.outputs, window, sizes), work.channels), np.float32),
        x.reshape(len(x), *sizes, x.shape[-1]),
        *operands,
        taps=taps,
        strides=strides,
        padding=padding[:, 0].copy(),
        dilation=dilation,
        spread=spread,
        low=np.float32(work.bounds[0]),
        high=np.float32(work.bounds[1]),
    )
    return y.reshape(_result(x, work=work).shape)


def _batched(
    primitive: Primitive, operands: Sequence[Any], axes: Sequence[int | None], *, work: _Work
) -> tuple[jax.Array, int]:
    """Lanes that share their weights join the batch. Any others are run one by one."""
    pairs = list(zip(operands, axes, strict=True))
    lanes = next(x.shape[axis] for x, axis in pairs if axis is not None)
    if any(axis is not None for axis in axes[1:3]):

        def run_lane(lane: jax.Array) -> Any:
            own = (x if axis is None else lax.dynamic_index_in_dim(x, lane, axis, False) for x, axis in pairs)
            return primitive.bind(*own, work=work)

        return lax.map(run_lane, jnp.arange(lanes)), 0

    def joined(x: jax.Array, axis: int | None) -> jax.Array:
        x = jnp.broadcast_to(x, (lanes, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        return lax.collapse(x, 0, 2)

    y = primitive.bind(joined(*pairs[0]), *operands[1:3], *(joined(*pair) for pair in pairs[3:]), work=work)
    return y.reshape(lanes, len(y) // lanes, *y.shape[1:]), 0


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(_run)
    primitive.def_abstract_eval(_result)
    mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=False))
    batching.primitive_batchers[primitive] = functools.partial(_batched, primitive)
    return primitive


_convolve_p = _primitive("native_convolution")
_max_pool_p = _primitive("native_max_pool")
