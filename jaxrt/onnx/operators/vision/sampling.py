"""Reads an image at coordinates that are data."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.onnx.operators.layers.convolution import biased, kernel_of, reads
from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.layers.windows import PerAxis, Sliding
from jaxrt.onnx.operators.vision.resize import cubic
from jaxrt.onnx.table import Array, Ints, operator

Taps = list[tuple[Array, Array]]
"""Along one axis, the indices that are read, each with its weight."""


def taps_at(places: Array, mode: str = "linear") -> Taps:
    if mode == "nearest":
        return [(jnp.rint(places), jnp.ones_like(places))]
    below = jnp.floor(places)
    if mode == "linear":
        return [(below, 1 - (places - below)), (below + 1, places - below)]
    return [(below + step, cubic(places - below - step)) for step in (-1, 0, 1, 2)]


def weighted_reads(image: Array, axes: Sequence[Taps], *first: Array) -> list[Array]:
    """One term of the interpolation for each choice of taps, `[*places, C]`. Outside the image is zero.

    `image` has its channels last. Its leading axes, if any, are indexed by `first`.
    """
    terms = []
    for corner in itertools.product(*axes):
        indices = tuple(index.astype(np.int32) for index, _ in corner)
        pixels = image.at[*first, *indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        terms.append(pixels * jnp.expand_dims(math.prod(weight for _, weight in corner), -1))
    return terms


def _reflected(places: Array, low: Any, high: Any) -> Array:
    span = jnp.maximum(high - low, 1e-6)
    return low + span - abs((places - low) % (2 * span) - span)


@operator("GridSample")
@operator("GridSample", domain="com.microsoft")
def _grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    def taps(unit: Array, size: Any) -> Taps:
        size = jnp.asarray(size).astype(unit.dtype)
        low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        found = taps_at((unit + 1) / 2 * (high - low) + low, mode.removeprefix("bi"))
        if padding_mode == "reflection":
            found = [(jnp.rint(_reflected(index, low, high)), weight) for index, weight in found]
        return found if padding_mode == "zeros" else [(index.clip(0, size - 1), w) for index, w in found]

    def sample(image: Array, units: Array) -> Array:
        axes = zip(jnp.unstack(units, axis=-1)[::-1], image.shape[:-1], strict=True)
        return sum(weighted_reads(image, list(itertools.starmap(taps, axes))))

    y = jax.vmap(sample)(jnp.moveaxis(widened(x), 1, -1), widened(grid))
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@operator("AffineGrid")
def _affine_grid(theta: Array, size: Ints, *, align_corners: int = 0) -> Array:
    def units(count: Any) -> Array:
        steps, count = jnp.arange(count).astype(widened(theta).dtype), jnp.asarray(count)
        return 2 * steps / jnp.maximum(count - 1, 1) - 1 if align_corners else (2 * steps + 1) / count - 1

    axes = jnp.meshgrid(*map(units, size[2:]), indexing="ij")
    points = jnp.stack([*axes[::-1], jnp.ones_like(axes[0])], -1)
    return jnp.einsum("...j,nij->n...i", points, theta, precision="highest").astype(theta.dtype)


@operator("DeformConv")
def _deformable(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    offset_group: int = 1,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Array:
    window = Sliding.of(kernel_of(w, kernel_shape), strides, dilations, pads).over(x.shape, "NOTSET")
    (batch, channels, *sizes), taps = x.shape, math.prod(window.kernel)
    places = window.places(sizes)
    starts = [
        r.reshape(taps, *places) - low for r, (low, _) in zip(reads(window, places), window.pads, strict=True)
    ]

    def sample(image: Array, shifts: Array) -> Array:
        axes = [taps_at(start + shifts[:, axis]) for axis, start in enumerate(starts)]
        return jnp.moveaxis(sum(weighted_reads(jnp.moveaxis(image, 0, -1), axes)), -1, 0)

    images = widened(x).reshape(batch * offset_group, channels // offset_group, *sizes)
    columns = jax.vmap(sample)(images, widened(offsets).reshape(images.shape[0], taps, len(sizes), *places))
    columns = columns if mask is None else columns * mask.reshape(batch * offset_group, 1, taps, *places)
    columns = columns.reshape(batch, group, channels // group * taps, *places)
    y = jnp.einsum("ngk...,gok->ngo...", columns, w.reshape(group, w.shape[0] // group, -1))
    return biased(y.reshape(batch, w.shape[0], *places), bias).astype(x.dtype)
