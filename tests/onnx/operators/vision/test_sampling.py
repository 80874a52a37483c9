import numpy as np
import pytest

from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import check_node, ints, normal


@pytest.mark.parametrize("seed", range(4))
def test_grids_are_sampled_as_onnx_runtime_does(seed):
    draw = Draw(seed)
    mode = ("linear", "nearest", "cubic")[seed % 3]
    rank = 2 if mode == "cubic" else draw.one(2, 3)
    options = {
        "mode": mode,
        "align_corners": draw.one(0, 1),
        "padding_mode": draw.one("zeros", "border", "reflection"),
    }
    x, grid = draw.normal(2, 3, *draw.sizes(rank, 2, 5)), draw.normal(2, *[4] * rank, rank)
    check_node("GridSample", x, grid, fed=2, tolerance=1e-4, **options)


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grids_match_onnx_runtime(align_corners):
    check_node("AffineGrid", normal(2, 2, 3), ints(2, 1, 4, 5), align_corners=align_corners)


def test_a_deformable_convolution_matches_onnx_runtime():
    inputs = normal(2, 4, 5, 5), normal(6, 2, 2, 2), normal(2, 16, 3, 4), normal(6), normal(2, 8, 3, 4)
    window = {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    check_node("DeformConv", *inputs, group=2, offset_group=2, opset=19, **window)


@pytest.mark.parametrize("seed", range(3))
def test_boxes_are_aligned_as_onnx_runtime_does(seed):
    draw = Draw(seed)
    corners = 6 + 5 * draw.normal(4, 2)
    boxes = np.concatenate([corners, corners + 8 * abs(draw.normal(4, 2))], 1)
    options = {"sampling_ratio": seed % 3, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    options |= {"mode": draw.one("avg", "max"), "opset": draw.one(10, 16)}
    check_node("RoiAlign", draw.normal(2, 3, 7, 8), boxes, ints(1, 0, 0, 1), fed=3, **options)


def test_boxes_are_pooled_as_onnx_runtime_does():
    boxes = np.float32([[0, 1, 1, 9, 6], [1, 5, 0, 30, 3], [1, 40, 40, 50, 50]])
    check_node("MaxRoiPool", normal(2, 3, 7, 8), boxes, fed=2, pooled_shape=[2, 4], spatial_scale=0.5)


@pytest.mark.parametrize("centred", [0, 1])
def test_overlapping_boxes_are_suppressed_eagerly(centred):
    inputs = abs(normal(2, 30, 4)), normal(2, 3, 30), ints(9), np.float32([0.1]), np.float32([0.2])
    check_node("NonMaxSuppression", *inputs, fed=2, center_point_box=centred, eager=True)
