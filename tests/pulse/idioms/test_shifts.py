"""Whatever is taken for a relative shift has the entries of one. The chains here are shifts, or nearly."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.graph import Editor, body
from jaxrt.pulse.idioms.shifts import shifts


def chain(rng):
    """Pads rows, cuts them to another length, and crops. It runs on NumPy as well as on JAX."""
    rows, width = (int(size) for size in rng.integers((4, 4), (8, 14)))
    left, right, top, skip, first = (
        int(n) for n in rng.integers(0, (2, 2, 2, 9, 3)) * (1, 1, rng.random() < 0.2, 1, 1)
    )
    step = width + left + right + int(rng.choice([-1, -1, -1, 1, 0, -2]))
    columns = int(rng.integers(1, max(step - first, 1) + 1))

    def run(library, x):
        flat = library.pad(x, ((0, 0), (top, 0), (left, right))).reshape(2, -1)
        flat = library.pad(flat, ((0, 0), (0, skip + rows)))[:, skip : skip + rows * step]
        return flat.reshape(2, rows, step)[..., first : first + columns]

    return run, 1.0 + np.arange(2 * rows * width, dtype=np.float32).reshape(2, rows, width)


def test_a_shift_that_is_found_takes_the_entries_that_the_chain_does():
    rng, found = np.random.default_rng(0), 0
    for _ in range(80):
        run, x = chain(rng)
        editor = Editor(graph := body(jax.make_jaxpr(lambda x, run=run: run(jnp, x))(x)))
        spots = [spot for spot in shifts(editor) if spot.operation.outputs == graph.outputs]
        if not spots:
            continue
        spots[0].rewrite(editor)
        (shift,) = (op for op in editor.edited().operations if op.kind == "shift")
        if shift.inputs != graph.inputs:
            continue
        want = run(np, x)
        i, j = np.indices(want.shape[1:])
        column = shift.params["start_indices"][0] + shift.params["sign"] * (j - i)
        inside = (column >= 0) & (column < x.shape[2])
        np.testing.assert_array_equal(want[:, inside], x[:, i[inside], column[inside]])
        found += 1
    assert found > 10
