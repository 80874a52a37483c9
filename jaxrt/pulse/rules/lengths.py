"""The few things that can be done with the length of a stream, or with frames that need its future.

Both are refusals. The rules here find the cases in which they turn out not to matter.
"""

import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Value
from jaxrt.graph.axes import changed
from jaxrt.graph.kinds import COMPARISONS
from jaxrt.pulse.build.constants import Length, fixed
from jaxrt.pulse.build.site import RULES, Site, rescue_rule
from jaxrt.pulse.proofs.band import largest, pulse_of
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Gap, Known, Refusal, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext


@rescue_rule("select_n")
def _select(site: Site, which: Known, *cases: Known) -> Known | list[Signal] | None:
    """Indexing tests `i < 0` to add the length, and a mask hides the frames that a roll brings round."""
    if isinstance(which, Refusal) or which.gap:
        return None
    if (always := site.proved(which).value) is not None:
        return cases[int(always)]
    if len(which.clocks) != 1 or len(cases) != 2:
        return None
    for index, (x, other) in enumerate((cases, cases[::-1])):
        if isinstance(other, Refusal) or other.gap:
            continue
        if isinstance(x, Refusal):
            start = _settles(site, which, 1 - index)
            if start is None:
                return None
            # One at a time, the first frames may turn out not to take the refused case either.
            firsts = (site.proved(which, Window(0, i, i + 1)) for i in range(start))
            if all(first.is_exactly(1 - index) for first in firsts):
                return other
            return other.but(gap=Gap(start, x.blame(site.operation)))
        if x.gap and _is_at_first(site, which, x.gap, 1 - index):
            return site.per_frame(which, *(case.but(gap=None) if case is x else other for case in cases))
    return None


def _settles(site: Site, x: Signal, value: int) -> int | None:
    """The frame from which a signal is always `value`."""
    rate = x.clock.rate
    start = largest(lambda k: site.proved(x, Window(rate, -k, rate - k)).is_exactly(value), 0)
    return None if start is None else -start


def _is_at_first(site: Site, x: Signal, gap: Gap, value: int) -> bool:
    return len(x.clocks) == 1 and site.proved(x, Window(0, 0, gap.frames)).is_exactly(value)


@rescue_rule("mul")
def _times_zero(site: Site, a: Known, b: Known) -> list[Signal] | None:
    if isinstance(a, Signal) and isinstance(b, Signal):
        for x, mask in ((a, b), (b, a)):
            if x.gap and not mask.gap and x.axes == mask.axes and _is_at_first(site, mask, x.gap, 0):
                return site.per_frame(x.but(gap=None), mask)
    return None


def _scalar(site: Site, x: Known) -> float | None:
    if isinstance(x, Refusal) or x.clocks or x.live or math.prod(x.shape) != 1:
        return None
    return site.proved(x).value


@rescue_rule("add", "sub")
def _shift_length(site: Site, a: Known, b: Known) -> Length | None:
    sign = 1 if site.operation.kind == "add" else -1
    for x, other in ((a, b), (b, a))[: 2 if sign > 0 else 1]:
        if isinstance(x, Length) and (by := _scalar(site, other)) is not None:
            return Length(site.operation, x.symbol, x.extent, x.shift + sign * by)
    return None


@rescue_rule("broadcast_in_dim", "reshape", "squeeze", "stage")
def _same_length(site: Site, x: Known) -> Length | None:
    return x if isinstance(x, Length) and site.output.size == 1 else None


@rescue_rule("convert_element_type")
def _convert(site: Site, x: Known) -> Known | None:
    dtype = np.dtype(site.output.dtype)
    if isinstance(x, Length):
        return x if dtype.itemsize >= 4 and (dtype.kind == "f" or x.shift % 1 == 0) else None
    return _nearest(site) if dtype.kind == "i" else None


def _nearest(site: Site) -> Signal | None:
    """`floor((i + 0.5) * m / n)`, with which `jax.image.resize` picks frames, in whole numbers."""
    scaled = ("div", ("mul", ("add", ("iota",), "half"), "above"), "below")
    if not (found := site.builder.matcher.match(site.operation.inputs[0], ("floor", scaled))):
        return None
    source, half, above, below = (site.builder.known[found[x]] for x in (("iota",), "half", "above", "below"))
    if not (isinstance(above, Length) and isinstance(below, Length) and isinstance(source, Signal)):
        return None
    if len(source.shape) != 1 or _scalar(site, half) != 0.5:
        return None
    ratio = Fraction(above.extent.rate, below.extent.rate)
    site.expect(lambda t: above.extent.measure(t) == ratio * below.extent.measure(t))
    up, down = ratio.numerator, ratio.denominator
    pace = source.clock.rate * up  # In `down` pulses.

    def frames(step: StepContext, windows: Windows) -> Any:
        whole, rest = jnp.divmod(step.frames(windows[0]), down)
        picked = whole * up + (2 * rest + 1) * up // (2 * down)
        return step.lapped(picked, pace, down, site.output.dtype).astype(site.output.dtype)

    def bound(prover: Any, windows: Windows) -> bounds.Bound:
        rate, start, stop = windows[0]
        low, high = ((2 * frame + 1) * up // (2 * down) for frame in (start, stop - 1))
        return bounds.moving(float(rate * ratio), low, high, 0)

    return site.signal(
        (), lambda _: (), frames, source.clocks, bound=bound, pace=-(-pace // down), period=down
    )


@rescue_rule(*COMPARISONS, "min", "clamp")
def _against_length(site: Site, *inputs: Any) -> Known | list[Signal] | None:
    """A position compared with the length: the result is final once the stream is sure to be longer."""
    places = [index for index, x in enumerate(inputs) if not isinstance(x, Signal) or x.gap]
    kind = site.operation.kind
    if len(places) != 1 or not isinstance(length := inputs[places[0]], Length):
        return None
    if kind == "clamp" and places != [2]:
        return None
    place, extent = places[0], length.extent
    other = inputs[1] if kind == "clamp" else inputs[1 - place]
    assert isinstance(other, Signal)
    value = site.operation.inputs[place]
    if (number := _scalar(site, other)) is not None and kind != "clamp":
        # Only a very short stream can be shorter than a constant that this trace is longer than.
        if extent.rate * site.builder.pulses + extent.extra + length.shift <= number:
            return None
        site.expect(lambda twin: extent.measure(twin) + length.shift > number)
        return site.per_frame(
            *changed(inputs, place, fixed(np.full(value.shape, number + 1, value.dtype), value.dtype))
        )
    if len(other.clocks) != 1 or other.clock.fold > 1:
        return None
    # These give the same result for a position at the length as for one below it.
    inclusive = kind in ("min", "clamp") or (kind, place) in (("le", 1), ("gt", 1), ("ge", 0), ("lt", 0))

    def settled_by(ready: int) -> bool:
        window, pulses = pulse_of(other.clock.rate, ready)
        highest = site.proved(other, window).along(extent.rate)[1]
        least = extent.rate * (pulses + 1) + extent.extra + length.shift
        return highest <= least if inclusive else highest < least

    ready = largest(settled_by, other.clock.ready)
    if ready is None:
        return None
    return RULES[kind](site, *changed(inputs, place, _length_beside(site, length, value, other, ready)))  # type: ignore[no-any-return]


def _length_beside(site: Site, length: Length, value: Value, other: Signal, ready: int) -> Signal:
    """The length, as a signal that holds back the frames of `other` until they cannot be affected by it."""
    extent, clock = length.extent, other.clock

    def frames(step: StepContext, windows: Windows) -> Any:
        whole = step.lapped(step.length(extent), extent.rate, dtype=value.dtype)
        number = whole.astype(value.dtype) + np.asarray(length.shift).astype(value.dtype)
        return number.reshape(value.shape)

    def bound(prover: Any, windows: Windows) -> bounds.Bound:
        # The stream is at least long enough for the window's first frame to exist.
        pulses = -((clock.extra - windows[0].start - 1) // clock.rate) - (site.builder.size > 1)
        low = extent.rate * pulses + extent.extra + length.shift
        return bounds.moving(extent.rate if windows[0].rate else 0, low, bounds.INF, 0)

    site.expect(lambda twin: extent.measure(twin) + length.shift >= 0)
    held = site.clock(clock.axis, ready)
    return Signal(other.shape, value.dtype, (held,), (), lambda _: (), frames, bound, pace=extent.rate)
