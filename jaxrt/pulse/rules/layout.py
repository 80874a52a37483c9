"""Operations that move entries between axes, and positions."""

import math
from dataclasses import replace
from typing import Any

from jax import lax

from jaxrt.pulse import bounds
from jaxrt.pulse.rules.framewise import dropping
from jaxrt.pulse.signal import Clock, Signal, Window, Windows
from jaxrt.pulse.site import AxisMap, Site, pulse_rule
from jaxrt.pulse.step import Step, cut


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

    def frames(step: Step, windows: Windows) -> Any:
        positions = lax.convert_element_type(step.frames(windows[index]), site.output.dtype)
        return lax.broadcast_in_dim(positions, made.shape_at(windows), (along,))

    def bound(prover: Any, windows: Windows) -> bounds.Bound:
        rate, start, stop = windows[index]
        last = prover.horizon * clocks[index].rate + max(clocks[index].extra, 0)
        return bounds.moving(rate, start, stop - 1, 0, max(last, start))

    made = site.signal((), lambda _: (), frames, clocks, bound=bound)
    return made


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
    if len(axes) != len(x.clocks) or site.params["dimensions"] is not None:
        raise _scrambles(site)
    if _blocks(before, x.axes) == _blocks(after, tuple(axes)):
        return _moved(
            site,
            x,
            lambda index, axis: axes[x.axes.index(axis)],
            compute=lambda shape, array: site.bind(array, new_sizes=shape),
        )
    if len(axes) > 1:
        raise _scrambles(site)
    return _regrouped(site, x, axes[0])


def _blocks(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[int]:
    """The sizes of the time axes, and of the runs of other axes around them."""
    edges = zip((-1, *axes), (*axes, len(shape)), strict=True)
    return [*(shape[axis] for axis in axes), *(math.prod(shape[a + 1 : b]) for a, b in edges)]


def _regrouped(site: Site, x: Signal, axis: int) -> Signal:
    """Both sides are `rows` sequences of entries. They differ in the entries to a frame, or in the fold."""
    source = x.clock
    _, outer, inner = _blocks(site.operation.inputs[0].shape, x.axes)
    _, new_outer, new_inner = _blocks(site.output.shape, (axis,))
    if source.uniform and source.fold == 1 and new_outer > outer and source.rate % (new_outer // outer) == 0:
        source = replace(source, fold=new_outer // outer)
    rows = outer * source.fold
    if not inner or rows % new_outer:
        raise _scrambles(site)
    fold = rows // new_outer
    uniform = source.uniform and (fold, inner) == (source.fold, new_inner)
    ready = source.ready // source.fold * inner // new_inner * fold
    clock: Clock = site.clock(axis, ready, fold=fold, uniform=uniform)

    def entries(window: Window) -> tuple[int, int]:
        return window.start // fold * new_inner, window.stop // fold * new_inner

    def taps(windows: Windows) -> list[Windows]:
        start, stop = entries(windows[0])
        rate = source.rate if windows[0].rate else 0
        return [(Window(rate, start // inner * source.fold, -(-stop // inner) * source.fold),)]

    def frames(step: Step, windows: Windows, array: Any) -> Any:
        start, stop = entries(windows[0])
        if start % inner or stop % inner:
            array = cut(array.reshape(rows, -1), 1, start % inner, start % inner + stop - start)
        return array.reshape(made.shape_at(windows))

    def bound(prover: Any, windows: Windows, given: bounds.Bound) -> bounds.Bound:
        return given

    more = {"bound": bound, "repeated": x.repeated, "framewise": inner == new_inner}
    made = site.signal([x], taps, frames, [clock], view=x.repeated, cheap=True, **more)
    return made


def _scrambles(site: Site) -> Exception:
    return site.refuse(
        f"where it puts a frame depends on {site.time}, which is not known until the stream ends. "
        "Split time into blocks of a fixed size, as in x.reshape(batch, -1, size, width).",
        misfit=True,
    )
