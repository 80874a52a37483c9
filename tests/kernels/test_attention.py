from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrt.kernels.attention import Heads, attention
from tests.optimize.passes import needs_kernels, normal

HEADS = 3


def layout_of(queries, keys, depth, value_depth):
    """Tensors are [frames, HEADS, depth], and all heads share a mask."""
    strides = tuple(HEADS * d for d in (depth, depth, value_depth, value_depth))
    offsets = tuple((h * depth, h * depth, h * value_depth, h * value_depth, 0) for h in range(HEADS))
    return Heads(queries, keys, depth, value_depth, strides, queries, offsets, (queries, HEADS, value_depth))


def case(seed, queries, keys, depth, value_depth):
    shapes = (queries, HEADS, depth), (keys, HEADS, depth), (keys, HEADS, value_depth), (keys, queries)
    q, k, v, bias = normal(seed, *shapes)
    keep = np.arange(keys)[:, None] <= np.arange(queries) + max(0, keys - queries - 5)
    layout = layout_of(queries, keys, depth, value_depth)
    run = jax.jit(
        lambda q, k, v, keep, *rest: attention(q, k, v, keep.astype("int8"), *rest, layout=layout, scale=0.3)
    )
    return run, [q, k, v, keep, np.where(keep, bias, np.float32(-1e30))]


def reference(q, k, v, keep, bias, filled):
    with np.errstate(all="ignore"):
        scores = np.where(keep, np.einsum("khd,qhd->hkq", k, q) * np.float32(0.3), 0) + bias
        weights = np.exp(scores[:, :filled] - scores[:, :filled].max(1, keepdims=True))
        return np.einsum("hkq,khd->qhd", weights / weights.sum(1, keepdims=True), v[:filled])


def check(run, arrays, filled):
    np.testing.assert_allclose(run(*arrays, np.int32(filled)), reference(*arrays, filled), atol=1e-5)


@pytest.mark.parametrize("sizes", [(1, 131, 64, 64), (2, 33, 7, 81), (9, 9, 20, 5), (67, 90, 33, 19)])
def test_attention_equals_numpys_on_odd_sizes(instructions, sizes):
    run, arrays = case(0, *sizes)
    for filled in (sizes[1], sizes[1] - 3, 1):
        check(run, arrays, filled)


@pytest.mark.parametrize("queries", [1, 40])
def test_an_average_of_the_largest_floats_does_not_overflow(instructions, queries):
    run, (q, k, v, keep, bias) = case(2, queries, 300, 12, 12)
    found = run(q, k, np.full_like(v, -3e38), keep, bias, np.int32(300))
    np.testing.assert_allclose(found, -3e38, rtol=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_and_infinity_go_where_the_plain_formula_sends_them(instructions, queries):
    run, clean = case(1, queries, 70, 12, 12)
    for which, place, value in [
        (0, (0, 1, 3), np.nan),  # a query
        (1, (2, 0, 0), np.inf),  # a key that is seen
        (1, (69, 0, 0), np.nan),  # a masked key is harmless
        (2, (69, 2, 5), np.inf),  # a masked value is not: 0 * inf
        (4, (69, 0), np.nan),  # a masked bias
        (4, (69, 0), 3.0),  # a masked key that still has weight
        (4, (slice(None), 0), -np.inf),  # a query that sees nothing
        (4, (slice(0, 32), 0), -np.inf) if queries == 1 else (3, (slice(0, 20),), False),
        (3, (slice(None),), False),
    ]:
        arrays = [x.copy() for x in clean]
        arrays[which][place] = value
        check(run, arrays, 70)


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_past_the_filled_ones_are_never_read(instructions, queries):
    run, arrays = case(2, queries, 70, 12, 12)
    arrays[1][50:] = arrays[2][50:] = np.nan
    check(run, arrays, 50)
    np.testing.assert_array_equal(run(*arrays, np.int32(-4)), 0)
    assert np.isnan(run(*arrays, np.int32(10**9))).all()


@needs_kernels
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": 10}, "outside its buffer"),
        ({"strides": (12, 12, 12, 2**20)}, "outside its buffer"),
        ({"strides": (12, 12, 12, 2**62)}, "stride is out of range"),
        ({"offsets": ((0, -1, 0, 0, 0),)}, "outside its buffer"),
        ({"mask_queries": 5}, "mask does not fit"),
        ({"depth": 0}, "not positive"),
    ],
)
def test_a_layout_that_does_not_fit_is_an_error(change, message):
    q, k, v, keep, bias = case(3, 2, 9, 4, 4)[1]
    layout = replace(layout_of(2, 9, 4, 4), **change)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        np.asarray(attention(q, k, v, keep.astype("int8"), bias, jnp.int32(9), layout=layout, scale=1.0))


@pytest.mark.parametrize("queries", [2, 21])
def test_keys_may_lie_transposed(instructions, queries):
    q, k, v, keep, bias = arrays = case(4, queries, 45, 7, 7)[1]
    offsets = tuple((h * 7, h * 7 * 45, h * 7, h * 7, 0) for h in range(HEADS))
    layout = replace(
        layout_of(queries, 45, 7, 7), strides=(21, 1, 21, 21), key_depth_stride=45, offsets=offsets
    )
    found = attention(
        q, k.transpose(1, 2, 0), v, keep.astype("int8"), bias, jnp.int32(45), layout=layout, scale=0.3
    )
    np.testing.assert_allclose(found, reference(*arrays, 45), atol=1e-5)
