import numpy as np
import pytest

from tests.onnx.peer import check_node, normal

X, IDS = normal(2, 3, 8), np.int32([[3, 1, 4], [0, 2, 2]])
EMBEDDED = IDS, IDS % 2, normal(5, 8), normal(6, 8), normal(2, 8), *normal(2, 8, seed=1), np.int32(IDS < 4)


@pytest.mark.parametrize(
    ("kind", "inputs", "options"),
    [
        ("BiasGelu", (X, normal(8)), {}),
        ("FastGelu", (X, normal(8)), {}),
        ("QuickGelu", (X,), {"alpha": 1.5}),
        ("FusedMatMul", (X, normal(3, 5, 8)), {"alpha": 0.5, "transB": 1, "transBatchA": 1}),
        (
            "FusedGemm",
            (X[0], normal(3, 4), normal(4)),
            {"transA": 1, "beta": 2.0, "activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        (
            "FusedConv",
            (X, normal(4, 3, 2), normal(4), normal(2, 4, 7)),
            {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        ),
        (
            "FusedConv",
            (X, normal(4, 3, 2)),
            {"activation": "HardSigmoid", "activation_params": [0.3, 0.4], "pads": [1, 0]},
        ),
        ("SkipLayerNormalization", (X, normal(1, 3, 8), *normal(3, 8)), {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", (X, normal(2, 3, 8, seed=1), *normal(2, 8)), {}),
        ("EmbedLayerNormalization", EMBEDDED, {"outputs": 3}),
    ],
)
def test_fused_operators_match_onnx_runtime(kind, inputs, options):
    check_node(kind, *inputs, domain="com.microsoft", **options)
