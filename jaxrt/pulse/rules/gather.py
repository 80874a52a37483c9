"""Gathers: lookups within a frame, and frames picked by indices that keep pace with the stream."""

import math
from typing import Any

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from jaxrt.graph.axes import window_axes
from jaxrt.pulse.build.constants import Length
from jaxrt.pulse.build.site import Site, pulse_rule, rescue_rule
from jaxrt.pulse.proofs.band import Band, largest, pulse_of
from jaxrt.pulse.rules.indices import columns, counted, own_rows, with_column, zeroed
from jaxrt.pulse.rules.slices import edge, from_end, windowed
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Known, Refusal, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext

_SETTLING = 2**12


@pulse_rule("gather")
@rescue_rule("gather")
def _gather(site: Site, x: Known, indices: Known) -> Signal | None:
    if isinstance(x, Refusal) or x.gap:
        return None
    if x.tails:
        raise x.flaw()
    if isinstance(indices, Signal) and indices.gap:
        # The first frames of `x[i - 1]` come from the end, which is fine if a mask then hides them.
        result = _gather(site, x, indices.but(gap=None))
        return result.but(gap=indices.gap) if result and len(result.clocks) == 1 else None
    numbers, sizes = site.params["dimension_numbers"], site.params["slice_sizes"]
    offsets = window_axes(site.operation)
    rows = [axis for axis in range(site.output.ndim) if axis not in numbers.offset_dims]
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    indexed = {axis: column for column, axis in enumerate(numbers.start_index_map)}
    parts, lowest = columns(site, indices), {}

    def axes(index: int, axis: int) -> int | None:
        if index or axis in batches:
            place = axis if index else batches[axis]
            return rows[place] if place < len(rows) else None
        return offsets[axis] if offsets.get(axis) in site.rates() else None

    own = indexed.get(x.axes[0]) if len(x.clocks) == 1 and x.axes[0] not in offsets else None
    if own is not None and (along := own_rows(site, x, parts, own)) is not None:
        return site.per_frame(
            x,
            zeroed(site, parts, own),
            axes=lambda index, axis: rows[axis if index else along],
            compute=lambda shape, array, places: site.bind(array, counted(places, own, along)),
        )[0]
    if isinstance(indices, Length) and len(x.clocks) == 1 and list(indexed) == [x.clock.axis]:
        last = from_end(site, x, x.clock.axis, indices, sizes[x.clock.axis])
        return last and site.per_frame(last, zeroed(site, parts, 0))[0].but(tails=last.tails)
    if isinstance(indices, Refusal):
        return None
    for axis in x.axes:
        if axis not in indexed:
            continue
        column = parts[indexed[axis]]
        assert isinstance(column, Signal)
        bound = site.proved(column)
        if axes(0, axis) is not None:
            x = windowed(site, x, axis, bound.least, bound.most, site.clock(offsets[axis]).extra)
            lowest[indexed[axis]] = int(bound.least)
        elif bound.most + sizes[axis] < x.shape[axis] and not site.rates(site.operation.inputs[1]):
            x = edge(site, x, axis, 0, int(max(bound.most, 0)) + sizes[axis], at_end=False)
        elif len(x.clocks) == len(indices.clocks) == 1 and axes(1, indices.clock.axis) is not None:
            return _following(site, x, indices, column, indexed[axis], rows[indices.clock.axis])
        elif len(indices.clocks) > 1:
            raise site.refuse(
                f"it picks along {site.time} for each pair of frames, and not by their distance alone. Index "
                "with `i - j` plus an offset, or clip the indices and look them up in a table of fixed size."
            )

    def frames(shape: tuple[int, ...], array: Any, places: Any) -> Any:
        for column, least in lowest.items():
            places = with_column(places, column, places[..., column] - least)
        taken = tuple(shape[offsets[axis]] if axis in offsets else size for axis, size in enumerate(sizes))
        return site.bind(array, places, slice_sizes=taken)

    return site.per_frame(x, indices, axes=axes, compute=frames)[0]


def _following(site: Site, x: Signal, indices: Signal, positions: Signal, column: int, axis: int) -> Signal:
    """Each frame of the indices picks frames of `x` that are provably near it."""
    source, pace = site.plain(x, x.clock.axis), site.plain(indices, indices.clock.axis)
    size, end = int(site.params["slice_sizes"][source.axis]), site.extent(0, source.axis)

    def picked(window: Window) -> tuple[float, float]:
        bound = site.proved(positions, window)
        return bounds.maximum(bound, bounds.ZERO).along(source.rate)

    def arrived(ready: int) -> bool:
        window, pulses = pulse_of(pace.rate, ready)
        return picked(window)[1] + size <= source.ready + (pulses + 1) * source.rate

    ready = largest(arrived, pace.ready)
    readers, _ = pulse_of(pace.rate, ready or 0)
    low, high = picked(readers)
    if not math.isfinite(low):
        # `where(i >= 2, i - 2, 0)` keeps pace after a few pulses, and until then is no lower than frame 0.
        settles = largest(lambda k: math.isfinite(picked(readers.shifted(-k * pace.rate))[0]), 0, _SETTLING)
        if settles is not None:
            low = min(picked(readers.shifted(-settles * pace.rate))[0], 0) + settles * source.rate
    if ready is None or not (math.isfinite(low) or site.builder.capacity):
        raise site.refuse(
            f"the frames that it picks along {site.time} are not provably near the frame that it makes. "
            "Compute the indices from positions (jnp.arange), and clip any offset to a fixed range. "
            "To reach all earlier frames, pass capacity=.",
            misfit=ready is not None and not positions.live,
        )
    # An index past the end is moved back, by as much as a pulse more if a part of one is left.
    last, moved = pulse_of(pace.rate, pace.extra)
    past = picked(last)[1] + size - source.extra - (moved + 1) * source.rate
    back = int(max(past, 0)) + (source.rate if site.builder.size > 1 else 0)

    def reads(window: Window) -> Window:
        if not math.isfinite(low):
            return site.builder.prover.everywhere(x)[0]
        return Band(readers, Window(source.rate, math.floor(low) - back, int(high) + size)).reads(window)

    inside = site.proved(positions).least >= 0
    fills = site.params["mode"] == GatherScatterMode.FILL_OR_DROP

    def frames(step: StepContext, windows: Windows, array: Any, places: Any) -> Any:
        read, wanted = reads(windows[0]), step.lapped(places[..., column].astype(jnp.int32), -source.rate)
        valid = wanted if inside else jnp.maximum(wanted, 0)
        if step.flush:
            valid = jnp.minimum(valid, step.length(end) - size)
        local = jnp.clip(valid - step.frame(read.rate, read.start), 0, read.size - size)
        if fills and valid is not wanted:
            local = jnp.where(valid == wanted, local, read.size)
        places = with_column(places.astype(jnp.int32), column, local)
        return site.bind(array, places, indices_are_sorted=False, unique_indices=False)

    def taps(windows: Windows) -> list[Windows]:
        return [(reads(windows[0]),), windows]

    bound, clocks = site.bound([x, indices]), [site.clock(axis, ready)]
    return site.signal([x, indices], taps, frames, clocks, bound=bound, cheap=True, picks=True)
