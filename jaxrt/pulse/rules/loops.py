"""Loops, branches and calls. One that does not run along time stays a loop if it keeps frames apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.graph import Value, scan
from jaxrt.graph.compat import scan_options, scan_parts
from jaxrt.graph.kinds import CALLS
from jaxrt.pulse.build.site import Site, pulse_rule
from jaxrt.pulse.build.walk import walk
from jaxrt.pulse.rules.recurrence import over_time
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Clock, Known, Refusal, Signal, Windows, aligned, ancestry, settled
from jaxrt.pulse.signals.step import StepContext, compute_afresh
from jaxrt.pulse.signals.timeless import held_signals, hoisted


@pulse_rule(*CALLS)
def _call(site: Site, *inputs: Signal) -> list[Known]:
    (body,) = site.builder.family.bodies(site.operation)
    return walk(site.builder, body, inputs)


@pulse_rule("cond")
def _branch(site: Site, which: Signal, *inputs: Signal) -> list[Known]:
    """Every branch runs, so that each has its state whichever is chosen."""
    bodies = site.builder.family.bodies(site.operation)
    if not which.learned and (always := site.proved(which).value) is not None:
        return walk(site.builder, bodies[int(min(max(always, 0), len(bodies) - 1))], inputs)

    def select(step: StepContext, windows: Windows, index: Any, *cases: Any) -> Any:
        return lax.select_n(lax.clamp(0, index, len(cases) - 1), *cases)

    branches = zip(*(walk(site.builder, body, inputs) for body in bodies), strict=True)
    return [
        _combined(site, value, [which], cases, select, 0)
        for value, cases in zip(site.operation.outputs, branches, strict=True)
    ]


@pulse_rule("scan")
def _scan(site: Site, *inputs: Signal) -> Sequence[Known]:
    if site.builder.runs_longer(site.operation):
        return over_time(site, inputs)
    return _kept(site, inputs) or _unrolled(site, inputs)


def _kept(site: Site, inputs: Sequence[Signal]) -> list[Signal] | None:
    """The outputs of a loop whose body treats each frame by itself, or `None` if it does not."""
    (body,) = site.builder.family.bodies(site.operation)
    clocks = [clock for x in inputs for clock in x.clocks]
    kinds = {(clock.rate, clock.fold) for clock in clocks if not clock.uniform}
    if len(kinds) != 1 or any(len(x.clocks) > 1 for x in inputs):
        return None
    ((rate, fold),) = kinds
    ready = min(clock.ready for clock in clocks)

    def placeholder(value: Value) -> Signal:
        own = tuple(site.clock(axis, ready, value, fold=fold) for axis in site.rates(value))
        return Signal(
            value.shape, value.dtype, own, (), lambda _: (), lambda *_: None, live=True, framewise=True
        )

    given = [placeholder(value) for value in body.inputs]
    results = [x for x in walk(site.builder, body, given) if isinstance(x, Signal) and not x.gap]
    ends = [clock for x in (*given, *results) for clock in x.clocks]
    if len(results) < len(body.outputs) or any(
        c.rate != rate or not (c.uniform or c.fold == fold) for c in ends
    ):
        return None
    if any(len(x.clocks) > 1 or (x.clocks and not x.framewise) for x in ancestry(results)):
        return None
    shared, stacked, aids = _once(site, dict(zip(given, inputs, strict=True)), results)

    def run(step: StepContext, windows: Windows, *arrays: Any) -> list[Any]:
        constants, first, xs = scan_parts(site.params, arrays[: len(inputs)])
        known = dict(zip(shared, arrays[len(inputs) :], strict=False))
        xs += arrays[len(inputs) + len(shared) :]

        def iterate(carry: list[Any], row: list[Any]) -> list[Any]:
            values = known | dict(zip((*given, *stacked), (*constants, *carry, *row), strict=True))
            return compute_afresh(step, [(x, windows if x.clocks else ()) for x in results], values)

        return scan(iterate, first, xs, **scan_options(site.params))

    clock, read = Clock(0, rate, 0, ready, fold), [*inputs, *aids]
    loop = site.signal(read, aligned(read), run, [clock], view=True, framewise=True, aids=len(aids))

    def output(index: int, value: Value) -> Any:
        if not site.rates(value):
            return site.refuse("a value that it carries has no time axis. Compute it outside the loop.")
        own = [site.clock(axis, ready, value, fold=fold) for axis in site.rates(value)]
        return site.signal(
            [loop], lambda ws: [ws], lambda step, ws, made: made[index], own, value=value, framewise=True
        )

    return [output(index, value) for index, value in enumerate(site.operation.outputs)]


def _once(
    site: Site, outer: Mapping[Signal, Signal], results: Sequence[Signal]
) -> tuple[list[Signal], list[Signal], list[Signal]]:
    """Takes the work on inputs without a time axis out of a body, whose inputs stand for the `outer` ones.

    Gives its results that all rounds share, those that each round has for itself, and then a signal outside
    the loop for each of both.
    """
    _, carry, rows = scan_parts(site.params, list(outer))
    found = [
        x
        for x in held_signals(ancestry(results), results, carry.__contains__)
        if x not in outer and any(outer[y].live for y in ancestry([x]) if y in outer)
    ]
    stacked = [x for x in found if not set(rows).isdisjoint(ancestry([x]))]
    shared = [x for x in found if x not in stacked]
    sources = [x for x in ancestry(found) if x in outer]

    def work(step: StepContext, *arrays: Any) -> list[Any]:
        values = dict(zip(sources, arrays, strict=True))
        own = [x for x in sources if x in rows]
        known = compute_afresh(step, [(x, ()) for x in shared], values)

        def iterate(_: list[Any], row: list[Any]) -> list[Any]:
            return compute_afresh(step, [(x, ()) for x in stacked], values | dict(zip(own, row, strict=True)))

        return known + (scan(iterate, [], [values[x] for x in own]) if stacked else [])

    stacks = [jax.ShapeDtypeStruct((site.params["length"], *x.shape), x.dtype) for x in stacked]
    return shared, stacked, hoisted([outer[x] for x in sources], [*shared, *stacks], work)


def _unrolled(site: Site, inputs: Sequence[Signal]) -> list[Known]:
    """A loop over layers that each keep state of their own."""
    constants, carry, xs = scan_parts(site.params, inputs)
    (body,) = site.builder.family.bodies(site.operation)
    rounds: dict[int, list[Known]] = {}
    for index in range(site.params["length"])[:: -1 if site.params["reverse"] else 1]:
        results = walk(site.builder, body, [*constants, *carry, *(_row(x, index) for x in xs)])
        carry, rounds[index] = results[: len(carry)], results[len(carry) :]

    def stack(step: StepContext, windows: Windows, *rows: Any) -> Any:
        return jnp.stack(rows)

    if not rounds:
        nothing = site.refuse("it stacks the results of no rounds. Leave the loop out.")
        return [*carry, *[nothing] * (len(site.operation.outputs) - len(carry))]

    stacks = [
        _combined(site, value, [], [rounds[index][place] for index in sorted(rounds)], stack, 1)
        for place, value in enumerate(site.operation.outputs[len(carry) :])
    ]
    return [*carry, *stacks]


def _row(x: Signal, index: int) -> Signal:
    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        return lax.index_in_dim(array, index, keepdims=False)

    clocks = tuple(replace(clock, axis=clock.axis - 1) for clock in x.clocks)
    bound = (lambda prover, windows, given: given) if clocks else None
    return settled(Signal(x.shape[1:], x.dtype, clocks, (x,), lambda ws: [ws], frames, bound), view=True)


def _combined(
    site: Site, value: Value, fixed: list[Signal], known: Sequence[Known], compute: Any, new_axes: int
) -> Known:
    """An output that is made frame by frame from several results of bodies, which lack its first axes."""
    parts = []
    for x in known:
        if isinstance(x, Refusal):
            return x
        if x.gap or x.tails:
            return x.flaw()
        parts.append(x)
    clocks = [
        site.join(axis, [c for x in parts for c in x.clocks if c.axis == axis - new_axes], value)
        for axis in site.rates(value)
    ]

    def bound(prover: Any, windows: Windows, *given: bounds.Bound) -> bounds.Bound:
        return bounds.hull(*given[len(fixed) :])

    def taps(windows: Windows) -> list[Windows]:
        return [*[()] * len(fixed), *[windows] * len(parts)]

    return site.signal([*fixed, *parts], taps, compute, clocks, value=value, bound=bound, framewise=True)
