import jax
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import assert_same, check_node, ints, normal, one_node

SOURCES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners")


def drawn(draw):
    x = draw.normal(1, 2, *draw.sizes(2, 5, 8))
    scales = np.float32([1, 1, draw.one(0.5, 0.6, 1.5, 2, 3), draw.one(0.25, 1, 2, 2.3, 4)])
    sizes = ints(1, 2, *(draw.one(1, 3, 2 * size, 11) for size in x.shape[2:]))
    return (x, None, *draw.one((scales, None), (None, sizes))), {
        "coordinate_transformation_mode": draw.one(*SOURCES)
    }


@pytest.mark.parametrize("seed", range(8))
def test_the_nearest_pixel_is_onnx_runtimes(seed):
    inputs, options = drawn(draw := Draw(seed))
    check_node(
        "Resize",
        *inputs,
        nearest_mode=draw.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        **options,
    )


@pytest.mark.parametrize("seed", range(8))
def test_interpolation_matches_the_reference(seed):
    inputs, options = drawn(draw := Draw(seed))
    options |= {
        "mode": draw.one("linear", "cubic"),
        "antialias": draw.one(0, 1),
        "exclude_outside": draw.one(0, 0, 1),
    }
    proto, feed = one_node("Resize", *inputs, cubic_coeff_a=-0.5, **options)
    model = jaxrt.onnx.load(proto)
    assert_same(jax.jit(lambda x: model(x))(inputs[0]), ReferenceEvaluator(proto).run(None, feed))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets_are_asymmetric(mode):
    x = normal(1, 2, 5, 7)
    check_node("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    check_node("Resize", x, np.float32([1, 1, 3, 0.6]), mode=mode, opset=10)


def test_a_whole_factor_needs_no_gather():
    x = normal(1, 2, 5)
    for mode in ("nearest", "cubic"):
        model = jaxrt.onnx.load(one_node("Resize", x, None, None, ints(1, 2, 15), mode=mode)[0])
        assert "gather" not in str(jax.make_jaxpr(lambda x, model=model: model(x))(x))
