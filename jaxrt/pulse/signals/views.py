"""The building blocks that rules share: masks, shifts, latches and recurrences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from jaxrt.graph.axes import changed
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import of_data
from jaxrt.pulse.signals.buffers import buffer
from jaxrt.pulse.signals.signal import (
    Clock,
    Extent,
    Leaf,
    Signal,
    Tail,
    Window,
    Windows,
    aligned,
    settled,
    waiting,
)
from jaxrt.pulse.signals.step import StepContext, choose, cut, take

Place = int | tuple[Extent, int]
"""A frame: counted from the start, or a number of frames after a length."""


def retimed(x: Signal, clock: Clock) -> tuple[Clock, ...]:
    """The clocks of `x`, with `clock` in place of the one on the same axis."""
    return tuple(clock if own.axis == clock.axis else own for own in x.clocks)


def view(x: Signal, taps: Callable[..., Any], compute: Callable[..., Any], **changes: Any) -> Signal:
    """A signal like `x`, made of its entries, that is computed for each window that is read."""
    changes.setdefault("bound", lambda prover, windows, *inputs: bounds.hull(*inputs))
    made = Signal(x.shape, x.dtype, x.clocks, (x,), taps, compute, repeated=x.repeated).but(**changes)
    return settled(made, view=True)


def masked(x: Signal, axis: int, end: Extent, fill: Any, *, before: bool = True) -> Signal:
    """`x` with `fill`, a number or a scalar signal, in the frames before the first and from `end` on."""
    index, given = x.axes.index(axis), isinstance(fill, Signal)
    # A history starts out as zeros, so zeros in front cost nothing.
    before = before and not (x.quiet and not given and np.asarray(fill) == 0)

    def frames(step: StepContext, windows: Windows, array: Any, filler: Any = fill) -> Any:
        window, inside = windows[index], None
        if before and window.start < 0:
            inside = step.frames(window) >= 0
        if step.flush:
            within = step.frames(window) < step.length(end)
            inside = within if inside is None else inside & within
        return array if inside is None else choose(inside, axis, array, filler)

    def bound(prover: Any, windows: Windows, *inputs: bounds.Bound) -> bounds.Bound:
        return bounds.hull(*inputs) if given else bounds.hull(*inputs, of_data(fill))

    inputs = (x, fill) if given else (x,)
    clocks = retimed(x, replace(x.clocks[index], uniform=False))
    return view(x, aligned(inputs), frames, inputs=inputs, bound=bound, clocks=clocks)


def repeated(fill: Signal, like: Signal) -> Signal:
    """A signal with the shape and the time axes of `like`, and the scalar `fill` everywhere."""

    def frames(step: StepContext, windows: Windows, scalar: Any) -> Any:
        return lax.broadcast(scalar, like.shape_at(windows))

    clocks = tuple(replace(clock, uniform=True) for clock in like.clocks)
    return view(like, lambda windows: [()], frames, inputs=(fill,), clocks=clocks)


def shifted(x: Signal, axis: int, frames: int) -> Signal:
    """The signal whose frame `i` is frame `i + frames` of `x`."""
    index = x.axes.index(axis)
    clock = x.clocks[index]
    return view(
        x,
        lambda windows: [changed(windows, index, windows[index].shifted(frames))],
        lambda step, windows, array: array,
        clocks=retimed(
            x, replace(clock, ready=min(clock.ready, clock.extra) - frames, extra=clock.extra - frames)
        ),
    )


def stretched(x: Signal, clock: Clock, first: Callable[[StepContext], Any]) -> Signal:
    """Lays an axis of fixed size along time, from the frame `first(step)` on. Its ends repeat."""
    clocks = tuple(sorted((*x.clocks, clock), key=lambda own: own.axis))
    index = clocks.index(clock)

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        if array is None:  # It is made from the last frames, and this is no flush.
            return np.zeros(made.shape_at(windows), x.dtype)
        return take(array, step.frames(windows[index]) - first(step), clock.axis)

    made = view(x, lambda windows: [windows[:index] + windows[index + 1 :]], frames, clocks=clocks)
    return made


def overlaid(base: Signal, patch: Signal, axis: int, start: Place, stop: Place) -> Signal:
    """`base` with the frames of `patch` from `start` up to `stop`. The caller says when it is final."""
    index = base.axes.index(axis)

    def is_past(window: Window) -> bool:
        return isinstance(stop, int) and window.start >= stop

    def frames(step: StepContext, windows: Windows, under: Any, over: Any) -> Any:
        window = windows[index]
        if is_past(window) or not (step.flush or isinstance(start, int)):
            return under
        inside = step.frames(window) < locate(step, stop)
        if not isinstance(start, int) or window.start < start:
            inside &= step.frames(window) >= locate(step, start)
        return choose(inside, axis, over, under)

    def bound(prover: Any, windows: Windows, under: bounds.Bound, over: bounds.Bound) -> bounds.Bound:
        window = windows[index]
        if is_past(window):
            return under
        if isinstance(start, int) and isinstance(stop, int):
            if not window.rate and start <= window.start and window.stop <= stop:
                return over
            # The window meets the patch in the first few pulses only.
            drift = under.slope * ((stop - window.start) // window.rate) if window.rate else 0
            low, high = over.least - max(drift, 0), over.most - min(drift, 0)
            over = bounds.moving(under.slope, low, high, over.least, over.most)
        return bounds.hull(under, over)

    others = {clock.axis: clock.ready for clock in patch.clocks if clock.axis != axis}
    clocks = tuple(
        replace(c, ready=min(c.ready, others.get(c.axis, c.ready)), uniform=False) for c in base.clocks
    )
    return view(
        base, lambda windows: [windows, windows], frames, inputs=(base, patch), bound=bound, clocks=clocks
    )


def locate(step: StepContext, place: Place) -> Any:
    return place if isinstance(place, int) else step.length(place[0]) + place[1]


def first_frames(x: Signal, start: int, stop: int) -> Signal:
    """The frames from `start` up to `stop` of a signal with one time axis, kept once they have passed."""
    latch = _latch(x, stop - start, lambda step: start, 0, ())
    due = -((latch.clock.ready - stop) // latch.clock.rate)
    return _latched(latch, due=due, prefix_of=(x, start))


def last_frames(x: Signal, count: int, tail: Tail) -> Signal:
    """The `count` frames that end `tail.spare` frames before the end of `x`. Only a flush has them."""
    back = count + tail.spare

    def first(step: StepContext) -> Any:
        return step.length(tail.extent) - back

    reach = back + max(x.due - 1, 0) * x.clock.rate + max(x.clock.ready - x.clock.extra, 0)
    return _latched(_latch(x, count, first, reach, (tail,)), due=x.due, tails=(tail,))


def _latch(
    x: Signal, count: int, first: Callable[[StepContext], Any], reach: int, tails: tuple[Tail, ...]
) -> Signal:
    leaf, axis = buffer("edge", x, count), x.clock.axis

    def keep(step: StepContext, windows: Windows, array: Any) -> Any:
        frames = np.arange(count, dtype=np.int32) + first(step)
        frames = frames - step.frame(windows[0].rate, windows[0].start - reach)
        here = (frames >= 0) & (frames < array.shape[axis])
        step.updates[leaf] = choose(here, axis, take(array, frames, axis), step.state[leaf])
        return step.updates[leaf]

    def taps(windows: Windows) -> list[Windows]:
        return [(windows[0]._replace(start=windows[0].start - reach),)]

    latch = Signal(leaf.initial.shape, x.dtype, x.clocks, (x,), taps, keep, eager=True, leaves=(leaf,))
    # A tail is not delayed until it is due: it looks back far enough to take its frames again.
    return latch.but(live=True, tails=tails) if tails else settled(latch.but(live=True))


def _latched(latch: Signal, **more: Any) -> Signal:
    return Signal(
        latch.shape, latch.dtype, (), (latch,), lambda _: [()], lambda step, _, kept: kept, live=True
    ).but(**more)


def continued(
    x: Signal, end: Extent, skip: int, count: int, back: Callable[[Any], Any]
) -> tuple[Signal, Signal]:
    """`x`, in which frame `end + i` is the one `back(i)` before the last, from `i = skip` on.

    The second signal keeps the last `count` frames for that. It is no input of the first, whose readers
    so keep the fingerprints of their state, and must be run by making an output wait for it.
    """
    clock, leaf = x.clock, replace(buffer("last", x, count), optional=True)
    # Frames that were made before `x` was due are taken again.
    start = min(clock.base, waiting(clock, x.due).ready)

    def keep(step: StepContext, windows: Windows, new: Any) -> Any:
        old, advance, size = step.state[leaf], step.pulses * clock.rate, new.shape[clock.axis]
        if step.flush:
            before, after = (
                lax.min(step.length(end), step.frame(clock.rate, clock.ready + by)) for by in (0, advance)
            )
            places = lax.iota(np.int32, count) + (after - before)
            fresh = places + (before - count - step.frame(clock.rate, start))
            kept = choose(fresh >= 0, clock.axis, take(new, fresh, clock.axis), take(old, places, clock.axis))
        elif size < count:
            kept = lax.concatenate([cut(old, clock.axis, advance, advance + count - size), new], clock.axis)
        else:
            kept = cut(new, clock.axis, size - count, size)
        step.updates[leaf] = kept
        return kept

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        if not step.flush:
            return array
        beyond = step.frames(windows[0]) - step.length(end)
        added = take(step.updates[leaf], count - 1 - back(beyond), clock.axis)
        return choose(beyond < skip, clock.axis, array, added)

    def taps(windows: Windows) -> list[Windows]:
        return [(windows[0]._replace(start=start),)]

    keeper = Signal(
        leaf.initial.shape, x.dtype, x.clocks, (x,), taps, keep, eager=True, leaves=(leaf,), live=True
    )
    bound = {"bound": lambda prover, windows, _: prover.bound(x)}
    return view(x, aligned([x]), frames, clocks=(replace(clock, uniform=False),), **bound), keeper


def stateful(
    inputs: Sequence[Signal], clock: Clock, leaves: Sequence[Leaf], compute: Callable[..., Any]
) -> Signal:
    """A signal that gets the fresh frames of `inputs` in every step, and can return anything."""

    made = Signal((), np.dtype(bool), (clock,), tuple(inputs), aligned(inputs), compute, leaves=tuple(leaves))
    return settled(made.but(eager=True, live=True))


def result_of(source: Signal, index: int, like: Any, axis: int) -> Signal:
    """One of the arrays that a stateful signal returns, as a signal with time on `axis`."""
    base = source.clock.base

    def frames(step: StepContext, windows: Windows, results: Any) -> Any:
        return cut(results[index], axis, windows[0].start - base, windows[0].stop - base)

    clocks = (replace(source.clock, axis=axis, uniform=False),)
    return settled(Signal(like.shape, like.dtype, clocks, (source,), lambda _: [()], frames))


def fault(x: Signal, end: Extent, happened: Callable[[Any], Any]) -> Signal:
    """A signal that is true in a step where `happened(frames of x)` holds anywhere in a real frame."""

    def check(step: StepContext, windows: Windows, array: Any) -> Any:
        frames = step.frames(windows[0])
        real = (frames >= 0) & (frames < step.length(end))
        return choose(real, x.clock.axis, happened(array), False).any()

    return stateful([x], x.clock, (), check)
