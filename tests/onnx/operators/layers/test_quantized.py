import numpy as np
import pytest

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import check_node, normal, one_node


@pytest.mark.parametrize(("shape", "options"), [((), {}), ((3,), {"axis": 0}), ((3, 3), {"block_size": 4})])
def test_scales_serve_a_tensor_an_axis_or_a_block(shape, options):
    draw = Draw(len(shape))
    dtype = (np.uint8, np.int8, np.int16)[len(shape)]
    parameters = draw.scales(*shape), draw.codes(dtype, *shape)
    check_node("QuantizeLinear", 5 * draw.normal(3, 10), *parameters, **options)
    check_node("DequantizeLinear", draw.codes(dtype, 3, 10), *parameters, **options)


def test_ties_go_to_even_before_the_zero_point_is_added():
    check_node("QuantizeLinear", np.arange(-9, 9, dtype="f"), np.float32(2), np.uint8(11))


def test_a_dynamic_range_includes_zero():
    for x in (normal(20), 9 + normal(20), np.zeros(20, "f")):
        check_node("DynamicQuantizeLinear", x, outputs=3)


def test_integer_sums_stay_exact_beyond_the_integers_of_float32():
    a, b = 255 - Draw(0).codes(np.uint8, 2, 1, 1350, most=9)
    want = a.astype(int) @ b.T.astype(int)
    assert want > 2**26
    assert jaxrt.onnx.load(one_node("MatMulInteger", a, b.T)[0])(a) == want
    for shape in ((1, 150, 9), (1, 3, 450)):
        x, w = a.reshape(shape), b.reshape(shape)
        assert jaxrt.onnx.load(one_node("ConvInteger", x, w)[0])(x) == want


@pytest.mark.parametrize("seed", range(2))
def test_quantized_products_match_onnx_runtime(seed):
    draw = Draw(seed)
    each = (6,) * (seed % 2)
    a = draw.codes(np.uint8, 2, 4, 9), draw.scales(), draw.codes(np.uint8)
    b = draw.codes(np.uint8, 9, 6), draw.scales(*each), draw.codes(np.uint8, *each)
    y = np.float32(1.3), np.uint8(120)
    check_node("MatMulInteger", a[0], b[0], a[2], b[2])
    check_node("QLinearMatMul", *a, *b, *y)
    window = {**draw.window(1), "group": 2}
    w = draw.codes(np.uint8, 6, 2, *window["kernel_shape"]), b[1], np.full(each, 99, np.uint8)
    check_node("ConvInteger", a[0], w[0], a[2], np.uint8(99), **window)
    check_node("QLinearConv", *a, *w, *y, 9 * draw.codes(np.int32, 6), **window)


def test_scales_that_fit_no_axis_are_refused():
    with pytest.raises(jaxrt.Error, match="axis 1 needs one scale and zero point, or 4"):
        check_node("QuantizeLinear", normal(3, 4), np.ones(3, "f"))
