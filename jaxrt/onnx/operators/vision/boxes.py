"""Pooling inside boxes, and the choice among boxes that overlap."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.norms import widened
from jaxrt.onnx.operators.vision.sampling import Taps, taps_at, weighted_reads
from jaxrt.onnx.table import Array, Known, Number, operator


@operator("RoiAlign")
def _align(
    x: Array,
    boxes: Array,
    owners: Array,
    *,
    opset: int,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """A loop over the samples of a bin. With no `sampling_ratio` its length is data, so has no gradient."""
    centred, bins = (
        opset >= 16 and coordinate_transformation_mode == "half_pixel",
        (output_height, output_width),
    )
    image = jnp.moveaxis(widened(x), 1, -1)
    left, top, right, bottom = (widened(boxes) * spatial_scale - 0.5 * centred).T[:, :, None, None]
    extents = [extent if centred else jnp.maximum(extent, 1) for extent in (bottom - top, right - left)]
    steps = [extent / count for extent, count in zip(extents, bins, strict=True)]
    counts: list[Any] = [sampling_ratio or jnp.ceil(step).astype(np.int32).clip(0) for step in steps]
    rows, columns = (count if sampling_ratio else count.max(initial=0) for count in counts)

    def taps(axis: int, start: Array, sample: Array) -> Taps:
        cells = lax.broadcasted_iota(image.dtype, (1, *bins), axis + 1)
        places = start + (cells + (sample + 0.5) / jnp.maximum(counts[axis], 1)) * steps[axis]
        inside = (places >= -1) & (places <= x.shape[axis + 2])
        found = taps_at(places.clip(0, jnp.asarray(x.shape[axis + 2] - 1)).astype(image.dtype))
        return [(index, weight * inside) for index, weight in found]

    def add(turn: Array, total: Array) -> Array:
        row, column = divmod(turn, columns)
        terms = weighted_reads(image, [taps(0, top, row), taps(1, left, column)], owners[:, None, None])
        # The standard takes the maximum of the four weighted corners, and not of their sum.
        after = functools.reduce(jnp.add if mode == "avg" else jnp.maximum, terms, total)
        return jnp.where(((row < counts[0]) & (column < counts[1]))[..., None], after, total)

    first = jnp.full((boxes.shape[0], *bins, x.shape[1]), 0 if mode == "avg" else -np.inf, image.dtype)
    y, samples = lax.fori_loop(0, rows * columns, add, first), jnp.asarray(counts[0] * counts[1])[..., None]
    y = jnp.where(samples > 0, y / jnp.maximum(samples, 1) if mode == "avg" else y, 0)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@operator("MaxRoiPool")
def _max_in_boxes(
    x: Array, boxes: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    def covered(start: Array, stop: Array, bins: int, size: Any) -> Array:
        """`[bins, size]`: whether a bin holds a pixel."""
        edges = jnp.arange(bins + 1)[:, None] * jnp.maximum(stop - start + 1, 1)
        pixels = jnp.arange(size)[None] - start
        return (pixels >= edges[:-1] // bins) & (pixels < -(-edges[1:] // bins))

    def pool(box: Array) -> Array:
        left, top, right, bottom = lax.round(widened(box[1:]) * spatial_scale).astype(np.int32)
        rows = covered(top, bottom, pooled_shape[0], x.shape[2])
        columns = covered(left, right, pooled_shape[1], x.shape[3])
        y = jnp.where(rows[None, :, :, None], x[box[0].astype(np.int32)][:, None], -np.inf).max(2)
        y = jnp.where(columns[None, None], y[:, :, None], -np.inf).max(3)
        return jnp.where(rows.any(1)[None, :, None] & columns.any(1)[None, None], y, 0)

    return lax.map(pool, boxes)


@operator("NonMaxSuppression")
def _suppress(
    boxes: Known,
    scores: Known,
    most: Number = 0,
    overlap: Number = 0.0,
    least: Number | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    """In NumPy, since the count of its results depends on the data."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, chosen = (high - low).prod(-1), list[tuple[int, ...]]()
    for image, label in np.ndindex(scores.shape[:2]):
        own, lows, highs, area = scores[image, label], low[image], high[image], areas[image]
        left = np.argsort(-own, kind="stable")
        left, room = left if least is None else left[own[left] > least], len(chosen) + most
        while left.size and len(chosen) < room:
            best, left = left[0], left[1:]
            chosen.append((image, label, best))
            shared = (
                (np.minimum(highs[best], highs[left]) - np.maximum(lows[best], lows[left])).clip(0).prod(-1)
            )
            union = area[best] + area[left] - shared
            left = left[shared / np.where(union > 0, union, 1) <= overlap]
    return np.array(chosen, np.int64).reshape(-1, 3)
