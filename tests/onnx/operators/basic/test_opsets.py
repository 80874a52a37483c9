"""The standard's own cases are at the newest opset. These are the older meanings, and seeded corners."""

import numpy as np
import pytest

from tests.onnx.peer import check_node, ints, normal

X = normal(2, 3, 4)
OLD = [
    ("Softmax", 11, {}),
    ("LogSoftmax", 9, {"axis": 0}),
    ("Hardmax", 11, {"axis": 1}),
    ("ReduceSum", 11, {"axes": [0, -1], "keepdims": 0}),
    ("ReduceMean", 13, {"axes": [1]}),
    ("ReduceMax", 7, {}),
    ("Unsqueeze", 11, {"axes": [-1, 1]}),
    ("Slice", 9, {"starts": [1, -3], "ends": [2**63 - 1, -1], "axes": [1, 2]}),
    ("Pad", 7, {"pads": [0, 1, 2, 0, -1, 1], "value": 1.5}),
    ("Pad", 10, {"pads": [0, 1, 2, 0, 0, 1], "mode": "reflect"}),
    ("Split", 11, {"split": [1, 3], "axis": 2, "outputs": 2}),
    ("Split", 13, {"axis": -1, "outputs": 2}),
    ("TopK", 9, {"k": 2, "outputs": 2}),
    ("Dropout", 7, {"ratio": 0.3}),
    ("Clip", 7, {"max": 0.1}),
]


@pytest.mark.parametrize(("kind", "opset", "attributes"), OLD)
def test_an_old_opset_keeps_its_meaning(kind, opset, attributes):
    check_node(kind, X, opset=opset, **attributes)


def test_slices_clamp_their_ends():
    rng, ends = np.random.default_rng(0), [*range(-6, 7), 2**63 - 1, -(2**63), 2**31 - 1]
    for _ in range(60):
        start, end, step = rng.choice(ends), rng.choice(ends), rng.choice([-3, -1, 1, 2])
        # ONNX Runtime reads the largest integers as "to the start" when a slice runs backwards.
        if step > 0 or end < 7:
            check_node("Slice", X, ints(start), ints(end), ints(2), ints(step), eager=True)


@pytest.mark.parametrize("fed", [0, 2])
def test_integers_divide_towards_zero_when_they_are_known_and_when_not(fed):
    a, b = ints(7, -7, 7, -7, 0), ints(2, 2, -2, -2, 3)
    check_node("Div", a, b, fed=fed)
    check_node("Mod", a, b, fed=fed)
    check_node("Mod", a, b, fed=fed, fmod=1)
