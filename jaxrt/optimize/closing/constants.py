"""Passes that turn constants, and the work that XLA would fold into them, into derived weights."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Operation, Value, bind
from jaxrt.graph.kinds import ELEMENTWISE, MOVES, RESHAPES, is_reshape
from jaxrt.kernels.machine import WIDE
from jaxrt.kernels.primitive import CALLS
from jaxrt.optimize.machine.fusion import is_fusable
from jaxrt.optimize.rewriter import Rewriter

_MOST_FOLDED = 1 << 16
"""Bytes."""
_MOST_EMBEDDED = 256
"""Elements."""
_REARRANGING = ("gather", "dynamic_slice", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim")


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
            elif operation.kind == "convert_element_type" and _is_rare(operation.inputs[0]):
                _widen(editor, operation)


def _is_slow(editor: Rewriter, operation: Operation) -> bool:
    if operation.kind in (*RESHAPES, *MOVES, "iota") or is_fusable(operation, editor.target):
        return False
    # What widens a weight must stay, or the bundle would hold the wide copy.
    return operation.kind not in ELEMENTWISE or editor.is_constant(operation.outputs[0])


def _widen(editor: Rewriter, cast: Operation) -> None:
    """Stores a weight of 4-bit integers or 8-bit floats in the next dtype that holds its values."""
    x, steps = cast.inputs[0], [cast]
    while not editor.is_static(x) and (step := editor.producer(x, *_REARRANGING)):
        x, steps = step.inputs[0], [step, *steps]
    if editor.is_static(x):
        dtype = np.dtype(np.int8 if jnp.issubdtype(x.dtype, np.integer) else jnp.bfloat16)
        wide = editor.derive(f"as {dtype}", partial(jnp.asarray, dtype=dtype), x)
        indices = (index for step in steps for index in step.inputs[1:])
        editor.replace(cast.outputs, partial(_through, steps), wide, *indices)


def _is_rare(x: Value) -> bool:
    return isinstance(x.dtype, np.dtype) and x.dtype.itemsize == 1 and not WIDE.emulates(x.dtype)


def _through(steps: list[Operation], x: Any, *others: Any) -> Any:
    rest = iter(others)
    for step in steps:
        (x,) = bind(step, x, *(next(rest) for _ in step.inputs[1:]))
    return x


def share_constants(editor: Rewriter) -> None:
    """Names each table by its content, so that the programs of a bundle hold one copy between them."""
    for x in dict.fromkeys(x for operation in editor.graph.operations for x in operation.inputs):
        if x.constant is not None and x.size > _MOST_EMBEDDED:
            editor.alias(x, editor.derive("constant", _itself, x, like=x))


def _itself(x: Any) -> Any:
    return x
