"""Builds a loop or a branch anew, around bodies that were expanded. Any array may be a pair."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrt.graph import Operation, body, call, scan
from jaxrt.graph.compat import scan_options, scan_parts
from jaxrt.optimize.closing.table import expands

Opener = Callable[[Any], Callable[..., list[Any]]]
"""Makes a function of a body."""


def _scan(operation: Operation, function: Opener, *inputs: Any) -> list[Any]:
    (given, initial, xs), step = scan_parts(operation.params, inputs), function(operation.params["jaxpr"])
    return scan(lambda carry, x: step(*given, *carry, *x), initial, xs, **scan_options(operation.params))


def _while(operation: Operation, function: Opener, *inputs: Any) -> list[Any]:
    params = operation.params
    test, step = function(params["cond_jaxpr"]), function(params["body_jaxpr"])
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return test(*inputs[:first], *carry)[0]

    def advanced(carry: list[Any]) -> list[Any]:
        new = step(*inputs[first:last], *carry)
        if not _is_mapped(operation):
            return new
        lanes = goes_on(carry)
        masks = (lax.broadcast_in_dim(lanes, x.shape, tuple(range(lanes.ndim))) for x in new)
        return list(map(lax.select, masks, new, carry))

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), advanced, list(inputs[last:]))


def _cond(operation: Operation, function: Opener, index: Any, *inputs: Any) -> Any:
    branches = list(map(function, operation.params["branches"]))
    return lax.switch(jnp.where(index < 0, len(branches) - 1, index), branches, *inputs)


REBUILT: dict[str, Callable[..., Any]] = {"scan": _scan, "while": _while, "cond": _cond}


def _is_mapped(loop: Operation) -> bool:
    return body(loop.params["cond_jaxpr"]).outputs[0].ndim > 0


@expands("while", when=_is_mapped)
def _while_any(operation: Operation, *inputs: Any) -> list[Any]:
    """Under `jax.vmap` a loop has a test for each lane, and runs until the last of them ends."""
    return _while(operation, lambda jaxpr: lambda *x: call(body(jaxpr), *x), *inputs)


@expands("scan", when=lambda operation: not operation.params["length"])
def _no_rounds(operation: Operation, *inputs: Any) -> list[Any]:
    initial = scan_parts(operation.params, inputs)[1]
    return [*initial, *(jnp.zeros(y.shape, y.dtype) for y in operation.outputs[len(initial) :])]


@expands("cond", when=lambda operation: operation.params.get("branches_platforms") is not None)
def _on_a_cpu(operation: Operation, index: Any, *inputs: Any) -> list[Any]:
    choices = zip(operation.params["branches_platforms"], operation.params["branches"], strict=True)
    return call(body(next(branch for names, branch in choices if names is None or "cpu" in names)), *inputs)
