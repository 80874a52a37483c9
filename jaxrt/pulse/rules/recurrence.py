"""Recurrences along time: running totals, and loops that carry a state from frame to frame."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.graph import Graph, Matcher, Value, call, compute
from jaxrt.graph.compat import scan_parts
from jaxrt.graph.edit import leading_to
from jaxrt.graph.kinds import RESHAPES, neutral, uses_references
from jaxrt.pulse.build.site import Site, pulse_rule
from jaxrt.pulse.rules.edges import number
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Clock, Leaf, Refusal, Signal, Window, Windows
from jaxrt.pulse.signals.step import StepContext, cut
from jaxrt.pulse.signals.timeless import hoisted
from jaxrt.pulse.signals.views import masked, result_of, stateful
from jaxrt.tensor.keys import unwrap_key

_RUNNING: dict[str, Callable[..., Any]] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}


def _lost(total: Leaf) -> Leaf:
    """What rounding has taken from a total. The whole model adds pairwise, and so loses next to nothing."""
    dtype = jnp.promote_types(total.initial.dtype, np.float32)
    return Leaf("lost", np.zeros(total.initial.shape, dtype), optional=True)


def _rounded(large: Any, small: Any, dtype: Any) -> tuple[Any, Any]:
    """The sum in `dtype`, and what that lacks (Kahan)."""
    total = large + small
    if total.dtype != dtype:  # XLA would drop a conversion there and back.
        total = _narrowed(total, dtype)
    lost = small - (total - large)
    return total.astype(dtype), jnp.where(jnp.isfinite(lost), lost, 0)


def _narrowed(x: Any, dtype: Any) -> Any:
    """The nearest number of a narrower `dtype`. `reduce_precision` alone makes its subnormal ones zero."""
    bits, own = map(jnp.finfo, (dtype, x.dtype))
    normal = lax.reduce_precision(x, bits.nexp, bits.nmant)
    if bits.nexp == own.nexp:
        return normal
    unit = float(bits.smallest_subnormal)
    return jnp.where(abs(x) < float(bits.tiny), jnp.round(x / unit) * unit, normal)


def _sum(x: Any, total: Any, lost: Any) -> tuple[Any, Any]:
    return _rounded(total.astype(lost.dtype), x.astype(lost.dtype) + lost, total.dtype)


def _log_sum(x: Any, total: Any, lost: Any) -> tuple[Any, Any]:
    base = jnp.maximum(x.real, total.real).astype(lost.dtype)
    base = jnp.where(jnp.isfinite(base), base, 0)
    rest = jnp.logaddexp(x.astype(lost.dtype) - base, total.astype(lost.dtype) - base + lost)
    return _rounded(base, rest, total.dtype)


_EXACT = {"cumsum": _sum, "cumlogsumexp": _log_sum}


@pulse_rule(*_RUNNING)
def _running_total(site: Site, x: Signal) -> Signal | list[Signal]:
    axis, kind = site.params["axis"], site.operation.kind
    if axis not in x.axes:
        return site.per_frame(x)
    if site.params["reverse"]:
        raise _backwards(site)
    if len(x.clocks) > 1:
        raise site.refuse(
            f"it accumulates a value that has {site.time} on two axes. "
            "Accumulate along one, and take differences."
        )
    if kind == "cumsum" and x.clock.uniform and x.clock.fold == 1:
        return _multiples(site, x)
    nothing = neutral(kind, x.dtype)
    total = Leaf("total", np.full(x.shape_at((Window(0, 0, 1),)), nothing))
    lost = [_lost(total)] if kind in _EXACT and jnp.issubdtype(x.dtype, jnp.inexact) else []

    def accumulate(step: StepContext, windows: Windows, frames: Any) -> Any:
        partial, leaves = site.bind(frames) if windows[0].size > 1 else frames, (total, *lost)
        before = [step.state[leaf] for leaf in leaves]
        after = _EXACT[kind](partial, *before) if lost else [_RUNNING[kind](partial, *before)]
        advance = step.pulses * windows[0].rate
        step.updates.update(zip(leaves, (cut(y, axis, advance - 1, advance) for y in after), strict=True))
        return after[:1]

    clock = site.clock(axis, site.plain(x, axis).ready)
    # Frames before the first hold junk, which a running total would never forget.
    inputs = [masked(x, axis, site.extent(0, axis), nothing)]
    result = result_of(stateful(inputs, clock, [total, *lost], accumulate), 0, site.output, axis)

    def highest(prover: Any, windows: Windows, _: bounds.Bound) -> bounds.Bound:
        """A running maximum is at least its own frame, and at most the highest so far."""
        own = prover.bound(x, windows)
        so_far = prover.bound(x, (windows[0]._replace(start=-(2**31)),))
        return bounds.maximum(own, so_far)

    def counted(prover: Any, windows: Windows, _: bounds.Bound) -> bounds.Bound:
        """A count of frames, such as the real ones of a padded sequence, is at most their number."""
        each, (rate, _start, stop) = prover.bound(x), windows[0]
        counts = each.least >= 0 and each.most <= 1
        return bounds.moving(rate, -bounds.INF, stop, 0) if counts else bounds.of_dtype(x.dtype)

    if kind == "cumsum" and jnp.issubdtype(x.dtype, jnp.integer):
        return result.but(bound=counted)
    return result.but(bound=highest) if kind == "cummax" else result


def _multiples(site: Site, x: Signal) -> Signal:
    """The running sum of a constant is a position, and so can make a mask."""

    def frames(step: StepContext, windows: Windows, array: Any) -> Any:
        counts = lax.convert_element_type(step.positions(windows[0], x.dtype) + 1, x.dtype)
        return array * lax.broadcast_in_dim(counts, array.shape, x.axes)

    def bound(prover: Any, windows: Windows, each: bounds.Bound) -> bounds.Bound:
        rate, start, stop = windows[0]
        return bounds.multiply(bounds.moving(rate, start + 1, stop, 1), each)

    clock = site.clock(x.clock.axis, x.clock.ready)
    return site.signal([x], lambda windows: [windows], frames, [clock], bound=bound, pace=clock.rate)


def over_time(site: Site, inputs: Sequence[Signal]) -> list[Signal | Refusal]:
    """The outputs of a `scan` that takes one frame at a time."""
    constants, firsts, scanned = scan_parts(site.params, inputs)
    (body,) = site.builder.family.bodies(site.operation)
    carried = len(firsts)
    if site.params["reverse"]:
        raise _backwards(site)
    whole = any(x.clocks for x in (*constants, *firsts)) or any(x.axes != (0,) for x in scanned)
    if whole or site.builder.changes_inside(site.operation):
        raise site.refuse(
            f"its body sees all of {site.time}, or its length. Pass the sequence as the `xs` of lax.scan, "
            "and return the results as its `ys`."
        )
    count = site.builder.extent(site.operation, lambda twin: twin.operation(site.operation).params["length"])
    clock = Clock(0, count.rate, count.extra, min([count.extra, *(site.plain(x, 0).ready for x in scanned)]))
    starts = [number(site, first) for first in firsts]
    leaves = [Leaf("carry", _initial(first, start)) for first, start in zip(firsts, starts, strict=True)]
    sums = _pairwise_sums(body, len(constants), carried)
    leaves += [_lost(leaves[index]) for index in sums]
    rest, aids = _once(body, constants)

    def run(step: StepContext, windows: Windows, *arrays: Any) -> Any:
        window, (fixed, first_values, xs) = windows[0], scan_parts(site.params, arrays[: len(inputs)])

        def restarted(condition: Any, carry: list[Any], all_of_it: bool) -> list[Any]:
            pairs = zip(starts, first_values, carry, strict=True)
            return [
                lax.select(condition, a, b) if all_of_it or isinstance(s, Signal) else b for s, a, b in pairs
            ]

        def iterate(carry: list[Any], item: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
            (frame, row), lost = item, carry[carried:]
            carry = carry[:carried] if frame is None else restarted(frame <= 0, carry[:carried], True)
            results = list(call(rest, *fixed, *carry, *row, *arrays[len(inputs) :]))
            for place, index in enumerate(sums):
                total = jnp.where(carry[0], carry[index], 0)
                results[index], lost[place] = _sum(row[index - 1], total, jnp.where(carry[0], lost[place], 0))
                results[carried + index - 1] = results[index]
            return [*results[:carried], *lost], results[carried:]

        carry = [_wrapped(step.state[leaf], x) for leaf, x in zip(leaves, firsts, strict=False)]
        # A constant first carry is the leaf's initial value, unless junk frames come before frame 0.
        frames = step.frames(window) if window.start < 0 else None
        if frames is None:
            carry = restarted(step.position == 0, carry, False)
        advance = step.pulses * window.rate
        carry += [step.state[leaf] for leaf in leaves[carried:]]
        carry, ys = _loop(iterate, carry, (frames, xs), 0, advance)
        step.updates.update(zip(leaves, map(unwrap_key, carry), strict=True))
        if window.size > advance:
            _, ahead = _loop(iterate, carry, (frames, xs), advance, window.size)
            ys = [lax.concatenate(pair, 0) for pair in zip(ys, ahead, strict=True)]
        return ys

    loop = stateful([*inputs, *aids], clock, leaves, run).but(aids=len(aids))
    final = site.refuse(
        "its final carry is not known until the stream ends. Return the carry of each frame among the `ys`."
    )
    stacked = site.operation.outputs[carried:]
    return [*[final] * carried, *(result_of(loop, index, value, 0) for index, value in enumerate(stacked))]


def _once(body: Graph, constants: Sequence[Signal]) -> tuple[Graph, list[Signal]]:
    """Takes the work on inputs without a time axis out of a body. Its results become the last inputs."""
    outer = dict(zip(body.inputs, constants, strict=False))
    still, live, made = set(outer), {value for value, x in outer.items() if x.live}, list[Value]()
    for op in body.operations:
        if op.effects or uses_references(op) or any(v.constant is None and v not in still for v in op.inputs):
            continue
        still.update(op.outputs)
        if not live.isdisjoint(op.inputs):
            live.update(op.outputs)
            made += () if op.kind in RESHAPES else op.outputs

    left = leading_to(body.operations, body.outputs, set(made), effects=True)
    read = {*body.outputs, *(value for op in left for value in op.inputs)}
    if not (found := [value for value in made if value in read]):
        return body, []
    needed = {value for op in leading_to(body.operations, found) for value in op.inputs}
    sources = [value for value in outer if value in needed]

    def work(step: StepContext, *arrays: Any) -> list[Any]:
        return compute(body, dict(zip(sources, arrays, strict=True)), found)

    aids = hoisted([outer[value] for value in sources], found, work)
    return Graph.of((*body.inputs, *found), left, body.outputs), aids


def _pairwise_sums(body: Graph, constants: int, carried: int) -> list[int]:
    """The carries that are plain sums, if this is the loop that stands for an `associative_scan`."""
    carry, row = body.inputs[constants : constants + carried], body.inputs[constants + carried :]
    if not carried - 1 == len(row) == len(body.outputs) - carried:
        return []

    def is_sum(index: int) -> bool:
        total, x, result = carry[index], row[index - 1], body.outputs[index]
        found = Matcher(body).match(result, ("select_n", "started", "x", ("add", "a", "b")))
        return bool(
            found
            and (found["started"], found["x"], {found["a"], found["b"]}) == (carry[0], x, {total, x})
            and body.outputs[carried + index - 1] is result
            and jnp.issubdtype(x.dtype, jnp.inexact)
        )

    return list(filter(is_sum, range(1, carried)))


def _loop(iterate: Any, carry: list[Any], items: Any, start: int, stop: int) -> tuple[list[Any], list[Any]]:
    items = jax.tree.map(lambda x: cut(x, 0, start, stop), items)
    if stop - start > 1:
        return lax.scan(iterate, carry, items, length=stop - start)
    carry, ys = iterate(carry, jax.tree.map(lambda x: lax.squeeze(x, [0]), items))
    return carry, [lax.expand_dims(y, [0]) for y in ys]


def _initial(first: Signal, start: Any) -> np.ndarray:
    if isinstance(first.dtype, np.dtype):
        return np.full(first.shape, 0 if isinstance(start, Signal) else start, first.dtype)
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(first.shape, first.dtype))
    return np.zeros(data.shape, data.dtype)


def _wrapped(data: Any, like: Signal) -> Any:
    return data if isinstance(like.dtype, np.dtype) else jax.random.wrap_key_data(data, dtype=like.dtype)


def _backwards(site: Site) -> Refusal:
    return site.refuse(
        f"it runs backwards along {site.time}, so its first output needs the last frame. "
        "Run forwards only, or look ahead through a window."
    )
