"""A flat, named form of a jaxpr, and the analyses of it."""

from jaxrt.graph.evaluate import bind, evaluate, read
from jaxrt.graph.ir import Graph, Operation, Value
from jaxrt.graph.rewrite import has_effects, prune, substitute
from jaxrt.graph.source import source
from jaxrt.graph.trace import body, inline, splice, struct, trace

__all__ = [
    "Graph",
    "Operation",
    "Value",
    "bind",
    "body",
    "evaluate",
    "has_effects",
    "inline",
    "prune",
    "read",
    "source",
    "splice",
    "struct",
    "substitute",
    "trace",
]
