"""Passes that turn constants, and the work that XLA would fold into them, into derived weights."""

from typing import Any

from jaxrt.graph.kinds import ELEMENTWISE, MOVES, RESHAPES
from jaxrt.optimize.machine.fusion import is_fusable
from jaxrt.optimize.rewriter import Rewriter

_MOST_FOLDED = 1 << 16
"""Bytes."""
_MOST_EMBEDDED = 256
"""Elements."""


def fold_constants(editor: Rewriter) -> None:
    """Computes at plan time the small results of operations that are slow in the machine, or not in it."""
    for operation in editor.graph.operations:
        outputs = operation.outputs
        if not all(editor.is_static(x) and 0 < x.nbytes <= _MOST_FOLDED for x in outputs):
            continue
        is_cheap = operation.kind in (*RESHAPES, *MOVES, "iota") or is_fusable(operation, editor.target)
        # What widens a weight must stay, or the bundle would hold the wide copy.
        if not is_cheap and (operation.kind not in ELEMENTWISE or all(map(editor.is_constant, outputs))):
            for x in outputs:
                editor.alias(x, editor.derive("folded", _itself, x, like=x))


def share_constants(editor: Rewriter) -> None:
    """Names each table by its content, so that the programs of a bundle hold one copy between them."""
    for x in dict.fromkeys(x for operation in editor.graph.operations for x in operation.inputs):
        if x.constant is not None and x.size > _MOST_EMBEDDED:
            editor.alias(x, editor.derive("constant", _itself, x, like=x))


def _itself(x: Any) -> Any:
    return x
