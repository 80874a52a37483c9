import numpy as np
import pytest

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import check_node, ints, normal


def drawn(draw):
    rank = draw.one(1, 2, 2, 3)
    window = draw.window(rank)
    return draw.normal(2, 3, *draw.sizes(rank, 7, 10)), {**window, "ceil_mode": draw.one(0, 1)}


@pytest.mark.parametrize("seed", range(4))
def test_max_pooling_finds_the_first_of_equal_maxima(seed):
    x, window = drawn(draw := Draw(seed))
    check_node("MaxPool", x.round(), outputs=2, storage_order=draw.one(0, 1), **window)


@pytest.mark.parametrize("seed", range(8))
def test_averages_count_the_padding_as_onnx_runtime_does(seed):
    x, window = drawn(draw := Draw(seed))
    is_settled = not (window["ceil_mode"] and max(window.get("dilations", [1])) > 1)
    check_node("AveragePool", x, count_include_pad=draw.one(0, 1) * is_settled, **window)


def test_an_average_that_runtimes_disagree_on_is_refused():
    window = {"kernel_shape": [3], "strides": [3], "dilations": [2], "ceil_mode": 1}
    check_node("AveragePool", normal(1, 2, 9), **window)
    with pytest.raises(jaxrt.Error, match="runtimes disagree"):
        check_node("AveragePool", normal(1, 2, 9), count_include_pad=1, **window)


@pytest.mark.parametrize("seed", range(2))
def test_lp_pooling_matches_onnx_runtime(seed):
    x, window = drawn(draw := Draw(seed))
    check_node("LpPool", x, p=draw.one(1, 2, 3), **window)


@pytest.mark.parametrize("kind", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling_keeps_the_axes(kind):
    check_node(kind, normal(2, 3, 4, 5))


def test_padding_never_wins_among_negative_bytes():
    check_node("MaxPool", np.arange(-9, -1, dtype=np.int8).reshape(1, 1, 8), kernel_shape=[3], pads=[2, 2])


def test_unpooling_puts_values_at_their_indices():
    check_node("MaxUnpool", normal(1, 2, 2), ints(1, 2, 4, 7).reshape(1, 2, 2), kernel_shape=[2], strides=[2])
