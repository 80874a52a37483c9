import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.optimize.closing.checks import check

EDGES = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1,
    -1,
    0.5,
    255.5,
    -129,
    65519,
    65520,
    2**31,
    2**32,
    3e-8,
    3.4e38,
]


def integers(rng, dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 2, info.bits - 1, info.bits, info.min, info.max, ~dtype(0)], dtype)
    return np.concatenate([edges, rng.integers(info.min, info.max, 5, dtype)])


def integer_work(x, y):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    binary = [f(x, y) for f in (lax.add, lax.mul, lax.div, lax.rem, lax.lt, lax.ge, lax.max, *shifts)]
    unary = [f(x) for f in (lax.bitwise_not, lax.neg, lax.sign, lax.clz, lax.population_count)]
    reduced = [f(y, (1,)) for f in (lax.reduce_sum, lax.reduce_min, lax.reduce_xor, lax.reduce_and)]
    # Halved, so that a result which was not wrapped inside the machine shows.
    halves = [z >> 1 for z in (x + y, x * y, x << y, ~x, x @ y, lax.cumsum(y, 1))]
    return binary, unary, reduced, halves, y.argmax(1), jnp.sort(y), x.astype(np.float32), x.astype(np.int8)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32])
def test_integers_wrap_shift_and_compare_as_in_xla(rng, dtype):
    x, y = np.meshgrid(*[integers(rng, dtype)] * 2, indexing="ij")
    check(integer_work, x, y, everywhere=dtype == np.uint32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_16_bit_float_widens_and_every_tie_rounds(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.stack([ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(0))])

        def convert(x, y):
            return x.astype(np.float32), y.astype(dtype), y.astype(dtype).astype(np.float32)

        check(convert, every, near, reference=convert, everywhere=True)


def test_conversions_saturate_and_reinterpret_as_in_xla():
    dtypes = (bool, np.int8, np.uint8, np.uint16, np.int32, np.uint32, jnp.bfloat16, np.float16)

    def convert(x, flags):
        halves = lax.bitcast_convert_type(x, np.uint16)
        bits = halves, lax.bitcast_convert_type(halves + 1, np.int32), lax.bitcast_convert_type(x, np.int8)
        signed = lax.bitcast_convert_type(x[5:].astype(np.float16), np.int16) >> 1
        reduced = [lax.reduce_precision(x * 1.37, *bits) for bits in ((5, 10), (8, 7), (4, 3))]
        return [[y.astype(dtype) for dtype in dtypes] for y in (x, flags)], bits, signed, reduced

    check(convert, np.array(EDGES, np.float32), np.array([True, False]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_16_bit_arithmetic_rounds_after_each_operation(rng, dtype):
    x, y = rng.normal(size=(2, 7, 7)).astype(dtype)

    def work(x, y):
        return (x * y + x) / y - x, x.max(0), jnp.where(x > y, x, 0.1), jnp.sort(x)

    check(work, x, y, reference=lambda x, y: work(jnp.asarray(x), jnp.asarray(y)))
    check(lambda x, w: jax.nn.softmax(x @ w), x, weights={"w": y}, atol=0.01)


def test_a_product_that_names_its_algorithm_rounds_its_operands(rng):
    x = rng.normal(size=(7, 7)).astype(np.float32)
    rounded = x.astype(jnp.bfloat16).astype(np.float32)
    check(
        lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"),
        x,
        reference=lambda _: rounded @ rounded,
        atol=1e-5,
    )


def test_64_bits_mix_with_narrower_dtypes(rng):
    def work(x, y, n):
        narrow = (x.astype(np.float32) * y).astype(np.float64)
        words = lax.bitcast_convert_type(narrow.astype(np.float32), np.uint32).astype(np.uint64)
        return (
            narrow,
            words,
            x[n.astype(np.int64)],
            y[n],
            integer_work(*jnp.meshgrid(n, n)),
            y.astype(np.uint64),
        )

    with jax.enable_x64():
        x = np.concatenate([EDGES[:-1], rng.normal(size=9)])
        check(work, x, x[::-1].astype(np.float32), integers(rng, np.uint64), everywhere=True)


def test_long_products_of_integers_are_exact(rng):
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in ((9, 300), (300, 40)))

    def work(x, w):
        taps = lax.conv(x[None].astype(np.int32), w[:27, :2].reshape(2, 9, 3).astype(np.int32), (2,), "SAME")
        return jnp.matmul(x, w, preferred_element_type=np.int32), (x > 120) @ (w > 100), taps

    check(work, x, weights={"w": w})


def test_empty_arrays_pass_through(rng):
    def work(x, none):
        rounds = lax.scan(lambda total, row: (total + row, row), x[0], none)
        joined = jnp.concatenate([none, x, none * 2]), jnp.pad(none, 1, constant_values=3), jnp.split(x, [0])
        return (
            none.sum(0),
            none.max(0, initial=-1),
            none.T @ none,
            x.at[:0].set(none),
            rounds,
            joined,
            none > 0,
        )

    check(work, rng.normal(size=(2, 3)).astype(np.float32), np.zeros((0, 3), np.float32))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float8_e4m3fn])
def test_weights_of_rare_dtypes_are_widened(rng, dtype):
    def work(x, at, table):
        return x @ table.astype(np.float32), table[at].T.astype(np.float32)

    table = jnp.asarray(rng.integers(-8, 8, (9, 6))).astype(dtype)
    check(work, np.ones((2, 9), np.float32), np.array([3, 0, 99], np.int32), weights={"table": table})
