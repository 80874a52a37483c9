"""Convolutions and pooling: each frame is a function of a window of the padded input."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxrt.graph import bind
from jaxrt.graph.axes import changed
from jaxrt.graph.kinds import POOLINGS, neutral
from jaxrt.pulse.build.site import Site, pulse_rule
from jaxrt.pulse.rules.edges import number, spread_out
from jaxrt.pulse.signals.signal import Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext, cut
from jaxrt.pulse.signals.views import masked


def sliding(
    site: Site,
    x: Signal,
    *others: Signal,
    apply: Callable[..., Any],
    span: int,
    before: int = 0,
    stride: int = 1,
    spread: int = 1,
    fill: Any = 0,
    axis: int | None = None,
) -> Signal:
    """The output of an operation whose frame `i` reads `span` frames of `x`, from `i * stride - before` on.

    `x` is the operation's first input. Its frames are first set `spread` apart, and `fill` lies between
    and around them. `apply(sides, frames, *others)` computes the operation on `frames`, with the pair of
    paddings `sides`, which is `(0, 0)` unless they are spread. Time is on `axis` of the output.
    """
    if len(x.clocks) != 1 or any(other.clocks for other in others):
        raise site.refuse(
            f"its window is as long as {site.time}, or slides over several time axes. "
            "Use a kernel of a fixed size, or a recurrence (lax.scan)."
        )
    source = site.plain(x, x.clock.axis)
    ready = (source.ready * spread + before - span) // stride + 1
    clock = site.clock(source.axis if axis is None else axis, ready)
    if clock.rate * stride != source.rate * spread:
        raise site.refuse(f"one pulse of {site.time} is not a whole number of its strides.", misfit=True)

    def reach(window: Window) -> tuple[Window, int, int]:
        start, stop = window.start * stride - before, (window.stop - 1) * stride - before + span
        return spread_out(Window(window.rate, start, stop), spread, source.rate)

    def frames(step: StepContext, windows: Windows, *arrays: Any) -> Any:
        return apply(reach(windows[0])[1:], *arrays)

    padded = masked(x, source.axis, site.extent(0, source.axis), fill, before=before > 0)
    return site.signal(
        [padded, *others], lambda ws: [(reach(ws[0])[0],), *[()] * len(others)], frames, [clock]
    )


@pulse_rule("conv_general_dilated")
def _convolution(site: Site, x: Signal, kernel: Signal) -> Signal | list[Signal]:
    params = site.params
    inputs, kernels, outputs = params["dimension_numbers"]
    spatial = [axis for axis in x.axes if axis in inputs[2:]]
    if not spatial and not kernel.clocks and params["batch_group_count"] == 1:
        return site.per_frame(x, kernel, axes=lambda index, axis: outputs[0] if axis == inputs[0] else None)
    d = inputs.index(spatial[0]) - 2 if spatial else 0
    if not spatial and not kernel.clocks:
        raise site.refuse(f"it has {site.time} on an axis that it splits into groups.")
    return sliding(
        site,
        x,
        kernel,
        apply=lambda sides, *arrays: site.bind(*arrays, padding=changed(params["padding"], d, sides)),
        span=(kernel.shape[kernels[d + 2]] - 1) * int(params["rhs_dilation"][d]) + 1,
        before=int(params["padding"][d][0]),
        stride=int(params["window_strides"][d]),
        spread=int(params["lhs_dilation"][d]),
        axis=outputs[d + 2],
    )


@pulse_rule(*POOLINGS, "reduce_window")
def _pooling(site: Site, x: Signal, *others: Signal) -> Signal | list[Signal]:
    params = site.params
    names = ("window_dimensions", "window_strides", "base_dilation")
    slides = [a for a in x.axes if any(params[name][a] != 1 for name in names) or any(params["padding"][a])]
    if not slides:
        return site.per_frame(x, *others)
    if len(site.operation.outputs) > 1:
        raise site.refuse("it pools several arrays at once. Pool each by itself.")
    axis = slides[0]

    def apply(sides: tuple[int, int], *arrays: Any) -> Any:
        return bind(site.operation, *arrays, padding=changed(params["padding"], axis, sides))[0]

    return sliding(
        site,
        x,
        *others,
        apply=apply,
        span=(int(params["window_dimensions"][axis]) - 1) * int(params["window_dilation"][axis]) + 1,
        before=int(params["padding"][axis][0]),
        stride=int(params["window_strides"][axis]),
        spread=int(params["base_dilation"][axis]),
        fill=number(site, others[0]) if others else neutral(site.operation.kind, x.dtype),
    )


@pulse_rule("fold")
def _fold(site: Site, x: Signal) -> Signal | list[Signal]:
    axis = site.params["axis"]
    few = axis + int(axis in x.axes)
    span = x.shape[few]

    def folded(array: Any) -> Any:
        rows, still = jnp.unstack(array, axis=few), [(0, 0)] * (array.ndim - 1)
        first, *rest = (jnp.pad(row, changed(still, axis, (i, span - 1 - i))) for i, row in enumerate(rows))
        return sum(rest, first)

    def apply(sides: Any, frames: Any) -> Any:
        return cut(sums := folded(frames), axis, span - 1, sums.shape[axis] - span + 1)

    if {axis, axis + 1}.isdisjoint(x.axes):
        return site.per_frame(x, axes=lambda _, own: own - (own > axis), compute=lambda _, y: folded(y))
    return sliding(site, x, apply=apply, span=span, before=span - 1, axis=axis)
