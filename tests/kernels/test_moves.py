import jax
import numpy as np
import pytest

from jaxrt import kernels
from jaxrt.kernels import moves

pytestmark = pytest.mark.skipif(
    not kernels.available(moves.FAMILY), reason="the kernels are not built, or off"
)


@pytest.mark.parametrize("seed", range(8))
def test_windows_of_any_shape_and_dtype(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    sizes = [int(rng.choice([size, rng.integers(1, size + 1)])) for size in shape]
    axes = rng.permutation(len(shape))[: rng.integers(len(shape) + 1)]
    dtype = (np.int8, np.float16, np.float32, np.complex64)[seed % 4]
    whole, parts = (rng.integers(0, 99, s).astype(dtype) for s in (shape, (6, *sizes)))
    starts = rng.choice(np.array([0, 0, 0, 1, 2, -1, -(2**31), 2**31 - 1], np.int32), (6, len(axes)))

    taken, clamped, dropped = [], whole.copy(), whole.copy()
    for row, part in zip(starts, parts, strict=True):
        first = np.zeros(len(shape), int)
        first[axes] = row
        inside = np.clip(first, 0, shape - sizes)
        window = tuple(map(slice, inside, inside + sizes))
        taken.append(whole[window])
        clamped[window] = part
        if (inside == first).all():
            dropped[window] = part

    def run(whole):
        written = (moves.put(whole, starts, axes, parts, clamp=clamp) for clamp in (True, False))
        return moves.take(whole, starts, axes, sizes), *written

    for found, wanted in zip(jax.jit(run)(whole), (np.stack(taken), clamped, dropped), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


WHOLE, STARTS = np.zeros((4, 3), np.float32), np.zeros((2, 1), np.int32)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: moves.take(WHOLE, STARTS, [0], [5, 3]), "the window does not fit"),
        (lambda: moves.take(WHOLE, STARTS, [0], [3]), "the window has the wrong rank"),
        (lambda: moves.take(WHOLE, STARTS, [2], [1, 3]), "an axis is out of range"),
        (lambda: moves.take(WHOLE, STARTS, [0, 1], [1, 1]), "the starts do not fit"),
        (lambda: moves.take(WHOLE, STARTS.astype(np.int8), [0], [1, 3]), "the wrong dtype"),
        (lambda: moves.put(WHOLE, STARTS, [0], WHOLE[:1, None], clamp=True), "the parts do not fit"),
        (lambda: moves.reinterpret(WHOLE, (4, 3), np.complex64), "differs from the result in size"),
    ],
)
def test_what_would_leave_a_buffer_is_refused(misuse, message):
    with pytest.raises(Exception, match=message):
        misuse().block_until_ready()
