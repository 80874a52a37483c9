"""Padding and concatenation: what comes before the first frame of a sequence, and after its last."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from jaxrt.graph.axes import changed
from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.ends import Ends
from jaxrt.pulse.build.site import Site, pulse_rule
from jaxrt.pulse.signals.signal import Clock, Extent, Gap, Signal, Tail, Window, Windows
from jaxrt.pulse.signals.step import StepContext
from jaxrt.pulse.signals.views import masked, overlaid, repeated, retimed, shifted, stretched, view


def number(site: Site, x: Signal) -> Any:
    """The value of a signal that is the same constant everywhere, or else the signal."""
    if x.live or x.learned or not isinstance(x.dtype, np.dtype):
        return x
    value = site.proved(x).value
    return x if value is None else np.asarray(value).astype(x.dtype)


def spread_out(window: Window, gap: int, rate: int) -> tuple[Window, int, int]:
    """The frames that fall in a window once they are `gap` apart, and the padding on its two sides."""
    first = -(-window.start // gap)
    last = max((window.stop - 1) // gap, first)
    read = Window(rate if window.rate else 0, first, last + 1)
    return read, first * gap - window.start, window.stop - 1 - last * gap


@pulse_rule("pad")
def _pad(site: Site, x: Signal, fill: Signal) -> Signal:
    config = [tuple(map(int, sides)) for sides in site.params["padding_config"]]
    within = [(0, 0, 0) if axis in site.rates() else sides for axis, sides in enumerate(config)]
    if any(axis not in site.rates() for axis in x.axes):
        raise site.refuse(f"it pads {site.time} to a fixed size. Pad by a fixed amount.", misfit=True)
    if any(any(sides) for sides in within):
        shape = tuple(x.shape[a] if a in site.rates() else size for a, size in enumerate(site.output.shape))
        x = site.signal(
            [x, fill],
            lambda windows: [windows, ()],
            lambda step, windows, array, filler: site.bind(array, filler, padding_config=tuple(within)),
            x.clocks,
            cheap=True,
            framewise=True,
            bound=site.bound([x, fill]),
        ).but(shape=shape)
    for axis in site.rates():
        if axis not in x.axes:
            x = _lengthened(site, x, fill, axis, config[axis])
        elif any(config[axis]) or _pads_remainder(site, axis):
            x = _padded(site, x, fill, site.plain(x, axis), config[axis])
    return x


def _pads_remainder(site: Site, axis: int) -> bool:
    """Whether a pad that does nothing to whole pulses fills up a last part of one."""

    def idle(twin: Twin) -> bool:
        operation = twin.operation(site.operation)
        return bool(operation.inputs[0].shape[axis] == operation.outputs[0].shape[axis])

    if not all(map(idle, site.builder.reference.remainders)):
        return True
    site.expect(idle)
    return False


def _padded(site: Site, x: Signal, fill: Signal, source: Clock, sides: tuple[int, ...]) -> Signal:
    axis, index, (low, _, interior) = source.axis, x.axes.index(source.axis), sides
    gap = interior + 1
    clock = site.clock(axis, source.ready * gap + low)
    if clock.rate != source.rate * gap:
        raise site.refuse(f"how much it pads grows with {site.time}. Pad by a fixed amount.")
    x = masked(x, axis, site.extent(0, axis), number(site, fill), before=low > 0)
    if not interior:
        x = shifted(x, axis, -low)
        return x.but(clocks=retimed(x, clock))

    def taps(windows: Windows) -> list[Windows]:
        return [changed(windows, index, spread_out(windows[index].shifted(-low), gap, source.rate)[0]), ()]

    def frames(step: StepContext, windows: Windows, array: Any, filler: Any) -> Any:
        _, before, after = spread_out(windows[index].shifted(-low), gap, source.rate)
        return lax.pad(array, filler, changed([(0, 0, 0)] * array.ndim, axis, (before, after, interior)))

    return view(x, taps, frames, inputs=(x, fill), clocks=retimed(x, clock))


def _lengthened(site: Site, x: Signal, fill: Signal, axis: int, sides: tuple[int, ...]) -> Signal:
    """A few frames, and then padding for as long as the sequence is."""
    if sides[2]:
        raise site.refuse(f"it spreads a fixed number of frames over {site.time}.")
    start, patch = sides[0], stretched(x, site.clock(axis), lambda step: sides[0])
    return overlaid(repeated(fill, patch), patch, axis, start, start + x.shape[axis])


@pulse_rule("concatenate")
def _concatenate(site: Site, *parts: Signal) -> Signal | list[Signal]:
    axis = site.params["dimension"]
    timed = [index for index, part in enumerate(parts) if axis in part.axes]
    if not timed:
        return site.per_frame(*parts)
    if len(timed) > 1:
        raise site.refuse(
            f"it puts one sequence after another along {site.time}, so the second has to wait for the end "
            "of the first. Join them on another axis."
        )
    if not isinstance(site.output.dtype, np.dtype):
        raise site.refuse(f"it joins random keys along {site.time}. Join what they are made from.")
    (middle,) = timed
    body, sizes = parts[middle], [part.shape[axis] for part in parts]
    lead, end = sum(sizes[:middle]), site.extent(middle, axis)
    x = shifted(body, axis, -lead)
    clock, gap = site.clock(axis, site.plain(x, axis).ready), None
    for index, part in enumerate(parts[:middle]):
        start = sum(sizes[:index])
        if part.tails:
            gap = Gap(start + sizes[index], part.tails[0].refusal)
        # Before the first frame, a history already holds zeros.
        if part.tails or not (Ends.of(site.builder).is_quiet(body) and _is_zero(site, part)):
            x = overlaid(x, _early(part, clock, start), axis, start, start + sizes[index])
    for index, part in enumerate(parts[middle + 1 :], middle + 1):
        start = lead + sum(sizes[middle + 1 : index])
        patch = stretched(part, clock, lambda step, start=start: step.length(end) + start)  # type: ignore[misc]
        x = overlaid(x, patch, axis, (end, start), (end, start + sizes[index]))
        for tail in part.tails:
            if tail.source is not body:
                clock = replace(clock, ready=min(clock.ready, start + ready_for(site, tail, end)))
    if gap is not None and len(x.clocks) > 1:
        raise gap.refusal
    return x.but(clocks=retimed(x, clock), gap=gap)


def _is_zero(site: Site, x: Signal) -> bool:
    value = number(site, x)
    return not isinstance(value, Signal) and bool(value == 0)


def _early(part: Signal, clock: Clock, start: int) -> Signal:
    """A leading part as a signal. The first frames of another signal need not be waited for all at once."""
    if part.prefix_of is not None:
        source, first = part.prefix_of
        moved = shifted(source, clock.axis, first - start)
        if moved.clock.rate == clock.rate and moved.clock.ready >= clock.ready:
            return moved
    return stretched(part, clock, lambda step: start)


def ready_for(site: Site, tail: Tail, end: Extent) -> int:
    """How ready a signal may be, if from the length `end` on it is made of the last frames of another."""
    source = tail.source.clock
    lag = tail.extent.extra - tail.spare - source.ready
    if source.rate != end.rate:
        return end.extra - (math.ceil(lag / source.rate) + 1) * end.rate
    apart = tail.extent.extra - end.extra
    site.expect(lambda twin: tail.extent.measure(twin) - end.measure(twin) <= apart)
    return end.extra + 1 - lag
