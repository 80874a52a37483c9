"""RNN, GRU and LSTM: a scan of one cell for each direction, after one product for all its inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.onnx.operators.layers.forwarding import forwards
from jaxrt.onnx.table import Array, Setting, operator
from jaxrt.onnx.values import OperatorError, is_known

Function = Callable[[Any], Any]
Carry = tuple[Any, ...]
Step = Callable[[Carry, Any], Carry]
"""From the state, whose first part is the output, and one frame's product, to the next state."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (jax.nn.relu, ()),
    "tanh": (jnp.tanh, ()),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (jax.nn.softplus, ()),
    "leakyrelu": (lambda a, x: jax.nn.leaky_relu(x, a), (0.01,)),
    "thresholdedrelu": (lambda a, x: jnp.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: jax.nn.elu(x, a), (1.0,)),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * jnp.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: jnp.clip(a * x + b, 0, 1), (0.2, 0.5)),
}
"""Each takes its alpha and beta first, if it has defaults for them."""


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Function:
    """An activation that an attribute names. It takes the next alpha and beta if it has any."""
    if name.lower() not in _ACTIVATIONS:
        raise OperatorError(f"the activation {name!r} is not implemented, only {', '.join(_ACTIVATIONS)}.")
    function, defaults = _ACTIVATIONS[name.lower()]
    return partial(function, *map(next, (alphas, betas), defaults))


_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer:
    """The attributes that all three have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float = math.inf
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int | None = None
    layout: Literal[0, 1] = 0

    @property
    def passes(self) -> tuple[bool, ...]:
        return _REVERSED[self.direction]

    def functions(self, *defaults: str) -> list[list[Function]]:
        """The activations of each direction."""
        count, given = len(defaults), (iter(self.activation_alpha), iter(self.activation_beta))
        names = self.activations or defaults * len(self.passes)
        if len(names) not in (count * len(self.passes), 2 * count):
            raise OperatorError(
                f"it has the activations {list(names)}, and needs {count} for each direction."
            )
        found = [activation(name, *given) for name in names]
        return [found[:count], found[count:]]

    def clipped(self, x: Array) -> Any:
        return x if self.clip >= float(np.finfo(np.float32).max) else jnp.clip(x, -self.clip, self.clip)

    def run(
        self, cell: Callable[[int], tuple[Any, Step]], x: Array, r: Array, lengths: Any, *starts: Any
    ) -> tuple[Any, ...]:
        """All outputs, and each part of the last state. `cell` gives a direction's products and its step."""
        if r.shape[0] != len(self.passes) or self.hidden_size not in (None, r.shape[2]):
            raise OperatorError(
                f"its weights of shape {r.shape} do not fit its `direction` and `hidden_size`."
            )
        frames, batch = x.shape[self.layout], x.shape[1 - self.layout]
        if is_known(lengths) and all(length == frames for length in lengths.tolist()):
            lengths = None
        zeros, results = jnp.zeros((batch, r.shape[2]), x.dtype), []
        for way, reverse in enumerate(self.passes):
            products, step = cell(way)
            first = tuple(
                zeros if s is None else lax.index_in_dim(s, way, self.layout, False) for s in starts
            )
            results.append(_scan(step, first, jnp.swapaxes(products, 0, self.layout), lengths, reverse))
        ys, *lasts = zip(*results, strict=True)
        y = jnp.stack(ys, 1)
        return y.transpose(2, 0, 1, 3) if self.layout else y, *(jnp.stack(s, self.layout) for s in lasts)


def _scan(step: Step, first: Carry, products: Array, lengths: Any, reverse: bool) -> tuple[Any, ...]:
    """Beyond a sequence's length its state stands still, so a backward pass starts at its true end."""

    def advance(carry: Carry, item: tuple[Any, Any]) -> tuple[Carry, Any]:
        row, real = item
        after = step(carry, row)
        if real is None:
            return after, after[0]
        return tuple(map(partial(jnp.where, real), after, carry)), jnp.where(real, after[0], 0)

    real = None if lengths is None else jnp.arange(products.shape[0])[:, None, None] < lengths[None, :, None]
    last, ys = lax.scan(advance, first, (products, real), reverse=reverse)
    return ys, *(last if lengths is None else (jnp.where(lengths[:, None] > 0, s, 0) for s in last))


def linear(x: Array, w: Array, bias: Array = None) -> Any:
    """`x @ w.T + bias`."""
    y = lax.dot_general(x, w, (((x.ndim - 1,), (1,)), ((), ())))
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def summed_biases(b: Array, way: int) -> Any:
    return None if b is None else jnp.add(*jnp.split(b[way], 2))


@operator("RNN", since=7)
@forwards(RecurrentLayer)
def _rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Setting | None = None,
    h: Array = None,
    **options: Any,
) -> Any:
    layer = RecurrentLayer(**options)

    def cell(way: int) -> tuple[Any, Step]:
        (f,), own = layer.functions("tanh")[way], r[way]
        products = linear(x, w[way], summed_biases(b, way))
        return products, lambda carry, row: (f(layer.clipped(row + linear(carry[0], own))),)

    return layer.run(cell, x, r, lengths, h)


@operator("GRU", since=7)
@forwards(RecurrentLayer)
def _gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Setting | None = None,
    h: Array = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    layer, gated = RecurrentLayer(**options), 2 * r.shape[2]

    def cell(way: int) -> tuple[Any, Step]:
        (f, g), own = layer.functions("sigmoid", "tanh")[way], r[way]
        outer, inner = summed_biases(b, way), None
        if linear_before_reset and b is not None:
            outer, inner = jnp.split(b[way], 2)
        for_gates, for_new = (own, None) if linear_before_reset else (own[:gated], own[gated:])

        def step(carry: Carry, row: Any) -> Carry:
            (h,) = carry
            fed = linear(h, for_gates, inner)
            update, reset = jnp.split(f(layer.clipped(row[:, :gated] + fed[:, :gated])), 2, 1)
            recalled = reset * fed[:, gated:] if linear_before_reset else linear(reset * h, for_new)
            new = g(layer.clipped(row[:, gated:] + recalled))
            return (new + update * (h - new),)

        return linear(x, w[way], outer), step

    return layer.run(cell, x, r, lengths, h)


def lstm_step(layer: RecurrentLayer, way: int, feed: Function, peepholes: Array, input_forget: int) -> Step:
    """`feed` gives the recurrent product."""
    f, g, squash = layer.functions("sigmoid", "tanh", "tanh")[way]
    to_input, to_output, to_forget = (
        [None] * 3 if peepholes is None else jnp.split(peepholes[way][None], 3, 1)
    )

    def gate(total: Any, peephole: Any, c: Array) -> Any:
        return f(layer.clipped(total if peephole is None else total + peephole * c))

    def step(carry: Carry, row: Any) -> Carry:
        h, c = carry
        enter, leave, keep, new = jnp.split(row + feed(h), 4, 1)
        enter = gate(enter, to_input, c)
        c = (1 - enter if input_forget else gate(keep, to_forget, c)) * c + enter * g(layer.clipped(new))
        return gate(leave, to_output, c) * squash(c), c

    return step


@operator("LSTM", since=7)
@forwards(RecurrentLayer)
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Setting | None = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    layer = RecurrentLayer(**options)

    def cell(way: int) -> tuple[Any, Step]:
        step = lstm_step(layer, way, partial(linear, w=r[way]), peepholes, input_forget)
        return linear(x, w[way], summed_biases(b, way)), step

    return layer.run(cell, x, r, lengths, h, c)
