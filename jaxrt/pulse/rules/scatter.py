"""Updates: `.at[]` within a frame, on a run of frames, and at indices that keep pace with the stream."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from jaxrt.pulse.band import Band, pulse_of
from jaxrt.pulse.constants import Length, fixed
from jaxrt.pulse.rules.edges import ready_for
from jaxrt.pulse.rules.indices import columns, with_column
from jaxrt.pulse.signal import Refusal, Signal, Window, Windows
from jaxrt.pulse.site import Site, pulse_rule, rescue_rule
from jaxrt.pulse.step import Step, choose, cut
from jaxrt.pulse.views import Place, locate, overlaid, retimed, shifted, stretched, view

Known = Signal | Refusal
_SCATTERS = [f"scatter{kind}" for kind in ("", "-add", "-sub", "-mul", "-min", "-max")]


@pulse_rule(*_SCATTERS)
@rescue_rule(*_SCATTERS)
def _scatter(site: Site, x: Known, indices: Known, update: Known) -> Signal | None:
    if isinstance(x, Refusal) or isinstance(update, Refusal) or update.gap:
        return None
    numbers, parts = site.params["dimension_numbers"], columns(site, indices)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(x.shape)) if axis not in gone]
    windows = dict(zip(kept, numbers.update_window_dims, strict=True))
    rows = [axis for axis in range(len(update.shape)) if axis not in numbers.update_window_dims]
    batches = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    indexed = {axis: column for column, axis in enumerate(numbers.scatter_dims_to_operand_dims)}

    def is_whole(axis: int) -> bool:
        along = update.along(windows[axis]) if axis in windows else None
        return axis in batches.values() or (along is not None and along.extra == site.clock(axis).extra)

    def axes(index: int, axis: int) -> int | None:
        if index == 2 and axis not in rows:
            return kept[numbers.update_window_dims.index(axis)]
        return axis if index == 0 else batches.get(axis if index == 1 else rows.index(axis))

    if all(map(is_whole, x.axes)):
        if isinstance(indices, Refusal) or x.gap or indices.gap or any(y.tails for y in (x, indices, update)):
            return _unless_tails(x, indices, update)
        return site.per_frame(x, indices, update, axes=axes)[0]
    if len(x.clocks) > 1 or any(isinstance(p, Signal) and (p.gap or p.tails) for p in parts):
        raise site.refuse(f"it updates a part of a value that has {site.time} on two axes. Use jnp.where.")
    axis = x.clock.axis
    start = parts[indexed[axis]] if axis in indexed else fixed(np.int32(0), np.dtype(np.int32))
    if isinstance(indices, Signal) and indices.clocks and isinstance(start, Signal):
        if x.gap or update.tails:
            return _unless_tails(update)
        size = update.shape[windows[axis]] if axis in windows else 1
        if axis not in indexed or len(indices.clocks) > 1 or update.axes != (rows[indices.clock.axis],):
            raise _unbounded(site)
        return _following(site, x, indices, update, start, indexed[axis], size)
    if axis not in windows:
        update, numbers, windows[axis] = _with_axis(update, numbers, axis, sum(a < axis for a in kept))

    def apply(array: Any, rows: Any, places: Any) -> Any:
        places = with_column(places, indexed[axis], 0) if axis in indexed else places
        return site.bind(array, places, rows, dimension_numbers=numbers)

    whole = len(parts) == int(axis in indexed) and all(
        update.shape[windows[a]] == x.shape[a] for a in kept if a != axis
    )
    others = [_without_lengths(site, indices, parts)]
    return _on_run(
        site, x, update, windows[axis], start, apply, others, whole and site.operation.kind == "scatter"
    )


@pulse_rule("dynamic_update_slice")
@rescue_rule("dynamic_update_slice")
def _update_slice(site: Site, x: Known, update: Known, *starts: Known) -> Signal | None:
    if isinstance(x, Refusal) or isinstance(update, Refusal) or update.gap:
        return None
    partial = [c.axis for c in x.clocks if (along := update.along(c.axis)) is None or along.extra != c.extra]
    zero = fixed(np.zeros((), site.operation.inputs[2].dtype), site.operation.inputs[2].dtype)
    others = [zero if axis in x.axes else start for axis, start in enumerate(starts)]
    signals = [start for start in others if isinstance(start, Signal) and not start.tails]
    if len(signals) < len(others) or (not partial and (x.gap or update.tails)):
        return _unless_tails(update, *others)
    if not partial:
        return site.per_frame(x, update, *signals)[0]
    if len(x.clocks) > 1:
        raise site.refuse(f"it updates a part of a value that has {site.time} on two axes. Use jnp.where.")
    (axis,) = partial
    whole = all(update.shape[a] == size for a, size in enumerate(x.shape) if a != axis)
    return _on_run(site, x, update, axis, starts[axis], site.bind, signals, whole)


def _unless_tails(*inputs: Known) -> None:
    for x in inputs:
        if isinstance(x, Refusal) or x.gap:
            raise x if isinstance(x, Refusal) else x.gap.refusal  # type: ignore[union-attr]
        if x.tails:
            raise x.tails[0].refusal


def _without_lengths(site: Site, indices: Known, parts: list[Known]) -> Signal:
    """The indices, with zero in a column that is counted from the end."""
    if isinstance(indices, Signal):
        return indices
    value = site.operation.inputs[1]
    zero = fixed(np.zeros((*value.shape[:-1], 1), value.dtype), value.dtype)
    signals = [zero if isinstance(part, Length) else part for part in parts]
    if sum(isinstance(part, Length) for part in parts) != 1 or any(isinstance(x, Refusal) for x in signals):
        raise indices.blame(site.operation)

    def joined(step: Step, windows: Windows, *arrays: Any) -> Any:
        return jnp.concatenate(arrays, -1)

    return view(zero, lambda _: [()] * len(signals), joined, inputs=tuple(signals), shape=value.shape)


def _with_axis(update: Signal, numbers: Any, axis: int, rank: int) -> tuple[Signal, Any, int]:
    """Turns the update of one frame into that of a run of one frame."""
    dims = numbers.update_window_dims
    place = dims[rank] if rank < len(dims) else len(update.shape)
    numbers = numbers._replace(
        update_window_dims=(*dims[:rank], place, *(d + 1 for d in dims[rank:])),
        inserted_window_dims=tuple(a for a in numbers.inserted_window_dims if a != axis),
    )
    shape = (*update.shape[:place], 1, *update.shape[place:])
    wider = view(
        update,
        lambda _: [()],
        lambda step, _, x: lax.expand_dims(x, [place]),
        shape=shape,
        tails=update.tails,
    )
    return wider, numbers, place


def _on_run(
    site: Site,
    x: Signal,
    update: Signal,
    along: int,
    start: Known,
    apply: Callable[..., Any],
    others: list[Signal],
    replaces: bool,
) -> Signal:
    """Updates a run of frames: `apply(x, update, *others)` does so to windows that are lined up."""
    clock = site.plain(x, x.clock.axis)
    first, ready = _first_frame(site, start), clock.ready
    if update.clocks:
        if (
            update.axes != (along,)
            or not isinstance(first, int)
            or site.plain(update, along).rate != clock.rate
        ):
            raise _unbounded(site)
        end = site.builder.extent(
            (site.operation, "update"),
            lambda twin: twin.operation(site.operation).inputs[_update_index(site)].shape[along],
        )
        site.builder.checks.append(
            (site.operation, lambda t: first + end.measure(t) <= site.extent(0, clock.axis).measure(t))
        )
        site.extent(0, clock.axis)
        lined_up, stop = shifted(update, along, -first), (end, first)
        ready = min(ready, lined_up.clock.ready)
    else:
        count = update.shape[along]
        lined_up = stretched(update, replace(clock, axis=along), lambda step: locate(step, first))
        stop = first + count if isinstance(first, int) else (first[0], first[1] + count)
        if isinstance(first, int):
            _unless_tails(update)
        else:
            waits = [ready_for(site, tail, first[0]) for tail in update.tails]
            ready = min(ready, *(first[1] + own for own in (first[0].extra, *waits)))

    def taps(windows: Windows) -> list[Windows]:
        return [windows, windows, *[()] * len(others)]

    gap, x = x.gap, x.but(gap=None) if x.gap else x
    if gap and replaces and first == 0 and isinstance(stop, int) and stop >= gap.frames:
        gap = None
    patch = view(x, taps, lambda step, windows, *arrays: apply(*arrays), inputs=(x, lined_up, *others))
    if site.operation.kind not in ("scatter", "dynamic_update_slice"):
        patch = patch.but(bound=None)
    result = overlaid(x, patch, clock.axis, first, stop)
    clocks = retimed(result, site.clock(clock.axis, ready))
    return site.signal(
        [result],
        lambda ws: [ws],
        lambda step, ws, array: array,
        clocks,
        cheap=True,
        gap=gap,
        bound=lambda p, w, given: given,
    )


def _update_index(site: Site) -> int:
    return 1 if site.operation.kind == "dynamic_update_slice" else 2


def _first_frame(site: Site, start: Known) -> Place:
    if isinstance(start, Length) and start.extent.rate == next(iter(site.rates().values())):
        return start.extent, int(start.shift)
    if isinstance(start, Refusal):
        raise start.blame(site.operation)
    bound = site.builder.prover.bound(start)
    if bound.least != bound.most or bound.least < 0:
        raise _unbounded(site)
    return int(bound.least)


def _following(
    site: Site, x: Signal, indices: Signal, update: Signal, positions: Signal, column: int, size: int
) -> Signal:
    """Each frame of the update lands provably near its own place in the stream, as in overlap-add."""
    target, pace = site.plain(x, x.clock.axis), site.plain(indices, indices.clock.axis)
    arrived = min(pace.ready, site.plain(update, update.clock.axis).ready)
    coming, pulses = pulse_of(pace.rate, arrived)
    low, high = site.builder.prover.bound(positions, (coming,)).along(target.rate)
    if not math.isfinite(high - low) or site.params["mode"] == GatherScatterMode.CLIP:
        raise _unbounded(site, misfit=not positions.live)
    low, high = (int(edge) - pulses * target.rate for edge in (low, high + size - 1))
    earlier = (high - low) // target.rate
    read = Window(pace.rate, arrived - earlier * pace.rate, arrived + pace.rate)
    band = Band(Window(target.rate, low, low + target.rate), read)
    count, end, margin = site.extent(1, pace.axis), site.extent(0, target.axis), size - 1

    def frames(step: Step, windows: Windows, array: Any, places: Any, rows: Any) -> Any:
        (window,), wanted = windows, places[..., column].astype(jnp.int32)
        own = step.frames(band.reads(window))
        lands = choose(
            (own >= 0) & (own < step.length(count)) if step.flush else own >= 0, pace.axis, wanted >= 0, False
        )
        if step.flush:
            lands &= wanted + size <= step.length(end)
        local = jnp.where(lands, wanted - step.frame(window.rate, window.start - margin), -1)
        wide = site.bind(
            cut(array, target.axis, -margin, window.size + margin),
            with_column(places.astype(jnp.int32), column, local),
            rows,
            mode=GatherScatterMode.FILL_OR_DROP,
            indices_are_sorted=False,
            unique_indices=False,
        )
        return cut(wide, target.axis, margin, margin + window.size)

    def taps(windows: Windows) -> list[Windows]:
        return [windows, *[(band.reads(windows[0]),)] * 2]

    # An update that hangs over the end is dropped whole, so its first frames have to wait for its last.
    ready = min(low, target.ready, target.extra - margin)
    return site.signal([x, indices, update], taps, frames, [site.clock(target.axis, ready)])


def _unbounded(site: Site, misfit: bool = False) -> Refusal:
    return site.refuse(
        f"the frames that it updates along {site.time} are neither a fixed run nor provably near their "
        "source. Use a slice with a constant start, or indices computed from positions (jnp.arange).",
        misfit=misfit,
    )
