import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrt import kernels
from tests.cli import subjects
from tests.cli.graphs import reference, write_cell, write_filter
from tests.cli.subjects import error_of, noise, output_of, save, write_config

CELL = ("--state", "h=h_out", "--input", "h=f32[1,4]", "--input", "x=f32[1,4]")
CONFIG = """
model:
  onnx: cell.onnx
  state: {h: h_out}
  constants: {rate: 3}
inputs:
  h: f32[1,4]
  x: f32[1,4]
"""


def test_flags_and_a_config_carry_state_and_fix_constants_alike(cli, tmp_path):
    path, frames, out = write_cell(tmp_path / "cell.onnx"), noise(3, 1, 4), tmp_path / "out.npy"
    (config := tmp_path / "cell.yaml").write_text(CONFIG)
    rows, two = save(tmp_path / "x.npy", frames), save(tmp_path / "two.npy", 2)
    for rate, model in [
        (2, (path, *CELL, "--constant", f"rate={two}")),
        (3, (config,)),
        (2, (config, "--constant", "rate=2")),
    ]:
        output_of(cli("run", *model, rows, "--rows", "-o", out))
        h = np.zeros((1, 4), np.float32)
        for x, y in zip(frames, np.load(out), strict=True):
            want, h = reference(path, x=x, h=h, rate=np.array(rate)).values()
            assert_allclose(y, want, atol=1e-5)


def test_a_length_that_was_fixed_at_export_is_freed_and_an_inner_value_streams(cli, tmp_path):
    path, x = write_filter(tmp_path / "m.onnx", time=4), noise(1, 2, 9)
    files = save(tmp_path / "x.npy", x), tmp_path / "out.npy"
    assert "Write time as a symbol, as in --input" in error_of(
        cli("stream", path, save(tmp_path / "4.npy", x[..., :4]), files[1])
    )
    flags = ("--input", "x=f32[N,2,L]", "--output-name", "bent", "--pulse-size", 2)
    assert "bent: delay 1 frames, at 2 frames a pulse" in output_of(cli("stream", path, *files, *flags))
    assert_allclose(np.load(files[1]), -reference(write_filter(path), x=x)["file"], atol=1e-5)


@pytest.mark.parametrize("command", ["export", "bundle"])
def test_what_is_shipped_keeps_the_names_and_the_rate_and_takes_no_flags(cli, tmp_path, command):
    if command == "bundle" and not kernels.available("machine"):
        pytest.skip("the native kernels are off")
    path, x, shipped = write_filter(tmp_path / "m.onnx"), noise(1, 2, 7), tmp_path / "shipped"
    printed = output_of(cli(command, path, shipped, "--pulse-size", 2, "--sample-rate", 100))
    assert "a stream of (float32[batch,2,frames]), batch=1" in printed
    files = save(tmp_path / "x.npy", x), tmp_path / "out.npz"
    assert "smooth: delay 1 frames (10.0 ms)" in output_of(cli("stream", shipped, *files))
    for name, array in reference(path, x=x).items():
        assert_allclose(np.load(files[1])[name], array, atol=1e-5)
    assert "which --capacity cannot change" in error_of(cli("stream", shipped, *files, "--capacity", 9))
    assert "either it or --whole" in error_of(cli(command, path, shipped, "--symbol", "frames", "--whole"))


def test_flags_replace_the_keys_of_any_config(cli, tmp_path):
    config, x = write_config(tmp_path, "smoother", {"x": "f32[1,8]"}, stream={"pulse": 4}), noise(1, 9)
    files = save(tmp_path / "x.npy", x), tmp_path / "out.npy"
    flags = ("--input", "x=f32[U,V]", "--pulse-size", 3)
    assert "Say which of U, V is time, with --symbol" in error_of(cli("stream", config, *files, *flags))
    assert "at 3 frames a pulse" in output_of(cli("stream", config, *files, *flags, "--symbol", "V"))
    assert_allclose(np.load(files[1])[0], subjects.smoothed(x[0]), atol=1e-6)
    assert "the inputs are ['x']" in error_of(cli("describe", config, "--input", "y=f32[1]"))
    assert "--state is for an ONNX file" in error_of(cli("describe", config, "--state", "x=y"))


def test_profile_takes_an_onnx_file(cli, tmp_path):
    status, out, err = cli(
        "profile", write_filter(tmp_path / "m.onnx"), "--turns", 2, "--size", "frames=6", "--pulse-size", 2
    )
    assert status == 0 and "at batch=1, frames=6" in out and "times of whole sequences" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input f32[1,4]", "Write a name and a value, as in --input 'x=f32[1,T]'"),
        ("--input x=f23[1,4]", "in --input x=f23[1,4]: the spec 'f23[1,4]' has the unknown dtype"),
        ("--input x=f32[1,4] --input x=f32[2,4]", "--input gives x twice"),
        ("--input xx=f32[1,4]", "inputs= is --input"),
        ("--state h", "as in --state h_in=h_out"),
        ("--state h=h_ot", "state= is --state"),
        ("--state h=h_out", "inputs= is --input"),
        ("--output-name yy", "outputs= is --output-name"),
        ("--output-name y --output-name y", "gives a name twice"),
        ("--constant rate=16,000", "in --constant rate=16,000: it must be a number"),
        ("--constant rate=[1,[2]]", "it must be a number"),
        ("--constant rate=0.5", "'rate'"),
        ("--constant rate=absent.npy", "absent.npy"),
        ("--constant rat=1", "constants= is --constant"),
        ("--constant rate=1", "pass --state, and for one that never changes, --constant"),
        (f"{' '.join(CELL)} --pulse", "use `jaxrt run --rows`"),
    ],
)
def test_a_flag_that_is_wrong_or_missing_is_named(cli, tmp_path, flags, message):
    path, x = write_cell(tmp_path / "cell.onnx"), save(tmp_path / "x.npy", noise(1, 4))
    assert message in error_of(cli("run", path, x, *flags.split()))
