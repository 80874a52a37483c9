"""WAV files, as float32 samples between -1 and 1."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal
from scipy.io import wavfile

from jaxrt.errors import InputError
from jaxrt.formats.atomic import replacing_file
from jaxrt.formats.limits import blame


def is_wav(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"RIFF", b"RIFX", b"RF64") or path.suffix.lower() == ".wav"


def read_wav(path: Path, rate: int) -> tuple[Any, list[str]]:
    """One channel of samples at `rate`, and a note on each conversion that it took."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=wavfile.WavFileWarning)
            warnings.filterwarnings("ignore", "Chunk .non-data.", wavfile.WavFileWarning)
            found, data = wavfile.read(path)
    except Exception as error:
        raise InputError(f"cannot read {path} as a WAV file of PCM or float samples: {error}") from None
    if not found or not data.size:
        raise InputError(f"{path} has no {'samples' if found else 'sample rate'}.")
    samples, notes = data.astype(np.float64), []
    if data.dtype.kind != "f":
        # Samples fill their integer from the top, and only 8-bit ones are unsigned.
        scale = 2.0 ** (8 * data.dtype.itemsize - 1)
        samples = samples / scale - (data.dtype.kind == "u")
    if samples.ndim == 2:
        notes.append(f"mixed {samples.shape[1]} channels down to one")
        samples = samples.mean(1)
    if found != rate:
        notes.append(f"resampled from {found} Hz to {rate} Hz")
        common = math.gcd(found, rate)
        samples = signal.resample_poly(samples, rate // common, found // common)
    return samples.astype(np.float32), notes


def write_wav(path: Path, samples: Any, rate: int) -> list[str]:
    """Writes 16-bit PCM, and returns a note if samples were clipped."""
    if not np.isfinite(samples).all():
        raise InputError(f"the output has NaN or infinite samples, which {path} cannot hold. Write .npy.")
    clipped = int((np.abs(samples) > 1).sum())
    with blame(path, "write"), replacing_file(path) as file:
        wavfile.write(file, rate, np.clip(np.round(samples * 32768.0), -32768, 32767).astype(np.int16))
    return [f"clipped {clipped} samples to fit 16 bits"] if clipped else []
