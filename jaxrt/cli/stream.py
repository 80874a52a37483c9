"""`jaxrt stream`: a file through a pulsed plan, a chunk at a time."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from jaxrt.cli.arrays import check_target, named, read_inputs, write_arrays
from jaxrt.cli.audio import is_wav, read_wav, write_wav
from jaxrt.cli.build import Device, Source, Subject, open_subject
from jaxrt.errors import InputError
from jaxrt.runtime import PulsedPlan
from jaxrt.runtime.streaming.job import crop


def stream(
    source: Source,
    file: Annotated[Path, Argument(metavar="IN", help="A WAV file, or arrays as .npy or .npz.")],
    output: Annotated[Path, Argument(metavar="OUT", help="A .wav, .npy or .npz file.")],
    chunk: Annotated[int | None, Option(min=1, help="Frames in each push. Default: one pulse.")] = None,
    sample_rate: Annotated[
        int | None, Option(min=1, help="The frames a second that the model takes, in place of the config's.")
    ] = None,
    device: Device = None,
) -> None:
    """Stream a file through a model, and report the delay and the real-time factor."""
    check_target(output, ".wav", ".npy", ".npz")
    audio, to_audio = is_wav(file), output.suffix.lower() == ".wav"
    subject = open_subject(source, device)
    if sample_rate is None and subject.config and subject.config.stream:
        sample_rate = subject.config.stream.sample_rate
    if (audio or to_audio) and not sample_rate:
        raise InputError("audio needs the model's rate. Pass --sample-rate, or set stream.sample_rate.")
    pulsed = subject.pulsed()
    schedule = pulsed._streams.example.schedule
    arrays = _from_wav(subject, pulsed, file, sample_rate or 0) if audio else read_inputs(subject, [file])
    length = subject.signature.solve(tuple(array.shape for array in arrays))[pulsed._symbol]
    outputs, seconds = run_stream(subject, pulsed, arrays, [chunk or schedule.pulse])
    if to_audio:
        (name, samples), timing = next(iter(outputs.items())), schedule.outputs[0]
        if len(outputs) != 1 or not timing or samples.size != samples.shape[timing.axis]:
            raise InputError(f"{name} has shape {samples.shape}, which is not one channel. Write .npz.")
        _note(write_wav(output, samples.ravel(), round((sample_rate or 0) * timing.rate / schedule.pulse)))
    else:
        write_arrays(output, outputs)
    for name, timing in zip(outputs, schedule.outputs, strict=True):
        if timing:
            ahead = -timing.offset * schedule.pulse / timing.rate
            in_time = f" ({1000 * ahead / sample_rate:.1f} ms)" if sample_rate else ""
            print(f"{name}: delay {-timing.offset} frames{in_time}, after each pulse of {schedule.pulse}")
    print(f"{length} frames in {seconds:.3f} s, without compiling: {length / seconds:.0f} frames a second")
    if sample_rate and length:
        print(f"real-time factor {seconds * sample_rate / length:.4f}")


def run_stream(
    subject: Subject, pulsed: PulsedPlan, arrays: Sequence[Any], chunks: Sequence[int]
) -> tuple[dict[str, Any], float]:
    """The joined outputs for chunks of these lengths, repeated, and the seconds that it took."""
    schedule = pulsed._streams.example.schedule
    length = subject.signature.solve(tuple(array.shape for array in arrays))[pulsed._symbol]
    session, pieces, at = pulsed.session(), [], 0
    times: list[tuple[float, bool]] = []

    def timed(call: Any, *arguments: Any) -> None:
        compiled, start = pulsed.compilations, time.perf_counter()
        pieces.append(named(call(*arguments)))
        times.append((time.perf_counter() - start, pulsed.compilations > compiled))

    while at < length or not pieces:
        end = min(at + chunks[len(pieces) % len(chunks)], length)
        part = [
            crop(x, t.axis, at * t.rate // schedule.pulse, end * t.rate // schedule.pulse) if t else x
            for x, t in zip(arrays, schedule.inputs, strict=True)
        ]
        timed(session.push, *subject.arguments(part))
        at = end
    timed(session.flush)
    joined = {
        name: np.concatenate([piece[name] for piece in pieces], timing.axis) if timing else pieces[-1][name]
        for name, timing in zip(pieces[0], schedule.outputs, strict=True)
    }
    # A call that compiled is counted as an average one of the others.
    plain = [seconds for seconds, compiled in times if not compiled] or [seconds for seconds, _ in times]
    return joined, float(np.mean(plain)) * len(times)


def _from_wav(subject: Subject, pulsed: PulsedPlan, file: Path, rate: int) -> list[Any]:
    spec, timing = subject.signature.specs[0], pulsed._streams.example.schedule.inputs[0]
    others = [dim for axis, dim in enumerate(spec.dims) if not timing or axis != timing.axis]
    if (
        len(subject.names) != 1
        or spec.dtype != np.float32
        or any(d.at(dict.fromkeys(d.symbols, 1)) != 1 for d in others)
    ):
        raise InputError(f"a WAV file gives one channel of float32, but the plan takes {subject.signature}.")
    samples, notes = read_wav(file, rate)
    _note(notes)
    return [samples.reshape([-1 if timing and axis == timing.axis else 1 for axis in range(len(spec.dims))])]


def _note(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
