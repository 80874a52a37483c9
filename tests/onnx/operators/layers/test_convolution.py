import numpy as np
import pytest

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import assert_same, check_node, ints, normal, one_node


@pytest.mark.parametrize("seed", range(5))
def test_convolutions_match_onnx_runtime(seed):
    draw = Draw(seed)
    rank, group = draw.one(1, 2, 3), draw.one(1, 2, 4)
    window, x = draw.window(rank), draw.normal(2, 4, *draw.sizes(rank, 7, 9))
    w, bias = draw.normal(8, 4 // group, *window["kernel_shape"]), draw.maybe(draw.normal(8))
    check_node("Conv", x, w, bias, group=group, opset=draw.one(7, 21), tolerance=1e-4, **window)


@pytest.mark.parametrize("seed", range(6))
def test_transposed_convolutions_match_onnx_runtime(seed):
    draw = Draw(seed)
    rank, group = draw.one(1, 2), draw.one(1, 2, 4)
    window, sizes = draw.window(rank), draw.sizes(rank, 6, 8)
    window["output_padding"] = [draw.one(0, stride - 1) for stride in window["strides"]]
    if seed % 3 == 0:
        window["output_shape"] = [
            (n - 1) * s + draw.one(1, 2) for n, s in zip(sizes, window["strides"], strict=True)
        ]
    w, bias = draw.normal(4, 3, *window["kernel_shape"]), draw.normal(3 * group)
    check_node("ConvTranspose", draw.normal(2, 4, *sizes), w, bias, group=group, **window)


def test_blocks_are_added_where_they_overlap():
    window = {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    check_node("Col2Im", normal(2, 12, 12), ints(5, 7), ints(2, 3), **window)


def test_a_causal_convolution_carries_on_from_its_state():
    x, w, past = normal(2, 3, 9), normal(3, 1, 3), np.zeros((2, 3, 2), "f")
    run = jaxrt.onnx.load(
        one_node("CausalConvWithState", x, w, None, past, fed=4, outputs=2, opset=27)[0],
        inputs={"x0": "f32[2,3,T]"},
    )
    head, state = run(x[..., :1], w, past)
    want = sum(np.pad(x, [(0, 0), (0, 0), (2, 0)])[..., tap : tap + 9] * w[..., tap] for tap in range(3))
    assert_same(np.concatenate([head, run(x[..., 1:], w, state)[0]], 2), want)


@pytest.mark.parametrize(
    ("attributes", "text"),
    [
        ({"auto_pad": "SAME"}, "auto_pad='SAME' is not implemented"),
        ({"strides": [0]}, r"\(Conv\).*`strides` is \[0\]"),
        ({"pads": [1]}, "`pads` is .* must hold 2 numbers"),
        ({"kernel_shape": [2]}, "`kernel_shape` is"),
    ],
)
def test_a_bad_window_is_refused(attributes, text):
    with pytest.raises(jaxrt.Error, match=text):
        check_node("Conv", normal(1, 2, 8), normal(2, 2, 3), **attributes)
