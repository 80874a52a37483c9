import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.optimize.closing.checks import check

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -3, 0.5, 1e-20, 1e20, 0.99999]


def complexes(rng, *shape):
    return rng.normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-11)])
def test_rare_functions_agree_with_xla(rng, dtype, tolerance):
    names = "tan asin acos atan sinh cosh asinh acosh atanh cbrt exp2 erf_inv lgamma digamma"
    names += " bessel_i0e bessel_i1e"
    x = np.concatenate([EDGES, rng.uniform(-1, 1, 200), rng.uniform(-5, 30, 200)]).astype(dtype)

    def work(x):
        steps = lax.bitcast_convert_type(lax.nextafter(x[5:], x[:-5]), np.int32)[5:]
        return [getattr(lax, name)(x) for name in names.split()], lax.rem(x, x[::-1]), steps

    with jax.enable_x64(dtype == np.float64):
        check(work, x, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("length", [1, 2, 7, 32, 37, 74, 257, 400, 2048])
def test_ffts_of_any_length(rng, length):
    def work(z, fft=jnp.fft):
        return fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z, length)

    def exact(z):
        return [
            y.astype(y.dtype.char.replace("D", "F").replace("d", "f")) for y in work(z.astype("D"), np.fft)
        ]

    check(work, complexes(rng, 2, length), reference=exact, atol=2e-6 * length**0.5)


def test_ffts_over_several_axes(rng):
    def work(z):
        return jnp.fft.fftn(z), jnp.fft.rfft2(z.real), jnp.fft.irfft2(z), jnp.angle(jnp.fft.rfft(z.imag))

    check(work, complexes(rng, 3, 5, 6), atol=1e-5)


def test_complex_arithmetic(rng):
    def work(z, at, w):
        names = "exp expm1 log log1p sqrt rsqrt sin cos tanh sign abs conj square logistic"
        moved = jnp.pad(z, 1, constant_values=1j), jnp.take(z, at, 0, fill_value=2j), z.at[at].add(w[:3])
        mixed = z @ w, z.real @ w, z / w, z**3, z**-2, z**w, z == z.T, z.sum(0), z.prod(1), jnp.cumprod(z, 0)
        return [getattr(lax, name)(z) for name in names.split()], moved, mixed, z * np.complex64(1 + 2j)

    at = np.array([1, 9, 1], np.int32)
    check(work, complexes(rng, 4, 4), at, weights={"w": complexes(rng, 4, 4)}, rtol=1e-5, atol=1e-5)


def test_complex_edges():
    parts = np.array([0, 1, -2, 1e30, np.inf, np.nan], np.float32)

    def work(x, y):
        z = lax.complex(x, y)
        return abs(z), [(w.real, w.imag) for w in (z / z.T, lax.exp(z[:3, :3]), lax.log(z[:4, :4]))]

    check(work, *np.meshgrid(parts, parts), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("partitionable", [True, False])
def test_random_draws_have_the_bits_of_jax(partitionable):
    def work(seed, key):
        keys = jax.random.split(jax.random.fold_in(key, seed), 3)
        draws = jax.vmap(lambda own: jax.random.bits(own, (5,), np.uint8))(keys), keys[seed % 3]
        return (
            draws,
            jax.random.bernoulli(jax.random.key(seed), 0.3, (3, 7)),
            jax.random.uniform(keys[0], (9,)),
        )

    with jax.threefry_partitionable(partitionable):
        check(work, np.int32(7), weights={"key": jax.random.key(3)})


def test_sampling(rng):
    def work(key, logits):
        noise = jax.random.normal(key, (50,)), jax.random.uniform(key, (9,), jnp.bfloat16)
        return noise, jax.random.categorical(key, logits), jax.random.permutation(key, 11)

    check(work, jax.random.PRNGKey(0), rng.normal(size=(8, 40)).astype(np.float32), atol=1e-6)


def test_small_linear_algebra(rng):
    def work(a, b):
        positive = a @ a.mT + jnp.eye(4)[None]
        options = [{"left_side": i > 3, "lower": i % 4 > 1, "transpose_a": i % 2 > 0} for i in range(8)]
        solved = [lax.linalg.triangular_solve(positive, a, **given) for given in options]
        factors = jnp.linalg.cholesky(positive), jnp.linalg.cholesky(a), lax.linalg.lu(b), lax.linalg.lu(b.mT)
        return solved, factors, jnp.linalg.solve(a, b), jnp.linalg.inv(positive), jnp.linalg.det(a)

    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 4, 4), (2, 4, 3)))
    check(work, a, b, rtol=1e-4, atol=1e-5)


def test_complex_linear_algebra(rng):
    def work(a, b):
        factor = jnp.linalg.cholesky(a @ a.mT.conj() + jnp.eye(3, dtype=a.dtype)[None])
        solved = lax.linalg.triangular_solve(factor, a, lower=True, transpose_a=True, conjugate_a=True)
        return solved, lax.linalg.lu(a), jnp.linalg.solve(a, b), jnp.tan(b), jnp.sinh(b), jnp.cosh(b)

    check(work, complexes(rng, 2, 3, 3), complexes(rng, 2, 3, 2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("part", "shape"), [(np.real, (5, 3)), (np.asarray, (3, 4))])
def test_qr_has_the_signs_of_lapack(rng, part, shape):
    def work(a, scales):
        q, r = jnp.linalg.qr(a * scales, "complete" if a.dtype.kind == "f" else "reduced")
        return q, r / scales

    a = complexes(rng, 5, *shape)
    a[1], a[2, :, 0] = np.triu(a[1]), 0
    scales = np.array([1, 1, 1, 1e-25, 1e25], np.float32).reshape(-1, 1, 1)
    check(work, part(a), part(scales.astype(a.dtype)), atol=1e-5)


@pytest.mark.parametrize(("part", "size"), [(np.real, 12), (np.asarray, 5)])
def test_eigenvalues_and_singular_values(rng, part, size):
    def work(a):
        upper = lax.map(lambda a: jnp.linalg.eigvalsh(a, "U", symmetrize_input=False), a)
        return upper, jnp.linalg.svdvals(a[:, 1:] * 1e-25) * 1e25

    a = complexes(rng, 5, size, size)
    a[1], a[2], a[3], a[4] = 0, 1, np.eye(size), a[4] * 0.1 ** np.arange(size)
    check(work, part(a), atol=3e-5)


def test_tridiagonal_systems(rng):
    below, middle, above, b = rng.normal(size=(4, 2, 5)).astype(np.float32)
    below[:, 0] = above[:, -1] = 0
    check(lax.linalg.tridiagonal_solve, below, middle + 4, above, b[..., None], atol=1e-5)
