"""The rules, one file for each family of operations. Importing a file registers its rules."""

from jaxrt.pulse.rules import (
    attention,
    edges,
    framewise,
    gather,
    layout,
    lengths,
    loops,
    recurrence,
    scatter,
    slices,
    windows,
)

__all__ = [
    "attention",
    "edges",
    "framewise",
    "gather",
    "layout",
    "lengths",
    "loops",
    "recurrence",
    "scatter",
    "slices",
    "windows",
]
