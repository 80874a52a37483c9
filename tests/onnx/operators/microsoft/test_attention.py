from functools import partial

import numpy as np
import pytest

import jaxrt
from tests.onnx import peer
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import normal

check_node = partial(peer.check_node, domain="com.microsoft")


def drawn_mask(draw, keys):
    flags = np.int32(draw.normal(2, 3, keys) > -0.5) | np.int32(np.arange(keys) == 0)
    return draw.one(None, np.int32([keys, 2]), flags, flags[:, 0])


@pytest.mark.parametrize("seed", range(3))
def test_attention_with_its_projection_matches_onnx_runtime(seed):
    draw = Draw(seed)
    past = draw.maybe(draw.normal(2, 2, 2, 4, 4))
    bias = draw.maybe(draw.normal(1, 2, 3, 3)) if past is None else None
    inputs = (
        draw.normal(2, 3, 6),
        draw.normal(6, 24) / 2,
        draw.normal(24),
        drawn_mask(draw, 3 if past is None else 7),
    )
    options = {"unidirectional": draw.one(0, 1), "scale": draw.maybe(0.3), "outputs": 1 + (past is not None)}
    check_node("Attention", *inputs, past, bias, num_heads=2, **options)


@pytest.mark.parametrize("seed", range(3))
def test_multi_head_attention_matches_onnx_runtime(seed):
    draw = Draw(seed)
    past = draw.one(0, 4)
    inputs = [*draw.normal(3, 2, 3, 8), draw.maybe(draw.normal(24)), drawn_mask(draw, 3 + past)]
    inputs += [draw.maybe(draw.normal(2, 1, 3, 3 + past)), *(draw.normal(2, 2, 2, 4, 4) if past else ())]
    check_node(
        "MultiHeadAttention", *inputs, num_heads=2, unidirectional=draw.one(0, 1), outputs=3 if past else 1
    )


@pytest.mark.parametrize("seed", range(4))
def test_grouped_attention_matches_onnx_runtime(seed):
    draw = Draw(seed)
    batch, frames, past = ((2, 3, 0), (2, 1, 4), (1, 3, 4))[seed % 3]
    q, k, v = (draw.normal(batch, frames, 16 * heads) for heads in (4, 2, 2))
    inputs = [
        *draw.one((q, k, v), (np.concatenate([q, k, v], 2), None, None)),
        *draw.normal(2, batch, 2, past, 16),
    ]
    inputs += [np.full(batch, past + frames - 1, np.int32), np.int32(past + frames)]
    options = {"do_rotary": draw.one(0, 1), "rotary_interleaved": draw.one(0, 1), "softcap": draw.maybe(3.0)}
    inputs += [
        *(draw.normal(2, 9, 8) if options["do_rotary"] else (None, None)),
        None,
        None,
        draw.maybe(draw.normal(4)),
    ]
    options |= {"local_window_size": draw.maybe(2), "smooth_softmax": draw.one(0, 1)}
    check_node("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, fed=6, outputs=3, **options)


def test_a_cache_that_overflows_gives_nan():
    q, cache = normal(2, 1, 8), normal(2, 1, 4, 8)
    inputs = q, q, q, cache, cache, np.int32([3, 4]), np.int32(5)
    proto, _ = peer.one_node(
        "GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1, fed=7, domain="com.microsoft"
    )
    model = jaxrt.onnx.load(proto)
    assert np.isnan(jaxrt.Plan(model, *model.inputs.values()).run(*inputs)).any((1, 2)).tolist() == [
        False,
        True,
    ]


def test_rotations_start_at_an_offset_or_take_each_position():
    tables = normal(2, 9, 2)
    check_node("RotaryEmbedding", normal(2, 3, 8), np.int64([4]), *tables, interleaved=1)
    check_node(
        "RotaryEmbedding",
        normal(1, 2, 3, 8),
        np.int64([[4, 0, 8]]),
        *tables,
        rotary_embedding_dim=4,
        num_heads=2,
    )


def test_what_is_not_implemented_is_refused():
    with pytest.raises(jaxrt.Error, match="do_rotary=1 is not implemented"):
        check_node("Attention", normal(1, 3, 6), normal(6, 24), num_heads=2, do_rotary=1)
