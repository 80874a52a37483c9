"""Loops, branches and calls."""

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
    if varies(length) and _has_effects(graph):
        raise site.refuse("has side effects, which would happen for the padding too")

    def step(carry: list[Any], row: Any) -> Any:
        index, xs = row
        results = site.run(graph, [*inputs[:consts], *carry, *xs])
        pairs = zip(results, carry, strict=False)
        return [jnp.where(index < site.real(length), new, old) for new, old in pairs], results[carried:]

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


def _has_effects(graph: Graph) -> bool:
    for operation in graph.operations:
        leaves = jax.tree.leaves(dict(operation.params))
        inner = [as_graph(leaf) for leaf in leaves if isinstance(leaf, Graph) or hasattr(leaf, "eqns")]
        if any(map(_has_effects, inner)) or operation.kind.startswith(("debug_", "io_")):
            return True
    return False
