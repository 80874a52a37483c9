import jax
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import assert_same, check_node, ints, normal, one_node


@pytest.mark.parametrize("seed", range(5))
def test_attention_matches_the_reference(seed):
    draw = Draw(seed)
    shared, keys, past = draw.one(1, 2, 4), draw.one(2, 5), draw.one(0, 0, 3)
    inputs = [draw.normal(2, 4, 5, 8), draw.normal(2, shared, keys, 8), draw.normal(2, shared, keys, 6)]
    mask = draw.normal(*draw.one((5,), (2, 1, 5), (4, 5)), keys + past)
    inputs += [draw.one(None, mask, mask > 0)]
    inputs += [draw.normal(2, shared, past, depth) if past else None for depth in (8, 6)]
    inputs += [None if past else draw.maybe(ints(1, keys))]
    options = {"is_causal": draw.one(0, 1), "softcap": draw.maybe(2.0), "scale": draw.maybe(0.2)}
    options |= {"left_window_size": draw.maybe(1), "right_window_size": draw.maybe(0)}
    proto, feed = one_node(
        "Attention", *inputs, fed=7, outputs=4, qk_matmul_output_mode=draw.one(1, 2, 3), opset=25, **options
    )
    model = jaxrt.onnx.load(proto)
    assert_same(jax.jit(lambda *xs: model(*xs))(*feed.values()), ReferenceEvaluator(proto).run(None, feed))


def test_a_row_without_keys_is_zero_and_has_a_gradient():
    q, k, v = normal(3, 1, 2, 3, 4)
    mask = np.array([[False, True, True]] * 3)
    model = jaxrt.onnx.load(one_node("Attention", q, k, v, mask, is_causal=1, opset=23)[0])
    y, gradient = jax.jit(lambda q: (model(q), jax.grad(lambda q: model(q).sum())(q)))(q)
    assert not y[:, :, 0].any() and np.isfinite(gradient).all() and gradient.any()


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotations_match_onnx_runtime(interleaved):
    options = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4, "opset": 23}
    check_node("RotaryEmbedding", normal(1, 3, 16), *normal(2, 9, 2), ints(8, 0, 3)[None], **options)
