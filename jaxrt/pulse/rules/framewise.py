"""Operations that treat each frame by itself, as long as they do not work along time."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from jaxrt.graph.kinds import ELEMENTWISE
from jaxrt.pulse.build.site import AxisMap, Site, pulse_rule
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Signal

_KEYS = ("random_bits", "random_fold_in", "random_seed", "random_split", "random_unwrap", "random_wrap")
_FROM_FIRST_KEY = {
    "key<rbg>": ("random_bits",),
    "key<urbg>": ("random_bits", "random_fold_in", "random_split"),
}
_MATRICES = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")

_QUOTIENT = ("div", "x", "y")
_ROUNDED_UP = ("and", ("ne", ("sign", "x"), ("sign", "y")), ("ne", ("rem", "x", "y"), 0))
_FLOORED = ("select_n", _ROUNDED_UP, _QUOTIENT, ("sub", _QUOTIENT, 1))
"""`x // y` as JAX spells it."""


def without(mixed: Collection[int]) -> AxisMap:
    """For an operation that keeps its axes in place, and works along the `mixed` ones."""
    return lambda index, axis: None if axis in mixed else axis


def dropping(dropped: Collection[int]) -> AxisMap:
    """For an operation that removes some axes."""
    return lambda index, axis: None if axis in dropped else axis - sum(int(a < axis) for a in dropped)


@pulse_rule(*ELEMENTWISE, "threefry2x32", "bitcast_convert_type")
def _elementwise(site: Site, *inputs: Signal) -> list[Signal]:
    return site.per_frame(*inputs)


@pulse_rule(*_KEYS)
def _random(site: Site, *inputs: Signal) -> list[Signal]:
    if site.operation.kind in _FROM_FIRST_KEY.get(str(inputs[0].dtype), ()):
        raise site.refuse(
            f"keys of this kind draw for all of {site.time} from the first key. Use the default kind."
        )
    # State cannot hold keys, so they are made again from what it can.
    return site.per_frame(*inputs, view=not isinstance(site.output.dtype, np.dtype))


@pulse_rule("stop_gradient")
def _no_gradient(site: Site, x: Signal) -> list[Signal]:
    return site.per_frame(x, view=True)


@pulse_rule("name", "stage", "sharding_constraint", "device_put", "optimization_barrier")
def _hint(site: Site, *inputs: Signal) -> tuple[Signal, ...]:
    """These say how to compute a whole sequence, which is nothing to a window of it."""
    return inputs


@pulse_rule("select_n")
def _select(site: Site, which: Signal, *cases: Signal) -> list[Signal]:
    matcher, whole = site.builder.matcher, jnp.issubdtype(site.output.dtype, jnp.integer)
    found = whole and matcher.match(site.output, _FLOORED)
    if not found or not (division := matcher.producer(found[_QUOTIENT])):
        return site.per_frame(which, *cases)
    operands = [x for value in division.inputs if isinstance(x := site.builder.known[value], Signal)]
    # Taken apart, `//` is either a quotient or one less, which is too loose to prove a mask with.
    (quotient,) = site.per_frame(*operands, compute=lambda shape, x, y: jnp.floor_divide(x, y))
    return [quotient.but(bound=lambda prover, windows, x, y: bounds.floor_divide(x, y))]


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
