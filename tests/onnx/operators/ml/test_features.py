import numpy as np
import pytest
from onnx import helper, numpy_helper

import jaxrt
import jaxrt.onnx
from tests.onnx.peer import check, normal, one_node

X = np.where(normal(4, 3) > 1, np.nan, normal(4, 3).round())


def ml_node(kind, *inputs, **options):
    proto, feed = one_node(kind, *inputs, domain="ai.onnx.ml", **options)
    proto.opset_import[1].CopyFrom(helper.make_opsetid("ai.onnx.ml", 5))
    return proto, feed


def check_node(kind, *inputs, **options):
    check(*ml_node(kind, *inputs, **options))


@pytest.mark.parametrize(
    ("kind", "x", "options"),
    [
        ("Binarizer", normal(4, 3), {"threshold": 0.3}),
        ("Scaler", X, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 1.0]}),
        *[("Normalizer", normal(4, 3), {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Imputer", X, {"replaced_value_float": np.nan, "imputed_value_floats": [7.0, 8.0, 9.0]}),
        ("LabelEncoder", X, {"keys_floats": [1.0, np.nan, -1.0], "values_int64s": [5, 6, 7]}),
        (
            "LinearRegressor",
            normal(4, 3),
            {"coefficients": normal(6).tolist(), "intercepts": [1.0, 2.0], "targets": 2},
        ),
    ],
)
def test_features_match_onnx_runtime(kind, x, options):
    check_node(kind, x, **options)


FOREST = {
    "n_targets": 2,
    "tree_roots": [0, 2],
    "nodes_featureids": [0, 2, 1],
    "nodes_modes": numpy_helper.from_array(np.uint8([0, 3, 1])),
    "nodes_splits": numpy_helper.from_array(np.float32([0, -1, 0.5])),
    "nodes_missing_value_tracks_true": [1, 0, 1],
    "nodes_truenodeids": [1, 0, 3],
    "nodes_trueleafs": [0, 1, 1],
    "nodes_falsenodeids": [2, 1, 4],
    "nodes_falseleafs": [1, 1, 1],
    "leaf_targetids": [0, 1, 0, 0, 1],
    "leaf_weights": numpy_helper.from_array(normal(5)),
}


@pytest.mark.parametrize("aggregate", range(4))
def test_forests_match_onnx_runtime(aggregate):
    check_node("TreeEnsemble", X, aggregate_function=aggregate, **FOREST)


def test_a_forests_transforms_have_the_numbers_of_the_standard():
    def scores(transform):
        proto, feed = ml_node("TreeEnsemble", X, post_transform=transform, **FOREST)
        return np.asarray(jaxrt.onnx.load(proto)(*feed.values()))

    powers = np.exp(scores(0))
    np.testing.assert_allclose(scores(1), powers / powers.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(scores(2), powers / (1 + powers), rtol=1e-5)


def test_a_tree_with_a_cycle_is_refused():
    with pytest.raises(jaxrt.Error, match="has a cycle"):
        check_node("TreeEnsemble", X, **{**FOREST, "nodes_trueleafs": [0, 0, 1]})
