import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import wavfile

import jaxrt
from jaxrt import kernels
from tests.cli import subjects
from tests.cli.subjects import error_of, noise, output_of, save, write_config

pytestmark = pytest.mark.skipif(not kernels.available("machine"), reason="the native kernels are off")


@pytest.fixture
def smoother(cli, tmp_path):
    config = write_config(tmp_path, "smoother", {"x": "f32[B,T]"}, stream={"pulse": 2, "sample_rate": 1000})
    printed = output_of(cli("bundle", config, tmp_path / "m.jaxrt", "--size", "B=2,1"))
    assert "a stream of (float32[B,T]), B=2,1" in printed
    return tmp_path / "m.jaxrt"


def test_a_bundled_stream_takes_the_files_that_its_config_takes(cli, tmp_path, smoother):
    x, sound, out = noise(9), tmp_path / "in.wav", tmp_path / "out.npy"
    wavfile.write(sound, 1000, x)
    for command in (("stream", smoother, sound, out, "--chunk", 3), ("run", smoother, sound, "-o", out)):
        output_of(cli(*command))
        assert_allclose(np.load(out)[0], subjects.smoothed(x), atol=1e-6)
        out.unlink()
    assert "delay 1 frames (1.0 ms)" in output_of(cli("stream", smoother, sound, tmp_path / "out.wav"))
    assert "float32[1, 1]" in output_of(cli("run", smoother, "--sample", "--size", "B=1"))
    assert "B=2 or B=1" in error_of(cli("run", smoother, "--sample", "--size", "B=3"))
    assert "runs on the CPU" in error_of(cli("run", smoother, "--sample", "--device", "gpu"))


def test_inspect_shows_a_bundle_and_other_commands_refuse_it(cli, tmp_path, smoother):
    printed = output_of(cli("inspect", smoother))
    assert "checksums verified" in printed and "float32[2, 2], time on axis 1, delay 1 frames" in printed
    summary = json.loads(output_of(cli("inspect", smoother, "--json")))
    assert [variant["sizes"] for variant in summary["variants"]] == [{"B": 2}, {"B": 1}]
    assert summary["metadata"]["jaxrt.cli"]["sample_rate"] == 1000
    for command in ("describe", "profile", "compare", "generate"):
        assert "is a bundle" in error_of(cli(command, smoother))
    for command in ("export", "bundle", "convert"):
        assert "is a bundle" in error_of(cli(command, smoother, tmp_path / "out.npz"))
    smoother.write_bytes(smoother.read_bytes()[:5])
    assert "cut short" in error_of(cli("inspect", smoother))


def test_state_goes_from_a_bundle_to_itself_and_to_its_config(cli, tmp_path):
    config, frames = write_config(tmp_path, "tracker", {"frame": "f32[1,4]"}), noise(2, 1, 4)
    bundle, state, out = tmp_path / "m.jaxrt", tmp_path / "state", tmp_path / "out.npy"
    output_of(cli("bundle", config, bundle))
    output_of(cli("run", bundle, save(tmp_path / "0.npy", frames[0]), "--save-state", state))
    named = save(tmp_path / "1.npz", other=frames[0], frame=frames[1])
    for source in (bundle, config):
        output_of(cli("run", source, named, "--resume", state, "-o", out))
        assert_allclose(np.load(out), list(map(subjects.tracker(), frames))[1], atol=1e-5)
        out.unlink()

    assert "not a file of state" in error_of(cli("run", bundle, named, "--save-state", bundle))
    assert "is a folder" in error_of(cli("run", bundle, named, "--resume", tmp_path))
    assert "is not a stream" in error_of(cli("stream", bundle, named, out))
    assert "is not a bundle" in error_of(cli("bundle", config, config))
    bundle.write_bytes(bundle.read_bytes()[:-1] + b"\x7f")
    assert "its weights have changed" in error_of(cli("inspect", bundle))


def test_a_whole_plan_needs_its_sizes(cli, tmp_path):
    config, bundle = write_config(tmp_path, "doubler", {"ids": "i32[1,T]"}, tokenizer="bytes"), tmp_path / "m"
    assert "that is --size" in error_of(cli("bundle", config, bundle))
    assert "T=2,3" in output_of(cli("bundle", config, bundle, "--size", "T=2..3"))
    assert "[97 97 98 98 99 99]" in output_of(cli("run", bundle, "--text", "abc"))


def test_a_plan_bundled_from_python_takes_its_inputs_in_order(cli, tmp_path):
    plan = jaxrt.Plan(lambda pair: (pair["a"] - pair["b"],), {"a": "f32[2]", "b": "f32[2]"})
    plan.bundle(tmp_path / "m.jaxrt")
    np.savez(tmp_path / "in.npz", np.array([5.0, 7.0]), np.array([1.0, 2.0]))
    assert "output.0: float32[2] [4 5]" in output_of(cli("run", tmp_path / "m.jaxrt", tmp_path / "in.npz"))
