"""The order of the passes."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxrt.graph import Graph, prune
from jaxrt.optimize.batch_norm import fold_batch_norm
from jaxrt.optimize.contract import Optimized, Target
from jaxrt.optimize.convolution import native_convolutions
from jaxrt.optimize.editor import Editor
from jaxrt.optimize.fuse import fuse, is_small
from jaxrt.optimize.pooling import native_pooling

Pass = Callable[[Editor], None]

# Large operations go to kernels of their own. A small graph skips these, and is fused whole.
KERNELS: tuple[Pass, ...] = (
    native_convolutions,
    native_pooling,
)

PASSES: tuple[Pass, ...] = (
    # Rewrites that help on any device.
    fold_batch_norm,
    *KERNELS,
    # Whatever still depends only on weights is computed at plan time.
)


def optimize(graph: Graph, weights: Mapping[str, Any], target: Target) -> Optimized:
    """A faster form of `graph` for `target`. `weights` has the values of the graph's weights."""
    program = Optimized(prune(graph))
    skipped = KERNELS if is_small(program.graph, target) else ()
    for rewrite in (rewrite for rewrite in PASSES if rewrite not in skipped):
        editor = Editor(program, weights, target)
        rewrite(editor)
        program = editor.finish()
    return fuse(program, target)
