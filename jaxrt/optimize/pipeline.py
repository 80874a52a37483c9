"""The order of the passes."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxrt.graph import Graph, prune
from jaxrt.optimize.batch_norm import fold_batch_norm
from jaxrt.optimize.contract import Optimized, Target
from jaxrt.optimize.convolution import native_convolutions
from jaxrt.optimize.editor import Editor
from jaxrt.optimize.pooling import native_pooling

Pass = Callable[[Editor], None]

PASSES: tuple[Pass, ...] = (
    # Rewrites that help on any device.
    fold_batch_norm,
    # Large operations go to kernels of their own.
    native_convolutions,
    native_pooling,
    # Runs of the small operations that are left go to one kernel.
    # Whatever still depends only on weights is computed at plan time.
)


def optimize(graph: Graph, weights: Mapping[str, Any], target: Target) -> Optimized:
    """A faster form of `graph` for `target`. `weights` has the values of the graph's weights."""
    program = Optimized(prune(graph))
    for rewrite in PASSES:
        editor = Editor(program, weights, target)
        rewrite(editor)
        program = editor.finish()
    return program
