"""The SDK's example, a C program."""

import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import soundfile

import jaxrt
import jaxrt.models

from .. import bundled, files, peers
from ..harness import Options, agree, race, settle
from ..results import Result
from ..subjects import pulsed_gtcrn
from .streams import gtcrn_pushes

RATE, HOP = 16_000, 256


def _built(folder: Path) -> Path:
    """The example, built by the command in the SDK's README."""
    subprocess.run([sys.executable, "-m", "jaxrt.cli", "sdk", folder], check=True, stdout=subprocess.DEVNULL)
    (command,) = re.findall(r"^cc .*", (folder / "README.md").read_text("utf-8"), re.M)
    subprocess.run(command.split(), cwd=folder, check=True)
    return folder / "denoise"


def gtcrn_c(options: Options) -> Iterator[Result]:
    checkpoint, streamed = files.gtcrn_files(options)
    peer, frame = (
        {"ONNX Runtime from Python, without the FFTs": peers.onnx_gtcrn(streamed, 1)},
        files.noise(1, 1, 257, 2),
    )
    gtcrn_pushes(options, pulsed_gtcrn(checkpoint))  # The peer agrees with the model, and the model with C.
    plan = jaxrt.Plan(jaxrt.models.GTCRN.from_checkpoint(checkpoint).enhance, "f32[1,N]")
    x, laps = files.noise(1, HOP * options.size(625, 64)) / 8, []
    with bundled.written(options, plan.pulse("N", HOP), metadata={"sample_rate": RATE}) as path:
        program, noisy, clean = (
            _built(path.with_name("sdk")),
            path.with_name("x.wav"),
            path.with_name("y.wav"),
        )
        soundfile.write(noisy, x[0], RATE, "FLOAT")
        for _ in range(options.size(9, 1)):
            settle()
            printed = subprocess.check_output([program, path, noisy, clean, "--time"], text=True)
            ((microseconds, megabytes),) = re.findall(r"([\d.]+) us a frame.*?([\d.]+) MB", printed, re.S)
            laps.append(
                (float(microseconds) / 1e6, float(megabytes) * 1e6, *race(peer, options, frame).values())
            )
        agree({"the whole sequence": plan.run(x)[0], "C": soundfile.read(clean)[0]}, 1e-3)
        size = program.stat().st_size
    ours, peak, theirs = map(statistics.median, zip(*laps, strict=True))
    yield Result(f"GTCRN from C, one frame of {HOP} samples", ours, peers=dict.fromkeys(peer, theirs))
    yield Result(f"Peak memory of that program, with {x.size / RATE:.0f} s of sound", peak, "B")
    yield Result("Its size, stripped", size, "B", limit=3e6)
