"""Follows docs/example-onnx.md, with small files that have the inputs and outputs of the published ones."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from scipy import signal

from jaxrt import kernels
from tests.cli.graphs import reference, write_onnx
from tests.cli.subjects import noise, output_of

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "example-onnx.md").read_text("utf-8")
ENCODER = """encoder (float[1,1,S,32] feat_erb, float[1,2,S,96] feat_spec)
    => (float[1,1,S,32] e0, float[1,S,512] emb) {
    e0 = Conv <pads = [2, 1, 0, 1]> (feat_erb, erb_taps)
    c0 = Conv <pads = [1, 0, 0, 0], strides = [1, 3]> (feat_spec, spec_taps)
    both = Add (e0, c0)
    frames = Reshape (both, frames_first)
    states = GRU <hidden_size = 4, linear_before_reset = 1> (frames, w, r)
    rows = Reshape (states, batch_first)
    emb = MatMul (rows, head)
}"""
CACHES = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16), "inter_cache": (2, 1, 33, 16)}
DENOISER = """denoiser (float[1,257,1,2] mix, {inputs}) => (float[1,257,1,2] enh, {outputs}) {{
    power = Mul (mix, mix)
    loudness = ReduceMean <keepdims = 0> (power)
    conv_cache_out = Add (conv_cache, loudness)
    tra_cache_out = Sub (loudness, tra_cache)
    inter_cache_out = Identity (inter_cache)
    before = ReduceMean <keepdims = 0> (tra_cache)
    gate = Sigmoid (before)
    enh = Mul (mix, gate)
}}""".format(
    inputs=", ".join(f"float{list(shape)} {name}" for name, shape in CACHES.items()),
    outputs=", ".join(f"float{list(shape)} {name}_out" for name, shape in CACHES.items()),
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def denoised(samples):
    """By SciPy's transforms, and ONNX Runtime a frame at a time."""
    transform = {"window": np.sqrt(signal.get_window("hann", 512)), "nperseg": 512}
    scale, caches, frames = transform["window"].sum(), [np.zeros(shape, "f") for shape in CACHES.values()], []
    for bins in scale * signal.stft(samples, boundary="even", padded=False, **transform)[2].T:
        mix = np.stack([bins.real, bins.imag], -1, dtype="f").reshape(1, 257, 1, 2)
        clean, *caches = reference("gtcrn.onnx", mix=mix, **dict(zip(CACHES, caches, strict=True))).values()
        frames.append(clean[0, :, 0] @ [1, 1j])
    return signal.istft(np.transpose(frames) / scale, **transform)[1]


def test_the_commands_lead_to_c_programs_that_agree_with_onnx_runtime(cli, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    if not (kernels.available("machine") and shutil.which("cc")):
        pytest.skip("it needs the native kernels and a C compiler")
    monkeypatch.chdir(tmp_path)
    weights = {"erb_taps": (1, 1, 3, 3), "spec_taps": (1, 2, 2, 3), "w": (1, 12, 32), "r": (1, 12, 4)}
    write_onnx(
        "enc.onnx", ENCODER, head=(4, 512), frames_first=[-1, 1, 32], batch_first=[1, -1, 4], **weights
    )
    write_onnx("gtcrn.onnx", DENOISER)
    soundfile.write("noisy.wav", samples := noise(2000) / 10, 16000, "FLOAT")
    sources = [*blocks("c"), *blocks("python"), *blocks("yaml")]
    for name, text in zip(["encode.c", "check.py", "denoiser.py", "denoiser.yaml"], sources, strict=True):
        Path(name).write_text(text)

    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        match shlex.split(line):
            case ["jaxrt", *arguments]:
                output_of(cli(*arguments))
            case ["python", script]:
                runpy.run_path(script)
            case command:
                subprocess.run(command, check=True)
    assert_allclose(soundfile.read("clean.wav")[0], denoised(samples), atol=1e-5)
