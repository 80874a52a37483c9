"""Convolution and pooling of float32, channels-last arrays with one to three spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.kernels.loader import call
from jaxrt.kernels.primitive import apply, define, floats, with_lanes

FAMILY = "convolution"
PANEL = 16
"""The output channels that are stored side by side in packed weights."""

MAX_AXES = 3
MAX_POOLED = 1 << 16
"""The most values in the window of a pooling."""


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


def is_depthwise(shape: Sequence[int], groups: int) -> bool:
    """Whether a kernel `[*taps, inputs / groups, outputs]` is best run with its channels kept apart."""
    return shape[-2] == 1 and groups > 1 and shape[-1] < PANEL * groups


def pack(kernel: Any, groups: int) -> Any:
    """Lays out a NumPy or JAX kernel `[*taps, inputs / groups, outputs]` for `convolve`.

    It is float32, or bfloat16 unless it `is_depthwise`. csrc/convolution/problem.h describes the layouts.
    """
    outputs = kernel.shape[-1]
    if is_depthwise(kernel.shape, groups):
        return kernel.reshape(-1, outputs)
    grouped = kernel.reshape(-1, groups, outputs // groups)
    pair = 2 if kernel.dtype == jnp.bfloat16 else 1
    rows, spare = -len(grouped) % pair, -(outputs // groups) % PANEL
    if rows or spare:
        grouped = kernel.__array_namespace__().pad(grouped, ((0, rows), (0, 0), (0, spare)))
    panels = grouped.reshape(len(grouped) // pair, pair, groups, -1, PANEL).transpose(2, 3, 0, 4, 1)
    return panels if pair == 2 else panels[..., 0]


def unpack(packed: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The float32 kernel of that shape which `pack` was given."""
    if packed.ndim == 2:
        return packed.reshape(shape)
    groups, _, rows, _ = packed.shape
    return packed.transpose(2, 0, 1, 3).reshape(rows, groups, -1)[..., : shape[-1] // groups].reshape(shape)


def convolve(
    x: jax.Array,
    packed: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None = None,
    *,
    window: Sequence[Slide],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> jax.Array:
    """`clip(convolution * scale + bias + residual, *bounds)` of `x [batch, *space, inputs]`.

    `scale` and `bias` are `[outputs]`, and `residual` has the shape of the result. Weights
    of bfloat16 allow a processor with a bfloat16 product to round `x` too. Sums stay in float32.
    """
    depthwise = packed.ndim == 2
    if depthwise and (copies := len(bias) // x.shape[-1]) > 1:
        x = jnp.repeat(x, copies, axis=-1)
    work = _Work("depthwise" if depthwise else "convolve", tuple(window), len(bias), bounds)
    residuals = () if residual is None else (residual,)
    return apply(_window_p, x, packed, scale, bias, *residuals, work=work)


def max_pool(x: jax.Array, window: Sequence[Slide]) -> jax.Array:
    """The largest value in each window of `x [batch, *space, channels]`. Padding holds minus infinity."""
    return apply(_window_p, x, work=_Work("max_pool", tuple(window), x.shape[-1]))


def _shapes(x: Any, *_: Any, work: _Work) -> list[tuple[int, ...]]:
    space = (slide.outputs(size) for slide, size in zip(work.window, x.shape[1:-1], strict=True))
    return [(x.shape[0], *space, work.channels)]


def _run(x: jax.Array, *operands: jax.Array, work: _Work) -> list[jax.Array]:
    # The kernels take three spatial axes, and are fastest when those that do nothing come first.
    idle = (1, Slide())
    axes = [axis for axis in zip(x.shape[1:-1], work.window, strict=True) if axis != idle]
    sizes, window = zip(*[idle] * (MAX_AXES - len(axes)), *axes, strict=True)
    taps, strides, padding, dilation, spread = (np.array(x, np.int64) for x in zip(*window, strict=True))
    y: jax.Array = call(
        FAMILY,
        work.kernel,
        floats((len(x), *map(Slide.outputs, window, sizes), work.channels)),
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
    return [y.reshape(*_shapes(x, work=work))]


def _batched(lanes: int, mapped: Sequence[bool], *operands: jax.Array, work: _Work) -> list[jax.Array]:
    """Lanes that share their weights, scale and bias join the batch. Any others are run one by one."""
    pairs = list(zip(operands, mapped, strict=True))
    if any(mapped[1:4]):

        def run_lane(lane: jax.Array) -> Any:
            return _window_p.bind(*(x[lane] if is_mapped else x for x, is_mapped in pairs), work=work)

        return list(lax.map(run_lane, jnp.arange(lanes)))
    x, *residuals = (lax.collapse(with_lanes(x, lanes, own), 0, 2) for x, own in (pairs[0], *pairs[4:]))
    (y,) = _window_p.bind(x, *operands[1:4], *residuals, work=work)
    return [y.reshape(lanes, len(y) // lanes, *y.shape[1:])]


_window_p = define("native_window", _shapes, _run, _batched)
