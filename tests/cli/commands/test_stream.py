import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

from jaxrt.cli.plans import chunks
from tests.cli import subjects
from tests.cli.subjects import error_of, noise, output_of, save, write_config

LEVELS = (3000 * noise(50, 2)).astype(np.int16)
AUDIO = {"pulse": 4, "sample_rate": 1000}


def test_a_wav_file_streams_and_the_delay_and_speed_are_reported(cli, tmp_path):
    config = write_config(tmp_path, "smoother", {"x": "f32[B,T]"}, stream=AUDIO)
    wavfile.write(tmp_path / "in.wav", 1000, LEVELS[:, 0])
    printed = output_of(cli("stream", config, tmp_path / "in.wav", tmp_path / "out.wav"))
    rate, levels = wavfile.read(tmp_path / "out.wav")
    assert rate == 1000
    assert_allclose(levels, subjects.smoothed(LEVELS[:, 0]), atol=0.51)
    assert "delay 1 frames (1.0 ms)" in printed
    speed, factor = re.search(r"50 frames, ([\d,]+) a second.*\nreal-time factor (\S+)", printed).groups()
    assert float(factor) * float(speed.replace(",", "")) == pytest.approx(1000, rel=0.05)


def test_every_push_is_timed_and_none_compiles(cli, tmp_path, monkeypatch):
    # A clock on which push number n, of 101, takes n milliseconds.
    ticks = itertools.chain.from_iterable((0, n / 1000) for n in range(101))
    monkeypatch.setattr(chunks, "time", SimpleNamespace(perf_counter=ticks.__next__))
    config = write_config(tmp_path, "smoother", {"x": "f32[1,T]"}, stream={"pulse": 4})
    source = save(tmp_path / "in.npy", noise(1, 100 * 15 + 9))
    printed = output_of(cli("stream", config, source, tmp_path / "out.npy", "--chunk", 15))
    assert "101 pushes of 15 frames: median 50.000 ms, 99th percentile 99.000 ms, worst 100.000 ms" in printed
    assert "pass --sample-rate" in printed


def test_a_stereo_model_that_upsamples_writes_both_channels_at_its_own_rate(cli, tmp_path):
    config = write_config(tmp_path, "doubler", {"x": "f32[1,T,2]"}, stream=AUDIO)
    wavfile.write(tmp_path / "in.wav", 1000, LEVELS)
    output_of(cli("stream", config, tmp_path / "in.wav", tmp_path / "out.wav"))
    rate, levels = wavfile.read(tmp_path / "out.wav")
    assert rate == 2000
    assert_array_equal(levels, LEVELS.repeat(2, 0))


def test_an_array_in_chunks_equals_the_eager_model(cli, tmp_path):
    config, x = write_config(tmp_path, "convolutions", {"x": "f32[B,T,4]"}), noise(2, 11, 4)
    output_of(cli("stream", config, save(tmp_path / "in.npy", x), tmp_path / "out.npy", "--chunk", 4))
    assert_allclose(np.load(tmp_path / "out.npy"), subjects.convolutions()(x), atol=1e-5)


def test_an_input_without_a_time_axis_serves_every_chunk(cli, tmp_path):
    config = write_config(tmp_path, "pair", {"a": "f32[T,3]", "b": "f32[1,3]"})
    a, b = noise(7, 3), noise(1, 3) + 1
    output_of(cli("stream", config, save(tmp_path / "in.npz", a=a, b=b), tmp_path / "out.npz", "--chunk", 2))
    assert_allclose(np.load(tmp_path / "out.npz")["sum"], a + b, atol=1e-6)


@pytest.mark.parametrize(
    ("factory", "spec", "stream", "files", "message"),
    [
        ("gain", "f32[1,T]", {}, "in.wav out.npy", "Pass --sample-rate"),
        ("gain", "f32[1,T,4]", AUDIO, "in.wav out.npy", "one or two channels of float32"),
        ("gain", "f32[1,T,4]", AUDIO, "in.npy out.wav", "the model gives float32[1, 3, 4]"),
        ("gain", "f32[1,T,4]", {}, "empty.npy out.npy", "no frames"),
        ("gain", "f32[1,T]", AUDIO, "absent.wav out.npy", "absent.wav"),
        ("centred", "f32[1,T,4]", {}, "in.npy out.npy", "subjects.py"),
    ],
)
def test_what_cannot_stream_gives_one_message_and_no_file(
    cli, tmp_path, factory, spec, stream, files, message
):
    wavfile.write(tmp_path / "in.wav", 1000, LEVELS)
    save(tmp_path / "in.npy", noise(1, 3, 4)), save(tmp_path / "empty.npy", noise(1, 0, 4))
    config = write_config(tmp_path, factory, {"x": spec}, stream=stream)
    assert message in error_of(cli("stream", config, *(tmp_path / name for name in files.split())))
    assert not list(tmp_path.glob("out.*"))
