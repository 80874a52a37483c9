"""The relative shift: each query takes, for each key, its score for the distance between them."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.distances import Distances, Range
from jaxrt.pulse.build.site import Site, pulse_rule, rescue_rule
from jaxrt.pulse.proofs.prover import Prover
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.bounds import INF
from jaxrt.pulse.signals.signal import Known, Refusal, Request, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext

_LONGEST_STEP = 128


@dataclass(frozen=True)
class _Diagonals:
    """The `taps` of a shift. No stream has more than `span` frames."""

    span: int
    ranges: tuple[Range, ...]

    def __call__(self, windows: Windows) -> list[Windows]:
        return [(windows[0], self.between(*windows))]

    def between(self, rows: Window, columns: Window) -> Window:
        """Every `column - row` that the two windows come to, for as long as they hold a real frame."""
        start, stop = columns.start - rows.stop + 1, columns.stop - rows.start
        if rows.rate > columns.rate:
            start = columns.start - self.span - _rounded_up(rows)
        elif rows.rate < columns.rate:
            stop = self.span + _rounded_up(columns) - rows.start
        return Window(0, start, stop)

    def missed(self, windows: Windows) -> Refusal | None:
        _, start, stop = self.between(*windows)
        return next((r.refusal for r in self.ranges if start < r.least or stop - 1 > r.most), None)


@pulse_rule("shift")
@rescue_rule("shift")
def _shift(site: Site, _: Known) -> Signal:
    operation, (value,), axis = site.operation, site.operation.inputs, site.output.ndim - 1

    def origin(twin: Twin) -> int:
        return int(twin.operation(operation).params["start_indices"][0])

    distances = Distances(site, origin, site.params["sign"])
    rates = site.rates()
    if list(rates) != [axis - 1, axis] or rates[axis - 1] != rates[axis]:
        raise site.refuse(
            f"it shifts each row by its position, into columns that do not keep pace with {site.time}. "
            "Cut the result to one column for each key at once."
        )
    x = distances.of(value, axis)
    clocks = [site.clock(axis - 1, site.plain(x, axis - 1).ready), site.clock(axis)]
    span = site.builder.horizon * rates[axis] + max(0, *(clock.extra for clock in clocks))
    taps = _Diagonals(span, (_unwrapped(site, distances), *distances.ranges))

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        (rows, columns), read = windows, taps.between(*windows)
        width = rows.size + columns.size - 1
        if rows.rate != columns.rate:
            first = step.frame(columns.rate - rows.rate, columns.start - rows.stop + 1 - read.start)
            array = lax.dynamic_slice_in_dim(array, first, width, axis, allow_negative_indices=False)
        return array if rows.size == 1 else _skewed(array, columns.size)

    def bound(prover: Any, windows: Windows, given: bounds.Bound) -> bounds.Bound:
        if not taps.missed(windows):
            return given
        anywhere = prover.bound(x, (Window(0, 0, span), Window(0, -span, span)))
        return bounds.hull(anywhere, bounds.ZERO)

    return site.signal([x], taps, frames, clocks, bound=bound)


def _rounded_up(window: Window) -> int:
    """A size that is the same for all steps, which then share what they derive from the weights."""
    return window.size + -window.size % (_LONGEST_STEP * window.rate)


def _skewed(x: Any, columns: int) -> Any:
    """`y[..., i, j] = x[..., i, rows - 1 - i + j]`"""
    *batch, rows, width = x.shape
    flat = lax.slice_in_dim(x.reshape(*batch, -1), rows - 1, rows - 1 + rows * (width - 1), axis=-1)
    return lax.slice_in_dim(flat.reshape(*batch, rows, width - 1), 0, columns, axis=-1)


def _unwrapped(site: Site, distances: Distances) -> Range:
    """The distances that the shift has a column for. On each side, that is all or a fixed number."""

    def room(twin: Twin, side: int) -> tuple[int, int]:
        """How many distances it has on one side, and how many the result takes."""
        operation, before = twin.operation(site.operation), distances.origin(twin)
        after = operation.inputs[0].shape[-1] - 1 - before
        return after if side == distances.sign else before, operation.outputs[0].shape[-1 - (side < 0)] - 1

    def end(side: int) -> float:
        if distances.steady(lambda twin: room(twin, side)[0] >= room(twin, side)[1] or None):
            return INF
        if (count := distances.steady(lambda twin: room(twin, side)[0])) is None:
            raise distances.unsteady()
        return float(count)

    refusal = site.refuse(
        "it shifts scores for too few distances, so that some keys get scores which wrap round, and no mask "
        "provably hides those keys. Hide them with a causal mask, or score all the distances from "
        f"{site.time}-1 down to 1-{site.time}."
    )
    return Range(-end(-1), end(1), refusal)


def wrong_in(prover: Prover, x: Signal, windows: Windows) -> Refusal | None:
    """Why some entries of a matrix in the given windows may not be those of the model, if they may not."""
    pending: list[Request] = [(x, windows)]
    seen = set(pending)
    while pending:
        x, windows = pending.pop()
        if isinstance(x.taps, _Diagonals) and (refusal := x.taps.missed(windows)):
            return refusal
        if len(x.clocks) > 1 and any(len(y.clocks) > 1 for y in x.inputs):
            unseen = [tap for tap in _heeded(prover, x, windows) if tap not in seen]
            seen.update(unseen)
            pending += unseen
    return None


def _heeded(prover: Prover, x: Signal, windows: Windows) -> list[Request]:
    """What a signal reads, less what it provably does not select, or multiplies by zero."""
    taps = list(zip(x.inputs, x.taps(windows), strict=True))
    kind = x.operation.kind if x.operation and jnp.issubdtype(x.dtype, jnp.floating) else None
    if kind == "select_n" and (which := prover.bound(*taps[0]).value) is not None:
        return [taps[0], taps[1 + int(which)]]
    zeros = (tap for tap in taps if kind == "mul" and not tap[0].live and prover.bound(*tap).is_exactly(0))
    return list(zeros) or taps
