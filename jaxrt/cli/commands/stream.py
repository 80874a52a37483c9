"""`jaxrt stream`: a file through a pulsed plan, a chunk at a time."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from jaxrt.cli.io.audio import WRITTEN, write_audio
from jaxrt.cli.io.bundles import is_bundle
from jaxrt.cli.io.outputs import Named, check_target, write_arrays
from jaxrt.cli.plans.bundled import Bundled, Timings
from jaxrt.cli.plans.chunks import rehearse, stream_bundle, stream_in_chunks
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.inputs import audio_rate, read_inputs
from jaxrt.cli.plans.options import Device, Runnable, SampleRate, SizeFlags, parse_sizes
from jaxrt.cli.plans.sources import check_sizes_apply
from jaxrt.cli.plans.subject import open_subject
from jaxrt.errors import InputError, printable
from jaxrt.pulse.pulsed import Schedule


@takes_model
def stream(
    flags: ModelFlags,
    source: Runnable,
    file: Annotated[Path, Argument(metavar="IN", help="An audio file, or arrays as .npy or .npz.")],
    output: Annotated[Path, Argument(metavar="OUT", help="A .wav, .flac, .npy or .npz file.")],
    chunk: Annotated[int | None, Option(min=1, help="Frames in each push. Default: one pulse.")] = None,
    size: SizeFlags = None,
    sample_rate: SampleRate = None,
    device: Device = None,
) -> None:
    """Stream a file through a model, and report the delay, the time of a push and the real-time factor."""
    check_target(output, *WRITTEN, ".npy", ".npz")
    check_sizes_apply(source, size)
    subject = (
        Bundled(source, flags, device, must_stream=True)
        if is_bundle(source)
        else open_subject(source, flags, device, sizes=parse_sizes(size))
    )
    to_audio = output.suffix.lower() in WRITTEN
    rate = audio_rate(subject, sample_rate) if to_audio else sample_rate or subject.sample_rate
    arrays = read_inputs(subject, [file], rate)
    pulsed = subject if isinstance(subject, Bundled) else subject.pulsed()
    schedule, length = pulsed.schedule, pulsed.signature.solve(tuple(x.shape for x in arrays))[pulsed.symbol]
    if not length:
        raise InputError(f"{file} has no frames.")
    chunk = chunk or schedule.pulse
    if isinstance(pulsed, Bundled):
        streamed = stream_bundle(pulsed, arrays, chunk, length)
    else:
        rehearse(pulsed, arrays, chunk)
        streamed = stream_in_chunks(pulsed, arrays, [chunk], subject.outputs)

    frames = next(timing.rate for timing in schedule.inputs if timing)  # of the input, in one pulse
    pulses_a_second = rate / frames if rate else None
    if to_audio and pulses_a_second:
        _write_samples(output, streamed.outputs, schedule, pulses_a_second)
    else:
        write_arrays(output, streamed.outputs)
    for name, timing in zip(streamed.outputs, schedule.outputs, strict=True):
        if timing:
            ahead = -timing.offset
            in_time = f" ({1000 * ahead / timing.rate / pulses_a_second:.1f} ms)" if pulses_a_second else ""
            print(f"{printable(name)}: delay {ahead} frames{in_time}, at {timing.rate} frames a pulse")
    pulses = min(chunk, length) / schedule.pulse
    lasting = f" ({1000 * pulses / pulses_a_second:,.1f} ms)" if pulses_a_second else ""
    median, slow, worst = 1000 * np.percentile(streamed.seconds, [50, 99, 100])
    print(
        f"{len(streamed.seconds):,} pushes of {pulses * frames:,.0f} frames{lasting}: "
        f"median {median:.3f} ms, 99th percentile {slow:.3f} ms, worst {worst:.3f} ms"
    )
    speed = streamed.length / schedule.pulse / sum(streamed.seconds)
    print(
        f"streamed {length * frames // schedule.pulse:,} frames, {speed * frames:,.0f} a second once compiled"
    )
    if pulses_a_second:
        print(f"real-time factor {pulses_a_second / speed:.3g}")
    else:
        print("for the real-time factor, pass --sample-rate with the input's frames a second")


def _write_samples(path: Path, outputs: Named, schedule: Schedule | Timings, pulses_a_second: float) -> None:
    if len(outputs) == 1 and (timing := schedule.outputs[0]):
        samples = np.moveaxis(next(iter(outputs.values())), timing.axis, 0)
        channels = int(np.prod(samples.shape[1:]))
        if channels in (1, 2) and samples.dtype.kind not in "biuc":
            write_audio(path, samples.reshape(-1, channels), round(timing.rate * pulses_a_second))
            return
    found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in outputs.values())
    raise InputError(f"{path} holds one or two channels of floats, but the model gives {found}. Write .npz.")
