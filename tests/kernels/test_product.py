import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrt import kernels
from jaxrt.kernels import loader, panels
from jaxrt.kernels.product import OPERATIONS, Epilogue, product
from tests.optimize.passes import normal

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8]


def multiplied(x, matrix, *operands, narrow=False, **epilogue):
    epilogues = [Epilogue(matrix.shape[1], operands=len(operands), **epilogue)]
    return product(x, panels.pack(matrix), *operands, epilogues=epilogues, narrow=narrow)[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_equals_numpys_for_every_tile_height(instructions, dtype):
    x, matrix = normal(0, (101, 37), (37, 45))
    matrix = (matrix * 20).astype(dtype)
    heights = [*range(1, 14), 101]
    results = jax.jit(lambda x, w: [multiplied(x[:rows], w) for rows in heights])(x, matrix)
    for rows, result in zip(heights, results, strict=True):
        np.testing.assert_allclose(
            result, x[:rows].astype(float) @ matrix.astype(float), rtol=1e-5, atol=2e-4
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_with_a_bias_and_a_residual(instructions, seed):
    rows, depth, columns = np.random.default_rng(seed).integers(1, [150, 2500, 200]).tolist()
    x, matrix, bias, residual = normal(seed, (rows, depth), (depth, columns), (columns,), (rows, columns))
    matrix = (matrix * depth**-0.5).astype(DTYPES[seed])
    steps = (("add", 0, 1), ("mul", 4, 3), ("sub", 5, 2))
    result = jax.jit(lambda *a: multiplied(*a, constants=(0.5,), steps=steps))(x, matrix, bias, residual)
    np.testing.assert_allclose(result, (x @ matrix.astype(float) + bias) * 0.5 - residual, atol=2e-5)


def test_each_step_of_an_epilogue_agrees_with_xla_on_any_float(instructions):
    special = [0.0, -0.0, 1e-20, 88.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
    a = np.concatenate([special, np.linspace(-9, 9, 500), np.linspace(-80, 80, 40)]).astype(np.float32)
    b = np.roll(a, 3)
    binary = ("add", "sub", "mul", "div", "max", "min")

    def both(a, b):
        x, matrix = jnp.ones((1, 1)), jnp.ones((1, len(a)))
        found = {op: multiplied(x, matrix, a, b, steps=((op, 1, 2),))[0] for op in OPERATIONS[1:]}
        return found, {op: getattr(lax, op)(*((a, b) if op in binary else (a,))) for op in found}

    found, wanted = jax.jit(both)(a, b)
    for op in found:
        np.testing.assert_allclose(
            found[op], wanted[op], rtol=1e-5 if op == "erfc" else 1e-6, atol=1e-36, err_msg=op
        )


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_nan_and_infinity_reach_only_their_own_row_or_column(instructions, dtype):
    x, matrix = normal(1, (5, 19), (19, 33))
    x[1, 18], x[3, 0], matrix[7, 32], matrix[18, 2] = np.nan, np.inf, -np.inf, np.nan
    matrix = matrix.astype(dtype)
    np.testing.assert_allclose(
        jax.jit(lambda *a: multiplied(*a))(x, matrix), jnp.dot(x, matrix.astype("f")), atol=1e-5
    )


def test_a_bfloat16_product_rounds_x_to_the_nearest_and_ties_to_even(instructions):
    edges = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF]
    x = np.uint32([*edges, *(bits | 1 << 31 for bits in edges)]).view(np.float32)[:, None]
    found = jax.jit(lambda *a: multiplied(*a, narrow=True))(x, np.ones((1, 1), jnp.bfloat16))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, x.astype(jnp.bfloat16).astype(np.float32))


@pytest.mark.parametrize("rows", [1, 2, 29])
def test_a_bfloat16_product_rounds_x_and_sums_in_float32(instructions, rows):
    x, matrix = normal(2, (rows, 75), (75, 41))
    matrix = matrix.astype(jnp.bfloat16)
    wanted = x.astype(jnp.bfloat16).astype(float) @ matrix.astype(float)
    np.testing.assert_allclose(jax.jit(lambda *a: multiplied(*a, narrow=True))(x, matrix), wanted, atol=2e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_bfloat16_product_of_many_rows_keeps_them_apart(instructions, seed):
    rows, depth, columns = np.random.default_rng(seed).integers([9, 1, 1], [300, 700, 100]).tolist()
    x, matrix, bias, residual = normal(seed, (rows, depth), (depth, columns), (columns,), (rows, columns))
    x[3, -1], x[-1, 0], matrix = np.nan, np.inf, (matrix * depth**-0.5).astype(jnp.bfloat16)
    steps = (("add", 0, 1), ("sub", 3, 2))
    found = jax.jit(lambda *a: multiplied(*a, narrow=True, steps=steps))(x, matrix, bias, residual)
    with np.errstate(invalid="ignore"):
        wanted = x.astype(jnp.bfloat16).astype(float) @ matrix.astype(float) + bias - residual
    np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.slow
def test_a_processor_with_a_matrix_unit_passes_without_it():
    if not loader.supports("amx"):
        pytest.skip("AMX is not in use, so the other tests have shown this")
    files = [__file__, str(Path(__file__).with_name("test_convolution.py"))]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "bfloat16 and avx512", *files]
    subprocess.run(command, env=os.environ | {"JAXRT_AMX": "off"}, check=True)


def test_every_float16_is_widened_exactly(instructions):
    matrix = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    found = jax.jit(lambda *a: multiplied(*a))(np.ones((1, 1), "f"), matrix)
    np.testing.assert_array_equal(found, matrix.astype(np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_keeps_every_bit(dtype):
    bits = np.random.default_rng(3).integers(0, 256, (21, 35 * jnp.dtype(dtype).itemsize), np.uint8)
    restored = jax.jit(lambda w: panels.unpack(panels.pack(w), 21, 35))(bits.view(dtype))
    np.testing.assert_array_equal(np.asarray(restored).view(np.uint8), bits)


def test_threads_that_call_at_once_get_their_own_results(instructions):
    matrix, *xs = normal(4, (300, 500), *[(20, 300)] * 12)
    run = jax.jit(lambda *a: multiplied(*a))
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda x: [np.asarray(run(x, matrix)) for _ in range(5)], xs))
    for x, repeats in zip(xs, results, strict=True):
        np.testing.assert_allclose(repeats, [x @ matrix] * 5, atol=2e-4)


@pytest.mark.parametrize(
    ("depth", "dtype", "operand", "epilogue", "message"),
    [
        (40, "float32", 8, Epilogue(8, operands=1), "packed matrix has the wrong shape"),
        (16, "float32", 8, Epilogue(80, operands=1), "packed matrix has the wrong shape"),
        (16, "int32", 8, Epilogue(8, operands=1), "wrong dtype"),
        (16, "float32", 7, Epilogue(8, operands=1), "neither a row nor"),
        (16, "float32", 8, Epilogue(8, operands=2), "an input is missing"),
        (16, "float32", 8, Epilogue(8, operands=1, steps=(("add", 0, 2),)), "epilogue is malformed"),
    ],
)
def test_a_call_that_does_not_fit_is_an_error(depth, dtype, operand, epilogue, message):
    if not kernels.available("product"):
        pytest.skip("the kernels are not built, or off")
    packed = np.zeros(panels.packed_shape(16, 8, jnp.float32), np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        np.asarray(
            product(np.ones((2, depth), dtype), packed, np.ones(operand, "f"), epilogues=[epilogue])[0]
        )
