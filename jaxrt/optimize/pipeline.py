"""The order of the passes."""

from collections.abc import Mapping
from typing import Any

from jaxrt.graph import Graph, prune
from jaxrt.optimize.contract import Optimized, Target


def optimize(graph: Graph, weights: Mapping[str, Any], target: Target) -> Optimized:
    """A faster form of `graph` for `target`. `weights` has the values of the graph's weights."""
    return Optimized(prune(graph))
