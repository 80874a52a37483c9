"""Says when a live plan should be closed too: it is then all native, and can run as one call."""

import numpy as np

from jaxrt import kernels
from jaxrt.graph import Operation
from jaxrt.graph.kinds import MOVES, PLAIN, PRODUCTS, RESHAPES
from jaxrt.kernels import moves
from jaxrt.kernels.machine import kind_of
from jaxrt.kernels.primitive import CALLS
from jaxrt.optimize.closing.closure import is_free
from jaxrt.optimize.closing.windows import LOOKUPS, is_written
from jaxrt.optimize.machine.fusion import is_fusable
from jaxrt.optimize.rewriter import Rewriter

_EXACT = {*MOVES, *RESHAPES, *LOOKUPS, "split", "iota", "select_n", "real", "imag", "complex", "conj"}
_PASSES = dict.fromkeys((*_EXACT, *PLAIN, "square", "reduce_sum", "reduce_max"), 1) | {"fft": 32}
"""For the operations that are nearly as quick in the machine as in XLA, how often it goes over their data."""

_SPARE = 1 << 16
"""Elements. To pass over so many costs about as much as to leave a native call and start another."""
_WEIGHT_BYTES = 256
"""One more element for so many bytes of weights is lost in the time that it takes to read them."""


def closes_for_free(editor: Rewriter) -> bool:
    """Whether a graph has products, and `fuse` would leave XLA only a little light work between them."""
    graph, target = editor.graph, editor.target
    if not target.native or target.lanes or not kernels.available(moves.FAMILY):
        return False
    if not all(isinstance(x.dtype, np.dtype) for x in (*graph.arguments, *graph.results)):
        return False
    has_kernels = any(operation.primitive in CALLS for operation in graph.operations)
    if not has_kernels and not editor.find(*PRODUCTS):
        return False
    cost, spare = 0, _SPARE + sum(weight.nbytes for weight in graph.weights.values()) // _WEIGHT_BYTES
    left = [operation for operation in graph.operations if not _is_native(editor, operation)]
    for operation in left:
        if operation.kind == "dynamic_update_slice" and is_written(editor, operation):
            continue
        if operation.kind not in _PASSES or _rounds_often(operation):
            return False
        touched = operation.outputs if operation.kind in LOOKUPS else (*operation.inputs, *operation.outputs)
        cost += _PASSES[operation.kind] * max(x.size for x in touched)
    return (has_kernels or bool(left)) and cost <= spare


def _is_native(editor: Rewriter, operation: Operation) -> bool:
    is_idle = operation.kind == "filled" or is_free(operation)
    return is_idle or operation.primitive in CALLS or is_fusable(operation, editor.target)


def _rounds_often(operation: Operation) -> bool:
    """The machine rounds after each operation in 16 bits, where XLA may keep more."""
    dtype = operation.outputs[0].dtype
    is_narrow = not isinstance(dtype, np.dtype) or (kind_of(dtype) == "f" and dtype.itemsize < 4)
    return is_narrow and operation.kind not in _EXACT
