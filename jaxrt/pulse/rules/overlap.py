"""Scatters whose indices keep pace with the stream, as in overlap-add."""

import math
from typing import Any

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from jaxrt.pulse.build.site import Site
from jaxrt.pulse.proofs.band import Band, pulse_of
from jaxrt.pulse.rules.indices import with_column
from jaxrt.pulse.signals.signal import Refusal, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext, choose, cut


def following(
    site: Site, x: Signal, indices: Signal, update: Signal, positions: Signal, column: int, size: int
) -> Signal:
    """Each frame of the update lands provably near its own place in the stream, as in overlap-add."""
    target, pace = site.plain(x, x.clock.axis), site.plain(indices, indices.clock.axis)
    arrived = min(pace.ready, site.plain(update, update.clock.axis).ready)
    coming, pulses = pulse_of(pace.rate, arrived)
    low, high = site.proved(positions, coming).along(target.rate)
    if not math.isfinite(high - low) or site.params["mode"] == GatherScatterMode.CLIP:
        raise unbounded(site, misfit=not positions.live)
    low, high = (int(edge) - pulses * target.rate for edge in (low, high + size - 1))
    earlier = (high - low) // target.rate
    read = Window(pace.rate, arrived - earlier * pace.rate, arrived + pace.rate)
    band = Band(Window(target.rate, low, low + target.rate), read)
    count, end, margin = site.extent(1, pace.axis), site.extent(0, target.axis), size - 1

    def frames(step: StepContext, windows: Windows, array: Any, places: Any, rows: Any) -> Any:
        (window,), wanted = windows, step.lapped(places[..., column].astype(jnp.int32), -target.rate)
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
    return site.signal([x, indices, update], taps, frames, [site.clock(target.axis, ready)], picks=True)


def unbounded(site: Site, misfit: bool = False) -> Refusal:
    return site.refuse(
        f"the frames that it updates along {site.time} are neither a fixed run nor provably near their "
        "source. Use a slice with a constant start, or indices computed from positions (jnp.arange).",
        misfit=misfit,
    )
