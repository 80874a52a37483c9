"""In a pool, writes each lane's new frames into its cache with one kernel.

Mapped over lanes, a `dynamic_update_slice` becomes a scatter, which XLA shares among its threads however
little it writes. Waking them costs far more than the copy.
"""

from functools import partial

import jax.numpy as jnp

from jaxrt import kernels
from jaxrt.kernels.rows import write
from jaxrt.optimize.editor import Editor
from jaxrt.optimize.products import has_native_products


def native_updates(editor: Editor) -> None:
    if not (editor.target.lanes and has_native_products(editor) and kernels.available("rows")):
        return
    for operation in editor.graph.operations:
        if operation.kind != "dynamic_update_slice":
            continue
        whole, part, *starts = operation.inputs
        axes = [axis for axis, size in enumerate(whole.shape) if part.shape[axis] != size]
        if len(axes) == 1 and part.size and (whole.dtype, starts[axes[0]].dtype) == (jnp.float32, jnp.int32):
            (axis,) = axes
            editor.replace(
                operation.outputs[0], partial(write, axis=axis), whole, part, starts[axis], key=axis
            )
