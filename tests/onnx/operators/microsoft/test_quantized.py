from functools import partial

import numpy as np
import pytest

from tests.onnx import peer
from tests.onnx.operators.layers.draw import Draw

check_node = partial(peer.check_node, domain="com.microsoft")
draw = Draw(0)


def quantized(*shape, each=()):
    return draw.codes(np.uint8, *shape), draw.scales(*each), 100 + draw.codes(np.uint8, *each, most=50)


A, B, W = quantized(2, 3, 8), quantized(2, 3, 8), quantized(8, 12, each=(12,))
Y, BIAS = (np.float32(0.11), np.uint8(100)), draw.normal(12)
R = draw.codes(np.uint8, 1, 3, 12), draw.scales(1) / 9, np.uint8([128])


@pytest.mark.parametrize(
    ("kind", "inputs", "options"),
    [
        ("QLinearAdd", (*A, *B, *Y), {}),
        ("QLinearMul", (*A, *B, *Y), {}),
        ("QLinearSigmoid", (*A, np.float32(1 / 256), np.uint8(0)), {}),
        ("QLinearLeakyRelu", (*A, *Y), {"alpha": 0.3}),
        ("QLinearAveragePool", (*A, *Y), {"kernel_shape": [3], "pads": [1, 1]}),
        ("QLinearGlobalAveragePool", (*A, *Y), {"channels_last": 1}),
        ("QLinearConcat", (*Y, *A, *B), {"axis": 1, "fed": 3}),
        ("QLinearWhere", (A[0] > B[0], *A, *B, *Y), {}),
        (
            "QGemm",
            (A[0][0], *A[1:], W[0].T, *W[1:], draw.codes(np.int32, 12), *Y),
            {"transB": 1, "alpha": 0.1},
        ),
        ("MatMulIntegerToFloat", (A[0], W[0], A[1], W[1], A[2], W[2], BIAS), {}),
        ("DynamicQuantizeMatMul", (draw.normal(2, 3, 8), *W, BIAS), {}),
        ("QAttention", (A[0], W[0], BIAS, A[1] / 40, W[1], np.int32([3, 2]), A[2], W[2]), {"num_heads": 2}),
        (
            "DynamicQuantizeLSTM",
            (draw.normal(4, 1, 8), W[0][None], R[0], draw.normal(1, 24), *[None] * 4, *R[1:], *R[1:]),
            {"hidden_size": 3, "outputs": 3},
        ),
    ],
)
def test_quantized_operators_match_onnx_runtime(kind, inputs, options):
    check_node(kind, *inputs, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocks_of_few_bits_match_onnx_runtime(bits):
    draw = Draw(bits)
    codes, scales = draw.codes(np.uint8, 5, 3, 2 * bits), draw.scales(5, 3)
    zeros = None if bits == 8 else draw.codes(np.uint8, 5, -(-3 * bits // 8))
    options = {"bits": bits, "block_size": 16, "tolerance": 1e-4}
    check_node(
        "MatMulNBits", draw.normal(2, 40), codes, scales, zeros, None, draw.normal(5), K=40, N=5, **options
    )
    check_node(
        "GatherBlockQuantized", codes.reshape(5, -1), np.int64([[4, 0], [-2, 1]]), scales, zeros, **options
    )
