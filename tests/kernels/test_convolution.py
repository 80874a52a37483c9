import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxrt import kernels
from jaxrt.kernels.convolution import Slide, convolve, max_pool, pack, unpack

pytestmark = pytest.mark.usefixtures("instructions")

SAME = Slide(3, padding=(1, 1))


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@functools.partial(jax.jit, static_argnames=("window", "groups"))
def by_xla(x, kernel, window, groups=1):
    _, strides, padding, dilation, spread = zip(*window, strict=True)
    space = "DHW"[-len(window) :]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, kernel, strides, padding, spread, dilation, layouts, groups)


def natively(x, kernel, window, groups=1):
    ones = np.ones(kernel.shape[-1], np.float32)
    run = jax.jit(lambda *operands: convolve(*operands, window=window))
    return np.asarray(run(x, pack(kernel, groups), ones, 0 * ones))


def coarse(x):
    """In sixteenths, so that bfloat16 holds the values, and also the sums of them that a 2×2 tile makes."""
    return np.clip(np.round(x * 8), -28, 28) / np.float32(16)


def check(shape, outputs, window, groups=1, *, narrow=False):
    """Compares a convolution, its scale, bias, residual and clamp included, with XLA's."""
    taps = [slide.taps for slide in window]
    x, kernel = noise(*shape), noise(*taps, shape[-1] // groups, outputs)
    scale, bias = noise(2, outputs)
    spread = math.sqrt(kernel.size / outputs)
    x, kernel = (
        (coarse(x), coarse(kernel) / 2 ** round(math.log2(spread))) if narrow else (x, kernel / spread)
    )
    sums = np.asarray(by_xla(x, kernel, tuple(window), groups))
    residual = noise(*sums.shape, seed=1)
    run = jax.jit(lambda *operands: convolve(*operands, window=window, bounds=(-2.5, 3.0)))
    got = run(x, pack(kernel.astype(jnp.bfloat16) if narrow else kernel, groups), scale, bias, residual)
    assert_allclose(got, np.clip(sums * scale + bias + residual, -2.5, 3.0), atol=2e-5, strict=True)
    assert_array_equal(unpack(pack(kernel, groups), kernel.shape), kernel, strict=True)


CASES = {
    "stem": ((2, 23, 29, 3), 37, [Slide(7, 2, (3, 3))] * 2),
    "pointwise": ((1, 9, 13, 333), 531, [Slide()] * 2),
    "one pixel": ((1, 3, 3, 67), 5, [Slide(3)] * 2),
    "causal": ((3, 101, 21), 49, [Slide(3, 1, (16, 0), 8)]),
    "transposed": ((1, 7, 6, 19), 17, [Slide(4, 1, (2, 2), 1, 2), Slide(3, 1, (2, 1), 1, 3)]),
    "volume": ((2, 5, 6, 7, 9), 33, [SAME, Slide(2, 2), Slide(3, 1, (0, 2), 2)]),
    "grouped": ((2, 9, 11, 15), 57, [SAME, SAME], 3),
    "depthwise": ((2, 13, 19, 37), 37, [Slide(5, 2, (2, 1)), Slide(3, 1, (2, 2), 2)], 37),
    "depthwise on a line": ((2, 45, 1, 70), 70, [Slide(31, 1, (15, 15)), Slide()], 70),
    "depthwise with copies": ((1, 9, 9, 7), 21, [SAME, SAME], 7),
    "tiled": ((2, 21, 30, 71), 83, [SAME, SAME]),
    "tiled and small": ((1, 7, 7, 259), 130, [SAME, SAME]),
    "tiled and small, in pairs": ((1, 7, 7, 262), 275, [SAME, SAME]),
    "tiled in many tasks": ((3, 21, 30, 38), 131, [SAME, SAME]),
    "tiled and small, far padded": ((1, 5, 9, 130), 100, [Slide(3, 1, (2, 2)), Slide(3, 1, (-1, 1))]),
    "tiled, unevenly padded": ((1, 17, 19, 40), 48, [Slide(3, 1, (2, 0)), Slide(3, 1, (-1, 2))]),
    "padded too far for tiles": ((1, 18, 18, 40), 48, [Slide(3, 1, (4, 5)), SAME]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_convolution_equals_xla(case):
    check(*case)


@pytest.mark.parametrize("name", [name for name in CASES if "depthwise" not in name])
def test_bfloat16_convolution_equals_xla_where_nothing_is_rounded(name):
    check(*CASES[name], narrow=True)


@pytest.mark.parametrize("window", [(SAME, SAME), (Slide(3, 2, (1, 1)), SAME)], ids=["tiled", "direct"])
def test_bfloat16_convolution_is_within_half_a_percent(window):
    x, kernel = np.maximum(noise(1, 22, 22, 64), 0), noise(3, 3, 64, 64)
    want, got = by_xla(x, kernel, window), natively(x, kernel.astype(jnp.bfloat16), window)
    assert np.linalg.norm(got - want) < 0.005 * np.linalg.norm(want)


@pytest.mark.parametrize("seed", range(10))
def test_random_convolution_equals_xla(seed):
    draw = np.random.default_rng(seed).integers
    window = [
        Slide(*draw(1, (5, 4)).tolist(), tuple(draw(-1, 5, 2).tolist()), *draw(1, 3, 2).tolist())
        for _ in range(draw(1, 3))
    ]
    groups, inputs, outputs = draw(1, (4, 40, 40)).tolist()
    shape = (draw(1, 4), *draw(9, 20, len(window)), groups * inputs)
    check(shape, groups * outputs, window, groups)


def exactly(x, kernel):
    """A padded 3×3 convolution in float64."""
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.tensordot(windows, kernel.transpose(2, 0, 1, 3), 3)


def test_tiles_round_about_as_much_as_a_plain_sum():
    x, kernel = np.maximum(noise(1, 22, 22, 64), 0), noise(3, 3, 64, 64)
    want = exactly(x, kernel)
    error = np.linalg.norm(natively(x, kernel, (SAME, SAME)) - want) / np.linalg.norm(want)
    assert error < 8 * np.finfo(np.float32).eps


def test_a_huge_value_under_a_weight_of_zero_leaves_small_tiles_accurate():
    x, kernel = noise(1, 7, 7, 128), noise(3, 3, 128, 128)
    x[0, 6], kernel[2] = 1e20, 0
    assert_allclose(natively(x, kernel, (SAME, SAME))[0, :6], exactly(x, kernel)[0, :6], atol=2e-4)


@pytest.mark.parametrize("outlier", [1e4, 1e30])
def test_a_huge_value_leaves_the_other_windows_accurate(outlier):
    x, kernel = noise(1, 22, 22, 64), noise(3, 3, 64, 64)
    x[0, ::7, ::7] = outlier
    size = exactly(np.abs(x), np.abs(kernel))
    assert (np.abs(natively(x, kernel, (SAME, SAME)) - exactly(x, kernel)) < 2e-6 * size).all()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_window_of_zeros_gives_exactly_zero(dtype):
    x = noise(1, 22, 22, 64)
    x[:, 5:, 10:] = 0
    assert not natively(x, noise(3, 3, 64, 64).astype(dtype), (SAME, SAME))[:, 6:, 11:].any()


@pytest.mark.parametrize(
    ("window", "groups"),
    [((SAME, SAME), 1), ((Slide(3, 2, (1, 1)), SAME), 1), ((SAME, SAME), 64)],
    ids=["tiled", "direct", "depthwise"],
)
@pytest.mark.parametrize("poisoned", ["input", "kernel"])
def test_nan_and_infinity_reach_the_outputs_that_they_reach_in_xla(window, groups, poisoned):
    x, kernel = noise(1, 22, 22, 64), noise(3, 3, 64 // groups, 64)
    if poisoned == "input":
        x[0, 0, 0, 5], x[0, 7, 12, 63], x[0, 8, 13, 63], x[0, 21, 3, 20] = np.inf, np.inf, -np.inf, np.nan
    else:
        kernel[1, 1, 0, 3], kernel[0, 2, 0, 40], kernel[1, 1, 0, 63] = np.inf, -np.inf, np.nan
    assert_allclose(natively(x, kernel, window, groups), by_xla(x, kernel, window, groups), atol=3e-4)


@pytest.mark.parametrize("inputs", [64, 63], ids=["even", "odd"])
@pytest.mark.parametrize("window", [(SAME, SAME), (Slide(3, 2, (1, 1)), SAME)], ids=["tiled", "direct"])
def test_nan_and_infinity_reach_the_same_outputs_in_bfloat16(window, inputs):
    x, kernel = coarse(noise(1, 22, 22, inputs)), coarse(noise(3, 3, inputs, 64))
    x[0, 0, 0, 5], x[0, 7, 12, -1], x[0, 8, 13, -1], x[0, 21, 3, 0] = np.inf, np.inf, -np.inf, np.nan
    kernel[1, 1, 0, 3], kernel[1, 1, -1, 63] = np.inf, np.nan
    assert_allclose(natively(x, kernel.astype(jnp.bfloat16), window), by_xla(x, kernel, window), atol=3e-4)


def test_the_clamp_keeps_nan():
    x = np.float32([np.nan, np.inf, -np.inf, 2]).reshape(1, 4, 1)
    kernel, one = pack(np.ones((1, 1, 1), np.float32), 1), np.ones(1, np.float32)
    y = convolve(x, kernel, one, one, window=[Slide()], bounds=(0, 6))
    assert_array_equal(y.ravel(), [np.nan, 6, 0, 3])


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 45, 37, 70), [Slide(3, 2, (1, 1))] * 2),
        ((1, 33, 5), [Slide(4, 3, (5, 0), 2)]),
        ((1, 4, 5, 6, 17), [Slide(2, 2), Slide(2, 1, (0, 1), 1, 2), Slide(3)]),
    ],
)
def test_max_pool_equals_xla(shape, window):
    x = noise(*shape) - 2
    x.flat[::97], x.flat[::89] = np.nan, -np.inf
    taps, strides, padding, dilation, spread = zip(Slide(), *window, Slide(), strict=True)
    want = lax.reduce_window(x, -np.inf, lax.max, taps, strides, padding, spread, dilation)
    assert_array_equal(max_pool(x, window), want, strict=True)


@pytest.mark.parametrize(
    "axes",
    [
        (0, None, None, None, 0),
        (2, None, None, None, None),
        (None, None, None, None, 1),
        (0, 0, None, 1, None),
    ],
)
def test_lanes_equal_separate_calls(axes):
    shapes = (2, 5, 6, 7), (1, 1, 63, 16), (9,), (9,), (2, 5, 6, 9)
    lanes = [
        [noise(*x, seed=0 if a is None else i) for x, a in zip(shapes, axes, strict=True)] for i in range(3)
    ]
    columns = zip(*lanes, strict=True)
    stacked = [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(columns, axes, strict=True)]
    run = jax.jit(lambda *operands: max_pool(convolve(*operands, window=[SAME] * 2), [Slide(2)] * 2))
    assert_array_equal(jax.vmap(run, axes)(*stacked), [run(*lane) for lane in lanes])


def test_an_empty_result_is_no_error():
    assert natively(noise(1, 2, 8, 4), noise(3, 3, 4, 5), (Slide(3), SAME)).shape == (1, 0, 8, 5)


def call_raw(kernel="convolve", y=(1, 1, 4, 4, 5), dtype=np.float32, stored=np.float32, **changes):
    """Calls a kernel with arguments that fit, but for `changes`."""
    shapes = {"x": (1, 1, 4, 4, 3), "weights": (1, 1, 27, 16), "scale": (5,), "bias": (5,), "residual": y}
    operands = [np.ones(changes.pop(name, shape), dtype) for name, shape in shapes.items()]
    operands[1] = operands[1].astype(stored)
    ones = [1, 1, 1]
    moves = {"taps": [1, 3, 3], "strides": ones, "dilation": ones, "spread": ones, "padding": [0, 1, 1]}
    attributes = {name: np.array(value, np.int64) for name, value in (moves | changes).items()}
    bounds = {"low": np.float32(-np.inf), "high": np.float32(np.inf)}
    result = jax.ShapeDtypeStruct(y, np.float32)
    return np.asarray(kernels.call("convolution", kernel, result, *operands, **attributes, **bounds))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"dtype": jnp.bfloat16}, "wrong dtype"),
        ({"x": (1, 4, 4, 3)}, "five axes"),
        ({"x": (2, 1, 4, 4, 3)}, "batch size"),
        ({"weights": (1, 1, 26, 16)}, "weights do not fit"),
        ({"stored": np.float16}, "wrong dtype"),
        ({"stored": jnp.bfloat16}, "weights do not fit"),
        ({"stored": jnp.bfloat16, "weights": (1, 1, 13, 16, 2)}, "weights do not fit"),
        ({"weights": (1, 1, 14, 16, 2)}, "weights do not fit"),
        ({"weights": (2, 1, 27, 16)}, "groups do not divide"),
        ({"scale": (6,)}, "one value for each output channel"),
        ({"bias": (4,)}, "one value for each output channel"),
        ({"residual": (5,)}, "residual and the output differ"),
        ({"taps": [3, 3]}, "too short"),
        ({"spread": [1, 0, 1]}, "out of range"),
        ({"kernel": "depthwise", "x": (1, 1, 4, 4, 5)}, "weights do not fit"),
        ({"kernel": "max_pool"}, "differ in channels"),
        ({"kernel": "max_pool", "x": (1, 1, 4, 4, 5), "taps": [1, 256, 257]}, "window is too large"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(changes, problem):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=problem):
        call_raw(**changes)


def test_an_output_that_is_too_large_reads_padding_beyond_the_input():
    y = call_raw(y=(1, 2, 9, 9, 5))
    assert_array_equal(y[0, 0, 1, 1], 27 + 2)
    assert_array_equal(y[0, 1], 2)
    assert_array_equal(y[0, 0, 5:], 2)
