"""Loops, branches and calls."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrt.graph.compat import scan_counts
from jaxrt.graph.ir import Graph
from jaxrt.graph.padding.site import Site, as_graph, rule, varies


@rule("scan")
def _scan(site: Site, *inputs: Any) -> list[Any]:
    consts, carried = scan_counts(site.params)
    graph, length = as_graph(site.params["jaxpr"]), site.params["length"]
    kinds = set(_kinds(graph)) if varies(length) else set()
    if any(kind.startswith(("debug_", "io_")) for kind in kinds):
        raise site.refuse("has side effects, which would happen for the padding too")

    def step(carry: list[Any], row: Any) -> Any:
        index, xs = row
        is_real, given = index < site.real(length), [*carry, *xs]
        if "while" in kinds:
            # On junk a loop may never end, so a round of padding repeats the first real one.
            first = site.real(length) - 1 if site.params["reverse"] else 0
            start = [*inputs[consts : consts + carried], *(x[first] for x in inputs[consts + carried :])]
            given = [jnp.where(is_real, own, other) for own, other in zip(given, start, strict=True)]
        results = site.run(graph, [*inputs[:consts], *given])
        pairs = zip(results, carry, strict=False)
        return [jnp.where(is_real, new, old) for new, old in pairs], results[carried:]

    rows = jnp.arange(site.padded(length)), inputs[consts + carried :]
    carry, ys = lax.scan(step, list(inputs[consts : consts + carried]), rows, reverse=site.params["reverse"])
    return [*carry, *ys]


@rule("while")
def _while(site: Site, *inputs: Any) -> list[Any]:
    test, step = as_graph(site.params["cond_jaxpr"]), as_graph(site.params["body_jaxpr"])
    if test.outputs[0].ndim:
        raise site.refuse("runs a loop for each padded row, which may never end")
    first = site.params["cond_nconsts"]
    second = first + site.params["body_nconsts"]
    results: list[Any] = lax.while_loop(
        lambda carry: site.run(test, [*inputs[:first], *carry])[0],
        lambda carry: site.run(step, [*inputs[first:second], *carry]),
        list(inputs[second:]),
    )
    return results


@rule("cond")
def _cond(site: Site, index: Any, *inputs: Any) -> list[Any]:
    branches = [lambda *xs, jaxpr=jaxpr: site.run(as_graph(jaxpr), xs) for jaxpr in site.params["branches"]]
    results: list[Any] = lax.switch(index, branches, *inputs)
    return results


@rule("jit", "remat2")
def _call(site: Site, *inputs: Any) -> list[Any]:
    return site.run(as_graph(site.params["jaxpr"]), inputs)


def _kinds(graph: Graph) -> Iterator[str]:
    """The kind of every operation, nested ones included."""
    for operation in graph.operations:
        yield operation.kind
        for leaf in jax.tree.leaves(dict(operation.params)):
            if isinstance(leaf, Graph) or hasattr(leaf, "eqns"):
                yield from _kinds(as_graph(leaf))
