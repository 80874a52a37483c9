"""Operations that move entries between axes, and positions."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from jax import lax

from jaxrt.pulse.build.site import AxisMap, Site, pulse_rule
from jaxrt.pulse.rules.framewise import dropping
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Clock, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext, cut


def _moved(site: Site, x: Signal, axes: AxisMap, repeats: bool = False, **more: Any) -> Signal:
    """What is repeated is not stored, so that a cache holds each key once."""
    repeated = repeats or x.repeated
    (result,) = site.per_frame(x, axes=axes, view=repeated, **more)
    return result.but(repeated=True) if repeated else result


@pulse_rule("iota")
def _positions(site: Site) -> Signal:
    along, axes = site.params["dimension"], list(site.rates())
    if along not in axes:
        (x,) = site.per_frame(compute=lambda shape: site.bind(shape=shape), spreads=True)
        return x.but(bound=lambda prover, windows: bounds.between(0, site.output.shape[along] - 1))
    index, clocks = axes.index(along), [site.clock(axis, uniform=axis != along) for axis in axes]

    def frames(step: StepContext, windows: Windows) -> Any:
        dtype = site.output.dtype
        positions = lax.convert_element_type(step.positions(windows[index], dtype), dtype)
        return lax.broadcast_in_dim(positions, made.shape_at(windows), (along,))

    def bound(prover: Any, windows: Windows) -> bounds.Bound:
        rate, start, stop = windows[index]
        own = clocks[index]
        # Without a capacity, a position runs on past the horizon, and a window of all frames with it.
        last = (site.builder.capacity or 2**31) * own.rate + max(own.extra, 0)
        stop = max(stop, last) if not rate and stop >= prover.horizon * own.rate else stop
        return bounds.moving(rate, start, stop - 1, 0, max(last, start))

    made = site.signal((), lambda _: (), frames, clocks, bound=bound, pace=clocks[index].rate)
    return made


@pulse_rule("empty", "empty2")
def _empty(site: Site) -> list[Signal]:
    return site.per_frame(compute=lambda shape: lax.full(shape, 0, site.output.dtype), spreads=True)


@pulse_rule("broadcast_in_dim")
def _broadcast(site: Site, x: Signal) -> Signal:
    places = site.params["broadcast_dimensions"]
    return _moved(
        site,
        x,
        lambda index, axis: int(places[axis]),
        repeats=site.output.size > site.operation.inputs[0].size,
        compute=lambda shape, array: site.bind(array, shape=shape),
        spreads=True,
    )


@pulse_rule("transpose")
def _transpose(site: Site, x: Signal) -> Signal:
    return _moved(site, x, lambda index, axis: list(site.params["permutation"]).index(axis))


@pulse_rule("squeeze")
def _squeeze(site: Site, x: Signal) -> Signal:
    return _moved(site, x, dropping(site.params["dimensions"]))


@pulse_rule("stack")
def _stack(site: Site, *inputs: Signal) -> list[Signal]:
    return site.per_frame(*inputs, axes=lambda index, axis: axis + int(axis >= site.params["axis"]))


@pulse_rule("unstack")
def _unstack(site: Site, x: Signal) -> list[Signal]:
    return site.per_frame(x, axes=dropping([site.params["axis"]]))


@pulse_rule("reshape")
def _reshape(site: Site, x: Signal) -> Signal:
    before, after, axes = site.operation.inputs[0].shape, site.output.shape, list(site.rates())
    if len(axes) != len(x.clocks):
        raise _scrambles(site)
    if _blocks(before, x.axes) == _blocks(after, tuple(axes)):
        return _moved(
            site,
            x,
            lambda index, axis: axes[x.axes.index(axis)],
            compute=lambda shape, array: site.bind(array, new_sizes=shape),
        )
    return _regrouped(site, x, tuple(axes))


def _blocks(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[int]:
    """The sizes of the time axes, and of the runs of other axes around them."""
    edges = zip((-1, *axes), (*axes, len(shape)), strict=True)
    return [*(shape[axis] for axis in axes), *(math.prod(shape[a + 1 : b]) for a, b in edges)]


def _regrouped(site: Site, x: Signal, axes: tuple[int, ...]) -> Signal:
    """Both sides are `rows` sequences of entries. They differ in the entries to a frame, or in the fold."""
    outer, *inners = _blocks(site.operation.inputs[0].shape, x.axes)[len(axes) :]
    new_outer, *new_inners = _blocks(site.output.shape, axes)[len(axes) :]
    first = x.clocks[0]
    if first.uniform and first.fold == 1 and new_outer > outer and first.rate % (new_outer // outer) == 0:
        first = replace(first, fold=new_outer // outer)
    rows = outer * first.fold
    if not all(inners) or rows % new_outer:
        raise _scrambles(site)
    folds = [rows // new_outer, *[1] * (len(axes) - 1)]
    runs = [_Run(*parts) for parts in zip((first, *x.clocks[1:]), inners, new_inners, folds, strict=True)]
    clocks = [run.clock(site, axis) for run, axis in zip(runs, axes, strict=True)]
    if len(axes) > 1 and any(
        c.fold > 1 or r.source.fold > 1 or c.rate * r.after != r.source.rate * r.before
        for c, r in zip(clocks, runs, strict=True)
    ):
        raise _scrambles(site)

    def taps(windows: Windows) -> list[Windows]:
        return [tuple(run.read(window) for run, window in zip(runs, windows, strict=True))]

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        sizes = [
            read.size // run.source.fold * run.before
            for run, read in zip(runs, taps(windows)[0], strict=True)
        ]
        for index, (run, window) in enumerate(zip(runs, windows, strict=True)):
            start, stop = run.entries(window)
            if stop - start != sizes[index]:
                skipped = start % run.before
                array = cut(array.reshape(rows, *sizes), index + 1, skipped, skipped + stop - start)
                sizes[index] = stop - start
        return array.reshape(made.shape_at(windows))

    def bound(prover: Any, windows: Windows, given: bounds.Bound) -> bounds.Bound:
        return given

    more: dict[str, Any] = {"bound": bound, "repeated": x.repeated, "framewise": inners == new_inners}
    made = site.signal([x], taps, frames, clocks, view=x.repeated, cheap=True, **more)
    return made


class _Run(NamedTuple):
    """A time axis in a reshape, which has `before` entries to a frame and is to have `after`."""

    source: Clock
    before: int
    after: int
    fold: int

    def clock(self, site: Site, axis: int) -> Clock:
        ready = self.source.ready // self.source.fold * self.before // self.after * self.fold
        uniform = self.source.uniform and (self.fold, self.before) == (self.source.fold, self.after)
        return site.clock(axis, ready, fold=self.fold, uniform=uniform)

    def entries(self, window: Window) -> tuple[int, int]:
        return window.start // self.fold * self.after, window.stop // self.fold * self.after

    def read(self, window: Window) -> Window:
        (start, stop), fold = self.entries(window), self.source.fold
        return Window(
            window.rate and self.source.rate, start // self.before * fold, -(-stop // self.before) * fold
        )


def _scrambles(site: Site) -> Exception:
    return site.refuse(
        f"where it puts a frame depends on {site.time}, which is not known until the stream ends. "
        "Split time into blocks of a fixed size, as in x.reshape(batch, -1, size, width).",
        misfit=True,
    )
