import jax
import numpy as np
import pytest
from flax import nnx

import jaxrt
from tests.onnx.peer import check_node, normal, one_node

X = 3 + normal(2, 6, 3, 4)
SCALE, BIAS, MEAN, VARIANCE = *normal(3, 6), 0.5 + normal(6) ** 2


@pytest.mark.parametrize(
    ("kind", "weights", "options"),
    [
        ("BatchNormalization", (SCALE, BIAS, MEAN, VARIANCE), {"epsilon": 0.1, "opset": 9}),
        ("BatchNormalization", abs(normal(4, 6, 3, 4)), {"spatial": 0, "opset": 7}),
        ("InstanceNormalization", (SCALE, BIAS), {"epsilon": 0.1}),
        ("GroupNormalization", (SCALE, BIAS), {"num_groups": 2}),
        ("LayerNormalization", normal(2, 3, 4), {"axis": 2, "outputs": 3}),
        ("LayerNormalization", normal(2, 4), {"opset": 12}),
        ("RMSNormalization", (normal(4),), {"opset": 23}),
        ("SimplifiedLayerNormalization", (normal(4),), {"epsilon": 0.1}),
        ("LpNormalization", (), {"p": 1, "axis": 0}),
        ("LpNormalization", (), {}),
        ("LRN", (), {"size": 3, "alpha": 0.3}),
        ("MeanVarianceNormalization", (), {"axes": [0, 1, 3]}),
    ],
)
def test_norms_match_onnx_runtime(kind, weights, options):
    check_node(kind, X, *weights, tolerance=1e-4, **options)


def test_half_precision_does_not_overflow():
    check_node(
        "LayerNormalization", (300 * X).astype(np.float16), normal(4).astype(np.float16), tolerance=4e-3
    )


def test_fine_tuning_leaves_the_running_statistics():
    model = jaxrt.onnx.load(one_node("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE)[0])
    gradients = nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)
    assert [bool(np.any(g)) for g in jax.tree.leaves(gradients)] == [True, True, False, False]
