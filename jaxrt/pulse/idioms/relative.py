"""Rewrites relative positions, wherever their sizes follow the length.

Within blocks of a fixed size the same operations stream as they are, so two traces choose what to rewrite.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxrt.graph import Editor, Graph, Matcher, Operation, body, call, source
from jaxrt.graph.compat import scan_parts
from jaxrt.pulse.idioms.flattened import flattenings
from jaxrt.pulse.idioms.normalize import normalize
from jaxrt.pulse.idioms.shifts import middles, shifts
from jaxrt.pulse.idioms.spots import Spot

_Idiom = Callable[[Matcher], Iterable[Spot]]


@dataclass(frozen=True)
class Rewrite:
    """Applies an idiom on some `lines` of the model, but not where it has the sizes that stand `still`."""

    idiom: _Idiom
    lines: frozenset[str]
    still: frozenset[tuple[str, int, int]]

    def __call__(self, graph: Graph) -> Graph:
        editor, done = Editor(graph), set()
        for spot in self.idiom(editor):
            if source(spot.operation) in self.lines and _moves(spot, self.still) and spot.rewrite not in done:
                spot.rewrite(editor)
                done.add(spot.rewrite)
        return normalize(editor.edited())


def rewrites(graph: Graph, other: Graph) -> list[Rewrite]:
    """What to apply in turn to every trace of a model, of which these are two."""
    chosen = []
    for idiom in (_layers, flattenings, shifts, middles):
        if idiom is middles and not Matcher(graph).find("shift"):
            break
        ours, theirs = (list(idiom(Matcher(trace))) for trace in (graph, other))
        still = _sizes(ours) & _sizes(theirs)
        lines = [{source(x.operation) for x in spots if _moves(x, still)} for spots in (ours, theirs)]
        if shared := frozenset(lines[0] & lines[1]):
            chosen.append(rewrite := Rewrite(idiom, shared, still))
            graph, other = rewrite(graph), rewrite(other)
    return chosen


def _sizes(spots: Iterable[Spot]) -> frozenset[tuple[str, int, int]]:
    lines = ((source(spot.operation), spot.sizes) for spot in spots)
    return frozenset((line, *size) for line, sizes in lines for size in enumerate(sizes))


def _moves(spot: Spot, still: frozenset[tuple[str, int, int]]) -> bool:
    return len(_sizes([spot]) - still) >= spot.needs


def _layers(matcher: Matcher) -> Iterator[Spot]:
    """A loop over layers is unrolled, so that the shift in each meets the table that all share."""
    for operation in matcher.find("scan"):
        inside = Matcher(normalize(body(operation.params["jaxpr"])))
        unroll = partial(_unroll, operation, inside.graph)
        yield from (spot._replace(rewrite=unroll) for spot in (*flattenings(inside), *shifts(inside)))


def _unroll(operation: Operation, layer: Graph, editor: Editor) -> None:
    def layers(*arrays: Any) -> list[Any]:
        (constants, carry, xs), ys = scan_parts(operation.params, arrays), {}
        for index in range(operation.params["length"])[:: -1 if operation.params["reverse"] else 1]:
            results = call(layer, *constants, *carry, *(jnp.asarray(x)[index] for x in xs))
            carry, ys[index] = results[: len(carry)], results[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*(ys[index] for index in sorted(ys)), strict=True))]

    editor.replace(operation.outputs, layers, *operation.inputs)
