"""Operations that treat each frame by itself, as long as they do not work along time."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from jaxrt.graph.kinds import ELEMENTWISE
from jaxrt.pulse import bounds
from jaxrt.pulse.signal import Signal
from jaxrt.pulse.site import AxisMap, Site, pulse_rule

_KEYS = ("random_bits", "random_fold_in", "random_seed", "random_split", "random_unwrap", "random_wrap")
_MATRICES = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")


def without(mixed: Collection[int]) -> AxisMap:
    """For an operation that keeps its axes in place, and works along the `mixed` ones."""
    return lambda index, axis: None if axis in mixed else axis


def dropping(dropped: Collection[int]) -> AxisMap:
    """For an operation that removes some axes."""
    return lambda index, axis: None if axis in dropped else axis - sum(int(a < axis) for a in dropped)


@pulse_rule(*ELEMENTWISE, *_KEYS, "threefry2x32", "bitcast_convert_type")
def _elementwise(site: Site, *inputs: Signal) -> list[Signal]:
    return site.per_frame(*inputs)


@pulse_rule("stop_gradient")
def _no_gradient(site: Site, x: Signal) -> list[Signal]:
    return site.per_frame(x, view=True)


@pulse_rule("name", "stage", "sharding_constraint", "device_put", "optimization_barrier")
def _hint(site: Site, *inputs: Signal) -> tuple[Signal, ...]:
    """These say how to compute a whole sequence, which is nothing to a window of it."""
    return inputs


@pulse_rule("select_n")
def _select(site: Site, which: Signal, *cases: Signal) -> list[Signal]:
    operands = _floor_division(site)
    if operands is None:
        return site.per_frame(which, *cases)
    # Taken apart, `//` is either a quotient or one less, which is too loose to prove a mask with.
    (quotient,) = site.per_frame(*operands, compute=lambda shape, x, y: jnp.floor_divide(x, y))
    return [quotient.but(bound=lambda prover, windows, x, y: bounds.floor_divide(x, y))]


def _floor_division(site: Site) -> list[Signal] | None:
    """The operands, if this select ends `x // y`: `x / y`, less one if signs differ and a rest is left."""
    builder = site.builder

    def made(value: Any, kind: str) -> tuple[Any, ...]:
        producer = builder.producers.get(value)
        return producer.inputs if producer and producer.kind == kind else (None, None)

    def is_literal(value: Any, number: int) -> bool:
        return (
            value is not None and value.constant is not None and value.ndim == 0 and value.constant == number
        )

    def same(a: Any, b: Any) -> bool:
        return a is b or (b.constant is not None and b.ndim == 0 and is_literal(a, b.constant))

    if len(site.operation.inputs) != 3 or not jnp.issubdtype(site.output.dtype, jnp.integer):
        return None
    which, quotient, lower = site.operation.inputs
    (x, y), (above, one), (signs, rest) = made(quotient, "div"), made(lower, "sub"), made(which, "and")
    if x is None or above is not quotient or not is_literal(one, 1) or not is_literal(made(rest, "ne")[1], 0):
        return None
    pairs = ([made(sign, "sign")[0] for sign in made(signs, "ne")], made(made(rest, "ne")[0], "rem"))
    if not all(same(a, x) and same(b, y) for a, b in pairs):
        return None
    operands = [builder.read(x), builder.read(y)]
    return [operand for operand in operands if isinstance(operand, Signal)]


@pulse_rule("sort")
def _sort(site: Site, *inputs: Signal) -> list[Signal]:
    return site.per_frame(*inputs, axes=without([site.params["dimension"]]))


@pulse_rule("top_k")
def _top_k(site: Site, x: Signal) -> list[Signal]:
    return site.per_frame(x, axes=without([site.params["axis"] % len(x.shape)]))


@pulse_rule("argmax", "argmin")
def _arg(site: Site, x: Signal) -> list[Signal]:
    return site.per_frame(x, axes=dropping(site.params["axes"]))


@pulse_rule("reduce")
def _reduce(site: Site, *inputs: Signal) -> list[Signal]:
    return site.per_frame(*inputs, axes=dropping(site.params["dimensions"]))


@pulse_rule("rev")
def _reverse(site: Site, x: Signal) -> list[Signal]:
    if set(x.axes) & set(site.params["dimensions"]):
        raise site.refuse(
            f"it reverses {site.time}, so its first output is the last frame. "
            "Run forwards only, or look ahead through a window."
        )
    return site.per_frame(x)


@pulse_rule("fft")
def _fourier(site: Site, x: Signal) -> list[Signal]:
    transformed = range(len(x.shape) - len(site.params["fft_lengths"]), len(x.shape))
    if set(x.axes) & set(transformed):
        raise site.refuse(
            f"it transforms all of {site.time} at once. Cut the signal into frames and transform each, "
            "or write a long convolution as a recurrence (lax.scan)."
        )
    return site.per_frame(x)


@pulse_rule(*_MATRICES)
def _matrices(site: Site, *inputs: Signal) -> list[Signal]:
    rank = len(inputs[0].shape)
    return site.per_frame(*inputs, axes=without([rank - 2, rank - 1]))
