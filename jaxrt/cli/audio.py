"""WAV files, as float32 samples `[frames, channels]` between -1 and 1. Each conversion is noted."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxrt.cli.terminal import note
from jaxrt.errors import InputError
from jaxrt.formats.atomic import replacing_file
from jaxrt.formats.limits import blame

# Outside these, the header is damaged, and resampling could take any amount of memory.
_RATES = range(100, 1_000_001)


def is_wav(path: Path) -> bool:
    if path.suffix.lower() == ".wav" or not path.is_file():
        return path.suffix.lower() == ".wav"
    with path.open("rb") as file:
        return file.read(4) in (b"RIFF", b"RIFX", b"RF64")


def read_wav(path: Path, rate: int, channels: int = 1) -> Any:
    from scipy.io import wavfile

    with path.open("rb") as file, warnings.catch_warnings():
        # SciPy only warns of a file that is cut short.
        warnings.filterwarnings("error", category=wavfile.WavFileWarning)
        warnings.filterwarnings("ignore", "Chunk .non-data.", wavfile.WavFileWarning)
        try:
            found, data = wavfile.read(file)
        except Exception as error:
            raise InputError(f"cannot read {path} as a WAV file of PCM or float samples: {error}") from None
    if not data.size:
        raise InputError(f"{path} has no samples.")
    if found != rate and found not in _RATES:
        raise InputError(f"{path} claims {found} samples a second. Convert it to {rate} Hz.")
    samples = _with_channels(_scaled(data).reshape(len(data), -1), channels, path)
    if found != rate:
        from scipy.signal import resample_poly

        note(f"resampled {path} from {found} Hz to {rate} Hz")
        common = math.gcd(found, rate)
        samples = resample_poly(samples, rate // common, found // common)
    return samples.astype(np.float32)


def write_wav(path: Path, samples: Any, rate: int) -> None:
    """Writes 16-bit PCM."""
    from scipy.io import wavfile

    if not np.isfinite(samples).all():
        raise InputError(f"the output has NaN or infinite samples, which {path} cannot hold. Write .npy.")
    if clipped := int((np.abs(samples) > 1).sum()):
        note(f"clipped {clipped} samples to fit 16 bits")
    levels = np.clip(np.round(samples.astype(np.float64) * 2**15), -(2**15), 2**15 - 1)
    with blame(path, "write"), replacing_file(path) as file:
        wavfile.write(file, rate, levels.astype(np.int16))


def _scaled(data: Any) -> Any:
    if data.dtype.kind == "f":
        return data.astype(np.float64)
    # Samples fill their integer from the top, and only 8-bit ones are unsigned.
    return data / 2.0 ** (8 * data.dtype.itemsize - 1) - (data.dtype.kind == "u")


def _with_channels(samples: Any, channels: int, path: Path) -> Any:
    found = samples.shape[1]
    if found == channels:
        return samples
    if channels != 1:
        raise InputError(f"the plan takes {channels} channels, and {path} has {found}. Convert it first.")
    note(f"mixed the {found} channels of {path} down to one")
    return samples.mean(1, keepdims=True)
