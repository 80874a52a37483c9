import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from jaxrt import CheckpointError, InputError
from jaxrt.models import GTCRN
from tests.models import tiny
from tests.models.torch_maths import Layers, sigmoid, windows


def neighbours(x):
    return (
        windows(x, (1, 3), padding=(0, 1))[..., 0, :]
        .transpose(0, 1, 4, 2, 3)
        .reshape(len(x), -1, *x.shape[2:])
    )


def plain(layers, conv, name, x, outputs, groups=1):
    x = layers.batch_norm(
        f"{name}.bn", conv(f"{name}.conv", x, outputs, (1, 5), (1, 2), (0, 2), groups=groups)
    )
    return np.tanh(x) if outputs == 2 else layers.prelu(f"{name}.act", x)


def temporal(layers, conv, name, x, dilation):
    h = conv(f"{name}.point_conv1", neighbours(x[:, :8]), 16, (1, 1))
    h = layers.prelu(f"{name}.point_act", layers.batch_norm(f"{name}.point_bn1", h))
    h = np.pad(h, [(0, 0), (0, 0), (2 * dilation, 0), (0, 0)])
    padding = (2 * dilation if name.startswith("decoder") else 0, 1)
    h = conv(f"{name}.depth_conv", h, 16, (3, 3), padding=padding, dilation=(dilation, 1), groups=16)
    h = layers.prelu(f"{name}.depth_act", layers.batch_norm(f"{name}.depth_bn", h))
    h = layers.batch_norm(f"{name}.point_bn2", conv(f"{name}.point_conv2", h, 8, (1, 1)))
    gate = layers.gru(f"{name}.tra.att_gru", (h**2).mean(-1).swapaxes(1, 2), 16)
    y = np.empty_like(x)
    y[:, 0::2] = h * sigmoid(layers.linear(f"{name}.tra.att_fc", gate, 8)).swapaxes(1, 2)[..., None]
    y[:, 1::2] = x[:, 8:]
    return y


def dual_path(layers, name, x):
    x = x.transpose(0, 2, 3, 1)
    for path, axis, width, suffixes in [("intra", 2, 4, ["", "_reverse"]), ("inter", 1, 8, [""])]:
        halves = enumerate(np.split(x.swapaxes(axis, 2), 2, -1), 1)
        parts = [
            layers.gru(f"{name}.{path}_rnn.rnn{i}", half, width, s) for i, half in halves for s in suffixes
        ]
        h = layers.linear(f"{name}.{path}_fc", np.concatenate(parts, -1), 16).swapaxes(axis, 2)
        h = (h - h.mean((2, 3), keepdims=True)) / np.sqrt(h.var((2, 3), keepdims=True) + 1e-8)
        scale = layers.weight(f"{name}.{path}_ln.weight", (33, 16), centre=1)
        x = x + h * scale + layers.weight(f"{name}.{path}_ln.bias", (33, 16))
    return x.transpose(0, 3, 1, 2)


def reference(layers, samples):
    window = np.sqrt(np.hanning(513)[:-1])
    padded = np.pad(samples, [(0, 0), (256, 256)], "reflect")
    starts = range(0, samples.shape[1] + 1, 256)
    spectrum = np.stack([np.fft.rfft(padded[:, at : at + 512] * window) for at in starts], 1)
    x = np.stack([np.sqrt(abs(spectrum) ** 2 + 1e-12), spectrum.real, spectrum.imag], 1)
    x = neighbours(
        np.concatenate([x[..., :65], layers.linear("erb.erb_fc", x[..., 65:], 64, bias=False)], -1)
    )
    skips = []
    for i, size in enumerate([1, 2, 1, 2, 5]):
        name = f"encoder.en_convs.{i}"
        x = (
            plain(layers, layers.conv, name, x, 16, size)
            if i < 2
            else temporal(layers, layers.conv, name, x, size)
        )
        skips.append(x)
    x = dual_path(layers, "dpgrnn2", dual_path(layers, "dpgrnn1", x))
    for i, dilation in enumerate([5, 2, 1]):
        x = temporal(layers, layers.conv_transpose, f"decoder.de_convs.{i}", x + skips.pop(), dilation)
    x = plain(layers, layers.conv_transpose, "decoder.de_convs.3", x + skips.pop(), 16, groups=2)
    x = plain(layers, layers.conv_transpose, "decoder.de_convs.4", x + skips.pop(), 2)
    mask = np.concatenate([x[..., :65], layers.linear("erb.ierb_fc", x[..., 65:], 192, bias=False)], -1)
    frames, out = np.fft.irfft(spectrum * (mask[:, 0] + 1j * mask[:, 1])) * window, np.zeros(padded.shape)
    for t, at in enumerate(starts):
        out[:, at : at + 512] += frames[:, t]
    return out[:, 256 : 256 + starts[-1]]


@pytest.fixture(scope="module")
def case():
    layers, samples = Layers(), np.random.default_rng(0).uniform(-0.3, 0.3, (2, 3200)).astype(np.float32)
    return samples, reference(layers, samples), {f"model.{name}": x for name, x in layers.tensors.items()}


def test_a_checkpoint_enhances_as_the_numpy_reference_does(tmp_path, case):
    samples, want, tensors = case
    save_file({**tensors, "optimizer.state.0.exp_avg": np.ones(3)}, tmp_path / "model.tar")
    model = GTCRN.from_checkpoint(tmp_path / "model.tar")
    assert_allclose(jax.jit(GTCRN.enhance)(model, samples), want, atol=1e-5)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, case):
    save_file({name: x for name, x in case[2].items() if "ierb" not in name}, tmp_path / "model.tar")
    with pytest.raises(CheckpointError, match=r"missing +to_bins\.kernel"):
        GTCRN.from_checkpoint(tmp_path / "model.tar")


@pytest.mark.parametrize("samples", [np.zeros((1, 256)), np.zeros(999), np.zeros((1, 999), np.int16)])
def test_samples_that_are_too_few_unbatched_or_unscaled_are_refused(samples):
    with pytest.raises(InputError, match=r"floats between -1 and 1 of shape \[B, N\], with N above 256"):
        tiny.gtcrn().enhance(samples)
