import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrt import InputError
from jaxrt.cli.audio import read_wav, write_wav

_PCM, _FLOAT, _MU_LAW, _EXTENSIBLE = 1, 3, 7, 0xFFFE


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)


def wav(data, bits=16, *, kind=_PCM, rate=8000, channels=1, extension=b"", before=b""):
    block = channels * bits // 8
    header = struct.pack("<HHIIHH", kind, channels, rate, rate * block, block, bits) + extension
    chunks = b"fmt " + struct.pack("<I", len(header)) + header + before
    chunks += b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WAVE" + chunks


def pcm(samples, bits=16):
    levels = np.round(samples.ravel() * 2 ** (bits - 1)).astype(int) + 128 * (bits == 8)
    return b"".join(int(level).to_bytes(bits // 8, "little", signed=bits > 8) for level in levels)


def read(tmp_path, data, channels=1):
    (tmp_path / "in.wav").write_bytes(data)
    return read_wav(tmp_path / "in.wav", 8000, channels)


TONE = tone(8000)
PCM_24 = struct.pack("<HHI", 22, 24, 4) + bytes.fromhex("0100000000001000800000aa00389b71")
SAVED = {
    **{f"{bits} bits": (wav(pcm(TONE, bits), bits), max(2.0**-bits, 1e-7)) for bits in (8, 16, 24, 32)},
    "float32": (wav(TONE.astype("<f4").tobytes(), 32, kind=_FLOAT), 1e-7),
    "float64": (wav(TONE.astype("<f8").tobytes(), 64, kind=_FLOAT), 1e-7),
    "extensible": (wav(pcm(TONE, 24), 24, kind=_EXTENSIBLE, extension=PCM_24), 1e-7),
    "tagged": (wav(pcm(TONE), before=b"bext\x03\0\0\0abc\0"), 2.0**-16),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_sample_format_gives_the_same_tone(tmp_path, name):
    data, step = SAVED[name]
    assert_allclose(read(tmp_path, data), TONE[:, None], atol=1.01 * step, rtol=0)


def test_channels_are_mixed_down_only_for_a_model_of_one(tmp_path, capsys):
    stereo = np.stack([TONE, 0.5 * TONE], 1)
    assert_allclose(read(tmp_path, wav(pcm(stereo), channels=2), channels=2), stereo, atol=2e-5)
    assert_allclose(read(tmp_path, wav(pcm(stereo), channels=2))[:, 0], 0.75 * TONE, atol=2e-5)
    assert capsys.readouterr().err.count("mixed the 2 channels") == 1
    with pytest.raises(InputError, match="takes 2 channels, and .* has 1"):
        read(tmp_path, wav(pcm(TONE)), channels=2)


@pytest.mark.parametrize("rate", [4000, 44100])
def test_another_rate_is_resampled(tmp_path, capsys, rate):
    samples = read(tmp_path, wav(pcm(tone(rate)), rate=rate))[:, 0]
    assert_allclose(samples[40:-40], TONE[40:-40], atol=2e-3)
    assert f"from {rate} Hz to 8000 Hz" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (wav(bytes(100), 8, kind=_MU_LAW), "MULAW"),
        (wav(pcm(TONE))[:-100], "EOF"),
        (wav(b""), "no samples"),
        (wav(pcm(TONE), rate=1), "claims 1 samples a second"),
        (b"ID3\x04" + bytes(100), "as a WAV file"),
    ],
    ids=["mu-law", "cut", "empty", "rate", "mp3"],
)
def test_what_cannot_be_read_right_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


def test_loud_samples_are_clipped_with_a_note_and_nan_is_refused(tmp_path, capsys):
    write_wav(tmp_path / "out.wav", np.array([2.0, -2.0, 0.5]), 8000)
    assert "clipped 2 samples" in capsys.readouterr().err
    with pytest.raises(InputError, match="NaN"):
        write_wav(tmp_path / "out.wav", np.array([np.nan]), 8000)
    assert (tmp_path / "out.wav").read_bytes() == wav(struct.pack("<3h", 32767, -32768, 16384))
