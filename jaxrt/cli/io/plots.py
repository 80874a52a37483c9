"""Plots, written as image files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrt.errors import require


def figure(rows: int = 1, *, share: bool = True) -> tuple[Any, Sequence[Any]]:
    """A figure and its axes, one above the other, which may `share` their x. It needs no screen."""
    canvas = require("matplotlib.figure", "plot", "A plot").Figure(
        (8, 1.5 + 2.5 * rows), layout="constrained"
    )
    axes = canvas.subplots(rows, 1, sharex=share, squeeze=False)[:, 0]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.3)
        axis.set_axisbelow(True)
    return canvas, axes


def save(canvas: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=120)
