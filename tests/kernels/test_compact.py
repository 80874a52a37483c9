import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrt.kernels import compact, panels
from jaxrt.kernels.product import Epilogue, product
from tests.optimize.passes import normal

SPECIAL = [0x0000, 0x8000, 0x0001, 0x807F, 0x0080, 0x1234]
"""The bits of both zeros, of subnormal numbers and of tiny ones."""


def trained(seed, depth, columns):
    """Columns of very different scale, with a few values far below their neighbours."""
    rng = np.random.default_rng(seed)
    matrix = rng.uniform(0.01, 1, (depth, columns)) * rng.choice([-1, 1], (depth, columns))
    matrix = (matrix * 2.0 ** rng.integers(-30, 30, columns)).astype(jnp.bfloat16)
    matrix.view(np.uint16).flat[rng.integers(0, matrix.size, len(SPECIAL))] = SPECIAL
    return matrix


def restored(words, depth, columns):
    return np.asarray(panels.unpack(compact.expand(words, depth, columns), depth, columns))


def multiplied(x, packed, columns, narrow=False):
    return product(x, packed, epilogues=[Epilogue(columns)], narrow=narrow)[0]


@pytest.mark.parametrize("seed", range(4))
def test_every_bit_comes_back_whatever_the_sizes_and_strides(instructions, seed):
    depth, columns = np.random.default_rng(seed).integers(1, [300, 150]).tolist()
    matrix = trained(seed, depth, columns)
    spaced = np.repeat(matrix, 2, axis=1)[:, ::2]
    for view in (matrix, np.asfortranarray(matrix), spaced, matrix[::-1].copy()[::-1]):
        found = restored(compact.compress(view), depth, columns)
        np.testing.assert_array_equal(found.view(np.uint16), matrix.view(np.uint16))


def test_every_bfloat16_can_be_held(instructions):
    # A column has 16 exponents of one sign: NaN and infinity are among the last one's.
    matrix = np.arange(1 << 16, dtype=np.uint16).reshape(32, 2048).T.view(jnp.bfloat16)
    found = restored(compact.compress(matrix), *matrix.shape)
    np.testing.assert_array_equal(found.view(np.uint16), matrix.view(np.uint16))


def test_every_instruction_set_writes_the_same_words(instructions, monkeypatch):
    matrix = trained(5, 130, 75)
    words = compact.compress(matrix)
    monkeypatch.setenv("JAXRT_KERNELS", "portable")
    np.testing.assert_array_equal(words, compact.compress(matrix))


def test_it_takes_three_quarters_of_the_bytes(instructions):
    (matrix,) = normal(0, (576, 192))
    assert 0.75 < compact.compress(matrix.astype(jnp.bfloat16)).nbytes / (2 * matrix.size) < 0.76


def test_a_pruned_matrix_is_refused(instructions):
    (matrix,) = normal(0, (100, 70))
    assert compact.compress(np.where(matrix > -2, matrix, 0).astype(jnp.bfloat16)) is None


@pytest.mark.parametrize("narrow", [False, True])
def test_a_product_is_bit_for_bit_that_of_the_plain_matrix(instructions, narrow):
    matrix, (x,) = trained(1, 75, 45), normal(1, (40, 75))
    matrix[70, 3], matrix[71, 3] = 0, 1e-30
    # An infinity tells an exact zero from a tiny value.
    x[0, 70], x[1, 71], x[2, 74] = np.inf, np.inf, np.nan
    run = jax.jit(lambda w: [multiplied(x[:rows], w, 45, narrow) for rows in (*range(1, 14), 40)])
    found, wanted = run(compact.compress(matrix)), run(panels.pack(matrix))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(a, b)
    assert np.isnan(found[-1][0, 3]) and found[-1][1, 3] == np.inf


def test_columns_are_looked_up_exactly_in_every_lane(instructions):
    matrix, indices = trained(2, 37, 70), np.int32([range(-1, 35), range(35, 71)])
    words = compact.compress(matrix)
    found = jax.jit(jax.vmap(lambda i: compact.take_columns(words, i, 37, 70)))(indices)
    wanted = matrix.T[indices.clip(0, 69)].astype(np.float32)
    np.testing.assert_array_equal(np.asarray(found).view(np.uint32), wanted.view(np.uint32))


def test_words_that_mean_nothing_are_read_within_their_buffer(instructions):
    words = np.full(compact.size(16, 8), 0xFFFFFFFF, np.uint32)
    words[-20:] = np.random.default_rng(0).integers(0, 1 << 32, 20)
    words[panels.WIDTH * 7] = 0  # The first panel claims every exception, and more.
    assert np.asarray(multiplied(np.ones((2, 16), "f"), words, 8)).shape == (2, 8)
    assert np.asarray(compact.take_columns(words, np.int32([3]), 16, 8)).shape == (1, 16)


def test_too_few_words_are_an_error(instructions):
    words = compact.compress(trained(0, 16, 8))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="too short"):
        np.asarray(multiplied(np.ones((1, 200), "f"), words, 8))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="too short"):
        np.asarray(compact.take_columns(words, np.int32([0]), 200, 8))
    with pytest.raises(ValueError, match="too few"):
        compact.expand(words, 200, 8)
