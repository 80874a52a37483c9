import numpy as np

from tests.onnx.peer import check_node, normal


def test_binary_operators_broadcast():
    for kind in ("Add", "Sub", "Mul", "Div"):
        check_node(kind, normal(2, 3), normal(3))


def test_old_clip_has_its_bounds_as_attributes():
    check_node("Clip", normal(9), min=-0.2, max=0.3, opset=9)
    check_node("Clip", normal(9), None, np.float32(0.3))
