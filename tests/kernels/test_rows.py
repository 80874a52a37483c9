from functools import partial

import jax
import numpy as np
import pytest

from jaxrt.kernels.rows import hold, normalize, rotate, write
from tests.optimize.passes import needs_kernels, normal


@pytest.mark.parametrize(("width", "centred"), [(1, False), (7, True), (131, False), (131, True)])
def test_a_norm_equals_numpys_and_keeps_nan_in_its_row(instructions, width, centred):
    x, affine = normal(0, (70, width), (2, width))
    x += 3
    x[5, -1], x[9, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        y = x - centred * x.mean(-1, keepdims=True, dtype=float) if centred else x.astype(float)
        wanted = y / np.sqrt(np.mean(y**2, -1, keepdims=True) + 0.01) * affine[0] + affine[1]
    found = jax.jit(lambda *a: normalize(*a, centred=centred, epsilon=0.01))(x, affine)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@needs_kernels
def test_a_scale_of_another_width_is_an_error():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="must be .2, width"):
        np.asarray(normalize(*normal(0, (3, 8), (2, 7)), centred=True, epsilon=0.1))


@pytest.mark.parametrize("width", [2, 38, 64])
def test_a_rotation_equals_numpys(instructions, width):
    x, table = normal(1, (2, 25, 3, width), (25, 2, width))
    wanted = x * table[:, :1] + np.roll(x, width // 2, -1) * table[:, 1:]
    np.testing.assert_allclose(
        jax.jit(lambda x, t: rotate(x, hold(t), repeat=3))(x, table), wanted, atol=1e-6
    )


@needs_kernels
def test_a_table_of_another_width_is_an_error():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the table must be"):
        np.asarray(rotate(*normal(0, (3, 8), (3, 2, 6)), repeat=1))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("mapped", [(0, 0, 0), (0, 0, None), (None, None, 0)])
def test_a_write_equals_xlas_in_every_lane_wherever_it_starts(instructions, axis, mapped):
    shape = [2 if a == axis else size for a, size in enumerate((5, 7, 3))]
    arrays = (*normal(0, (4, 5, 7, 3), (4, *shape)), np.int32([1, 0, 2**31 - 1, -3]))
    arrays = [x if lanes == 0 else x[0] for x, lanes in zip(arrays, mapped, strict=True)]
    xlas = partial(jax.lax.dynamic_update_slice_in_dim, axis=axis, allow_negative_indices=False)
    found, wanted = (jax.jit(jax.vmap(fn, mapped))(*arrays) for fn in (partial(write, axis=axis), xlas))
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("part", "starts", "axis", "message"),
    [
        ((2, 5), (), 1, "does not fit"),
        ((1, 1), (), 1, "does not fit"),
        ((2, 1), (3,), 1, "one start"),
        ((2, 1), (), 2, "axis does not fit"),
    ],
)
def test_a_write_that_does_not_fit_is_an_error(instructions, part, starts, axis, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        np.asarray(write(np.ones((2, 4), "f"), np.ones(part, "f"), np.zeros(starts, "i"), axis=axis))
