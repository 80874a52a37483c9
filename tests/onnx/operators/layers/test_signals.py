import numpy as np
import pytest

import jaxrt
from tests.onnx.peer import assert_same, check_node, normal, one_node


@pytest.mark.parametrize(("parts", "options"), [(1, {"onesided": 1}), (2, {"inverse": 1, "axis": 2})])
def test_transforms_pad_to_their_length(parts, options):
    check_node("DFT", normal(2, 6, 5, parts), np.int64(8), opset=17, **options)


@pytest.mark.parametrize("parts", [1, 2])
def test_short_time_transforms_match_numpy(parts):
    x, window = normal(2, 30, parts), normal(8)
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][:parts], 8, 1)[:, ::3]
    want = np.fft.fft(frames * window)[..., : 5 if parts == 1 else 8]
    model = jaxrt.onnx.load(one_node("STFT", x, np.int64(3), window, onesided=2 - parts)[0])
    assert_same(model(x), np.stack([want.real, want.imag], -1).astype("f"))


@pytest.mark.parametrize("kind", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows_match_onnx_runtime(kind):
    for periodic in (0, 1):
        check_node(kind, np.int64(9), fed=0, periodic=periodic)


def test_mel_filters_match_onnx_runtime():
    check_node("MelWeightMatrix", *np.int64([40, 256, 16000]), *np.float32([20, 7600]), fed=0)
