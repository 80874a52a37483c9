"""Updates with `.at[]`: within each frame, or on a run of frames."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from jaxrt.graph.axes import window_axes
from jaxrt.graph.kinds import SCATTERS
from jaxrt.pulse.build.constants import Length, fixed
from jaxrt.pulse.build.site import Site, pulse_rule, rescue_rule
from jaxrt.pulse.rules.edges import ready_for
from jaxrt.pulse.rules.indices import columns, counted, own_rows, with_column, zeroed
from jaxrt.pulse.rules.overlap import following, unbounded
from jaxrt.pulse.signals.bounds import Bound, hull
from jaxrt.pulse.signals.signal import Clock, Known, Refusal, Signal, Windows, settled
from jaxrt.pulse.signals.views import Place, locate, overlaid, shifted, stretched, view


@pulse_rule(*SCATTERS)
@rescue_rule(*SCATTERS)
def _scatter(site: Site, x: Known, indices: Known, update: Known) -> Signal | None:
    if isinstance(x, Refusal) or isinstance(update, Refusal) or update.gap:
        return None
    numbers, parts = site.params["dimension_numbers"], columns(site, indices)
    kept = list(windows := window_axes(site.operation))
    rows = [axis for axis in range(len(update.shape)) if axis not in numbers.update_window_dims]
    batches = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    indexed = {axis: column for column, axis in enumerate(numbers.scatter_dims_to_operand_dims)}

    def axes(index: int, axis: int) -> int | None:
        if index == 2 and axis not in rows:
            return kept[list(numbers.update_window_dims).index(axis)]
        place: int | None = batches.get(rows.index(axis) if index == 2 else axis)
        return place if index else axis

    extras = {clock.axis: clock.extra for clock in update.clocks}
    partial = [
        c.axis
        for c in x.clocks
        if c.axis not in batches.values() and extras.get(windows.get(c.axis, -1)) != c.extra
    ]
    if not partial:
        return site.per_frame(*_sound(x, indices, update), axes=axes)[0]
    if len(partial) > 1 or (len(x.clocks) > 1 and site.rates(site.operation.inputs[1])):
        raise _two_axes(site)
    axis, column = partial[0], indexed.get(partial[0])
    if column is not None and axis not in windows and (along := own_rows(site, x, parts, column)) is not None:
        return site.per_frame(
            *_sound(x, zeroed(site, parts, column), update),
            axes=lambda index, own: axis if own == (axis, along, rows[along])[index] else None,
            compute=lambda shape, array, places, new: site.bind(array, counted(places, column, along), new),
        )[0]
    if site.rates(site.operation.inputs[1]):
        x, indices, update, *signals = _sound(x, indices, update, *parts)
        if column is None or len(indices.clocks) > 1 or update.axes != (rows[indices.clock.axis],):
            raise unbounded(site)
        size = update.shape[windows[axis]] if axis in windows else 1
        return following(site, x, indices, update, signals[column], column, size)
    sizes = [update.shape[windows[a]] if a in windows else 1 for a in range(len(x.shape)) if a != axis]
    replaces = site.operation.kind == "scatter" and sizes == [*x.shape[:axis], *x.shape[axis + 1 :]]
    if axis not in windows:
        update, numbers, windows[axis] = _with_axis(update, numbers, axis, sum(a < axis for a in kept))

    def apply(array: Any, new: Any, places: Any) -> Any:
        places = places if column is None else with_column(places, column, 0)
        return site.bind(array, places, new, dimension_numbers=numbers)

    start = fixed(np.int32(0), np.dtype(np.int32)) if column is None else parts[column]
    others = (
        [zeroed(site, parts, column)] if isinstance(start, Length) and column is not None else _sound(indices)
    )
    if site.operation.inputs[1].ndim > 1:
        raise unbounded(site)
    return _on_run(site, x, axis, update, windows[axis], start, apply, others, replaces and len(parts) == 1)


@pulse_rule("dynamic_update_slice")
@rescue_rule("dynamic_update_slice")
def _update_slice(site: Site, x: Known, update: Known, *starts: Known) -> Signal | None:
    if isinstance(x, Refusal) or isinstance(update, Refusal) or update.gap:
        return None
    partial = [c.axis for c in x.clocks if (along := update.along(c.axis)) is None or along.extra != c.extra]
    zero = fixed(np.zeros((), site.operation.inputs[2].dtype), site.operation.inputs[2].dtype)
    others = [zero if axis in x.axes else start for axis, start in enumerate(starts)]
    if not partial:
        return site.per_frame(*_sound(x, update, *others))[0]
    if len(partial) > 1:
        raise _two_axes(site)
    (axis,) = partial
    replaces = all(update.shape[a] == size for a, size in enumerate(x.shape) if a != axis)
    return _on_run(site, x, axis, update, axis, starts[axis], site.bind, _sound(*others), replaces)


def _sound(*inputs: Known) -> list[Signal]:
    """The inputs, if none of them needs the future."""
    signals = []
    for x in inputs:
        if isinstance(x, Refusal) or x.gap or x.tails:
            raise x if isinstance(x, Refusal) else x.flaw()
        signals.append(x)
    return signals


def _two_axes(site: Site) -> Refusal:
    return site.refuse(f"it picks frames on two axes of {site.time} at once. Use jnp.where and a mask.")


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
        lambda windows: [windows],
        lambda step, _, x: lax.expand_dims(x, [place]),
        clocks=tuple(replace(clock, axis=clock.axis + (clock.axis >= place)) for clock in update.clocks),
        shape=shape,
        tails=update.tails,
    )
    return wider, numbers, place


def _on_run(
    site: Site,
    x: Signal,
    axis: int,
    update: Signal,
    along: int,
    start: Known,
    apply: Callable[..., Any],
    others: list[Signal],
    replaces: bool,
) -> Signal:
    """Updates a run of frames: `apply(x, update, *others)` does so to windows that are lined up."""
    if not update.shape[along]:
        return x
    clock = site.plain(x, axis)
    first, ready = _first_frame(site, start, clock), clock.ready
    stop: Place
    if len(update.clocks) - (along in update.axes) != len(x.clocks) - 1:
        raise unbounded(site)
    if along in update.axes:
        if not isinstance(first, int) or site.plain(update, along).rate != clock.rate:
            raise unbounded(site)
        end = site.extent(1 if site.operation.kind == "dynamic_update_slice" else 2, along)
        room, offset = site.extent(0, clock.axis), first
        site.expect(lambda twin: offset + end.measure(twin) <= room.measure(twin))
        lined_up, stop = shifted(update, along, -first), (end, first)
        ready = min(ready, site.plain(lined_up, along).ready)
    else:
        lined_up = stretched(update, replace(clock, axis=along), lambda step: locate(step, first))
        if isinstance(first, int):
            stop = first + _sound(update)[0].shape[along]
            if stop - first > 1 or site.params.get("mode") in (None, GatherScatterMode.CLIP):
                _require_frames(site, clock, stop)
        else:
            stop = (first[0], first[1] + update.shape[along])
            waits = [ready_for(site, tail, first[0]) for tail in update.tails]
            ready = min(ready, *(first[1] + own for own in (first[0].extra, *waits)))
            room, (length, beyond) = site.extent(0, clock.axis), stop
            site.expect(lambda t: length.measure(t) + beyond <= room.measure(t))

    def taps(windows: Windows) -> list[Windows]:
        return [windows, windows, *[()] * len(others)]

    def bound(prover: Any, windows: Windows, old: Bound, new: Bound, *_: Bound) -> Bound:
        return new if replaces else hull(old, new)

    gap, x = x.gap, x.but(gap=None) if x.gap else x
    if gap and replaces and first == 0 and isinstance(stop, int) and stop >= gap.frames:
        gap = None
    known = bound if site.operation.kind in ("scatter", "dynamic_update_slice") else None
    patch = view(x, taps, lambda step, _, *arrays: apply(*arrays), inputs=(x, lined_up, *others), bound=known)
    result = overlaid(x, patch, clock.axis, first, stop)
    clocks = tuple(
        site.clock(axis, ready)
        if own.axis == axis
        else replace(site.join(own.axis, [own, other]), uniform=False)
        for own, other in zip(x.clocks, lined_up.clocks, strict=True)
    )
    return settled(result.but(clocks=clocks, gap=gap, repeated=False), cheap=True)


def _require_frames(site: Site, clock: Clock, count: int) -> None:
    """In a shorter sequence than that, an update is moved back, or dropped as a whole."""
    builder, room = site.builder, site.extent(0, clock.axis)
    pulses = -((clock.extra - count) // clock.rate)
    if pulses > builder.pulses - 2:
        raise site.refuse(
            f"it updates frames up to {count}, and which ones it updates in a shorter sequence depends on "
            f"{site.time}. Use jnp.where and a mask."
        )
    builder.shortest = max(builder.shortest, pulses)
    site.expect(lambda twin: room.measure(twin) >= count)


def _first_frame(site: Site, start: Known, clock: Clock) -> Place:
    if isinstance(start, Length) and start.extent.rate == clock.rate:
        return start.extent, int(start.shift)
    if isinstance(start, Refusal):
        raise start.blame(site.operation)
    frame = site.proved(_sound(start)[0]).value
    if frame is None or frame < 0:
        raise unbounded(site)
    return int(frame)
