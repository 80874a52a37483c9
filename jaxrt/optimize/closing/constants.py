"""Passes that turn constants, and the work that XLA would fold into them, into derived weights."""

from typing import Any

from jaxrt.graph import Operation
from jaxrt.graph.kinds import ELEMENTWISE, MOVES, RESHAPES, is_reshape
from jaxrt.kernels.primitive import CALLS
from jaxrt.optimize.machine.fusion import is_fusable
from jaxrt.optimize.rewriter import Rewriter

_MOST_FOLDED = 1 << 16
"""Bytes."""
_MOST_EMBEDDED = 256
"""Elements."""


def fold_constants(editor: Rewriter) -> None:
    """Computes at plan time the small values that the machine makes slowly, or only to hand to a kernel."""
    calls = (operation for operation in editor.graph.operations if operation.primitive in CALLS)
    handed = {editor.before(x, is_reshape) for operation in calls for x in operation.inputs}
    for operation in editor.graph.operations:
        for x in operation.outputs:
            if (
                editor.is_static(x)
                and 0 < x.nbytes <= _MOST_FOLDED
                and (x in handed or _is_slow(editor, operation))
            ):
                editor.alias(x, editor.derive("folded", _itself, x, like=x))


def _is_slow(editor: Rewriter, operation: Operation) -> bool:
    if operation.kind in (*RESHAPES, *MOVES, "iota") or is_fusable(operation, editor.target):
        return False
    # What widens a weight must stay, or the bundle would hold the wide copy.
    return operation.kind not in ELEMENTWISE or editor.is_constant(operation.outputs[0])


def share_constants(editor: Rewriter) -> None:
    """Names each table by its content, so that the programs of a bundle hold one copy between them."""
    for x in dict.fromkeys(x for operation in editor.graph.operations for x in operation.inputs):
        if x.constant is not None and x.size > _MOST_EMBEDDED:
            editor.alias(x, editor.derive("constant", _itself, x, like=x))


def _itself(x: Any) -> Any:
    return x
