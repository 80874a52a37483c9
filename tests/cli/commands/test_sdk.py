import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import jaxrt
from jaxrt import kernels
from jaxrt.cli.io import sdk
from tests.cli import subjects
from tests.cli.subjects import error_of, noise, output_of

SAMPLES = noise(37, 2) / 8


def test_an_sdk_has_every_header_that_its_sources_include(cli, tmp_path):
    output_of(cli("sdk", tmp_path))
    assert (tmp_path / "CMakeLists.txt").exists() and not (tmp_path / "xla").exists()
    sources = [*tmp_path.rglob("*.cc"), *tmp_path.rglob("*.h")]
    assert sources
    for source in sources:
        for name in re.findall(r'#include "(.+)"', source.read_text("utf-8")):
            assert any((root / name).exists() for root in (tmp_path, tmp_path / "include", source.parent))


def test_it_replaces_only_what_it_wrote(cli, tmp_path):
    folder, mine = tmp_path / "sdk", tmp_path / "sdk" / "mine.c"
    sdk.write_sdk(folder, {"engine/stale.cc": b"old", "include/jaxrt.h": b"old"})
    mine.write_text("mine")
    output_of(cli("sdk", folder))
    assert "jaxrt_open" in (folder / "include/jaxrt.h").read_text("utf-8")
    assert not (folder / "engine/stale.cc").exists() and mine.read_text() == "mine"
    (folder / "examples/denoise.c").write_text("edited")
    assert "denoise.c is not as `jaxrt sdk` wrote it" in error_of(cli("sdk", folder))
    assert (folder / "examples/denoise.c").read_text() == "edited"
    for other in (tmp_path, mine):
        assert "is not a jaxrt SDK" in error_of(cli("sdk", other))


def test_without_libraries_it_writes_the_sources_and_says_so(cli, tmp_path, monkeypatch):
    shutil.copytree(sdk.FOLDER.parent / "csrc", tmp_path / "csrc")
    monkeypatch.setattr(sdk, "FOLDER", tmp_path / "lib")
    status, _, notes = cli("sdk", tmp_path / "sdk")
    assert status == 0 and "without a C++ compiler" in notes
    assert (tmp_path / "sdk/include/jaxrt.h").exists() and not (tmp_path / "sdk/lib").exists()


@pytest.fixture(scope="module")
def denoise(tmp_path_factory):
    """The example, built as its README says. Takes a file, and gives the ended process."""
    if not (kernels.available("machine") and shutil.which("cc")):
        pytest.skip("it needs the native kernels and a C compiler")
    sdk.write_sdk(folder := tmp_path_factory.mktemp("sdk"), sdk.sdk_files())
    (command,) = re.findall(r"^cc .*", (folder / "README.md").read_text("utf-8"), re.M)
    subprocess.run([*command.split(), "-Wall", "-Werror"], cwd=folder, check=True)
    assert (folder / "denoise").stat().st_size < 3e6
    jaxrt.Plan(subjects.smoother(), "f32[1,N]").pulse("N", 8).bundle(folder / "m", {"sample_rate": 8000})

    def run(path, *flags):
        command = [folder / "denoise", folder / "m", path, path.with_name("out.wav"), *flags]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_the_c_program_of_the_manual_prints_what_it_says(cli, tmp_path, denoise):
    page = (Path(__file__).parents[3] / "docs" / "bundles.md").read_text("utf-8")
    (tmp_path / "prog.c").write_text(re.findall(r"```c\n(.*?)```", page, re.S)[0])
    jaxrt.Plan(subjects.smoother(), "f32[1,T,4]").pulse("T", 1).bundle(tmp_path / "stream.jaxrt")
    output_of(cli("sdk", tmp_path / "sdk"))
    subprocess.run(re.findall(r"^cc prog.*", page, re.M)[0].split(), cwd=tmp_path, check=True)
    assert f"./prog   # {subprocess.check_output('./prog', cwd=tmp_path, text=True)}```" in page


def check_smoothed(done, folder, samples, tolerance):
    assert (done.returncode, done.stderr) == (0, "")
    got, rate = soundfile.read(folder / "out.wav")
    assert rate == 8000
    assert_allclose(got, np.apply_along_axis(subjects.smoothed, 0, samples), atol=tolerance)


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("kind", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_the_example_filters_each_channel(denoise, tmp_path, container, kind):
    soundfile.write(path := tmp_path / "in.wav", SAMPLES, 8000, kind, format=container)
    done = denoise(path, "--time")
    check_smoothed(done, tmp_path, soundfile.read(path)[0], 2**-15 if "PCM" in kind else 1e-7)
    assert re.match(r"10 frames of 8 samples on \w+: [\d.]+ us a frame", done.stdout)
    assert "peak memory" in done.stdout or not Path("/proc/self/status").exists()


@pytest.mark.parametrize("is_piped", [False, True])
def test_the_example_passes_over_other_chunks(denoise, tmp_path, is_piped):
    soundfile.write(path := tmp_path / "in.wav", SAMPLES[:, 0], 8000, "PCM_16")
    samples, data, odd = soundfile.read(path)[0], path.read_bytes(), b"LIST\3\0\0\0abc\0"
    size = struct.pack("<I", 2**32 - 1 if is_piped else len(data) - 44)
    path.write_bytes(data[:36] + odd + b"data" + size + data[44:] + (b"" if is_piped else odd))
    check_smoothed(denoise(path), tmp_path, samples, 2**-15)


@pytest.mark.parametrize(
    ("rate", "kind", "kept", "message"),
    [
        (44100, "PCM_16", None, "at 44100 Hz, and the model takes 8000 Hz"),
        (8000, "ULAW", None, "neither plain integers nor floats"),
        (8000, "PCM_16", -3, "cut short"),
        (8000, "PCM_16", 36, "lacks its format or its samples"),
        (8000, "PCM_16", 0, "not a RIFF WAV file"),
    ],
)
def test_the_example_says_why_it_cannot_read_a_file(denoise, tmp_path, rate, kind, kept, message):
    soundfile.write(path := tmp_path / "in.wav", SAMPLES, rate, kind)
    path.write_bytes(path.read_bytes()[:kept])
    done = denoise(path)
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / "out.wav").exists()
