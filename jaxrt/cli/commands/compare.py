"""`jaxrt compare`: checks a plan's outputs, and finds where they first go wrong."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxrt.cli.io.outputs import Named, named
from jaxrt.cli.plans import faults
from jaxrt.cli.plans.chunks import stream_in_chunks
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.inputs import picked, read_arrays, read_inputs, sample_inputs
from jaxrt.cli.plans.nodes import against_onnxruntime
from jaxrt.cli.plans.options import SampleRate, SizeFlags, Source, parse_sizes
from jaxrt.cli.plans.peer import import_onnxruntime
from jaxrt.cli.plans.sources import check_sizes_apply
from jaxrt.cli.plans.subject import Subject, arguments_for, open_subject
from jaxrt.errors import Error, InputError
from jaxrt.graph.precision import full_precision
from jaxrt.runtime import PulsedPlan

_PULSES = 32


@takes_model
@full_precision()
def compare(
    flags: ModelFlags,
    source: Source,
    files: Annotated[
        list[Path] | None, Argument(help="Inputs. Default: those in --reference, or seeded ones at --size.")
    ] = None,
    reference: Annotated[Path | None, Option(help="An .npz or .npy file of the right outputs.")] = None,
    device: Annotated[str | None, Option(help="Another device to compare with.")] = None,
    pulse: Annotated[
        bool, Option("--pulse", help="Compare the stream with the whole-sequence call.")
    ] = False,
    onnxruntime: Annotated[
        bool, Option("--onnxruntime", help="Compare an ONNX file with ONNX Runtime, node by node.")
    ] = False,
    size: SizeFlags = None,
    tolerance: Annotated[float, Option(min=0, help="Both absolute and relative.")] = 1e-4,
    sample_rate: SampleRate = None,
) -> None:
    """Check that outputs are finite, and agree with a reference, a device, the stream or ONNX Runtime."""
    if files or reference:
        check_sizes_apply(source, size)
    if onnxruntime:
        import_onnxruntime()
    sizes, expected = parse_sizes(size), read_arrays(reference) if reference else {}
    opened = functools.partial(open_subject, source, flags, sizes=sizes, trained=bool(reference))
    subject, pulse = opened(), pulse or bool(flags.stream)
    plan, other = subject.plan, opened(device).plan if device else None
    if pulse and isinstance(plan, PulsedPlan):
        raise InputError(
            "an exported stream has no whole-sequence call. Compare the config that it came from."
        )
    pulsed = subject.pulsed() if pulse or isinstance(plan, PulsedPlan) else None
    if files:
        arrays = read_inputs(subject, files, sample_rate)
    elif reference:
        if missing := [name for name in subject.names if name not in expected]:
            raise InputError(f"{reference} lacks the inputs {missing}. Add them, or pass their files.")
        arrays = [expected.pop(name) for name in subject.names]
    else:
        arrays = sample_inputs(plan, (_long_enough(subject, pulsed) if pulsed else {}) | sizes)

    arguments = arguments_for(plan, arrays)
    outputs = named(plan.run(*arguments), subject.outputs)
    problems = list(_not_finite(subject, arrays, outputs))
    if reference:
        if (wanted := picked(expected, list(outputs))) is None:
            raise InputError(f"{reference} has {list(expected)}, but the outputs are {list(outputs)}.")
        problems += faults.differences(
            str(reference), outputs, dict(zip(outputs, wanted, strict=True)), tolerance
        )
    if other and (
        found := faults.differences(
            str(device), outputs, named(other.run(*arguments), subject.outputs), tolerance
        )
    ):
        problems += found
        if not subject.is_exported:
            problems.append(faults.first_difference(plan, other, arguments, tolerance))
    if pulse and pulsed:
        step = pulsed.schedule.pulse
        streamed = stream_in_chunks(pulsed, arrays, [step, 1, 0, 5 * step + 1], subject.outputs)
        problems += faults.differences("the stream", outputs, streamed.outputs, tolerance)
    if onnxruntime:
        problems += against_onnxruntime(subject, arrays, tolerance)
    if problems:
        raise Error("\n".join(problems))
    print("the outputs are finite" + (" and agree" if reference or device or pulse or onnxruntime else ""))


def _long_enough(subject: Subject, pulsed: PulsedPlan) -> dict[str, int]:
    """A length at which a stream has run well past its delay, as far as its capacity and buckets allow."""
    schedule, symbol = pulsed.schedule, pulsed.symbol
    delay = max((-(timing.offset // timing.rate) for timing in schedule.outputs if timing), default=0)
    length = max(subject.plan.example_sizes[symbol], (_PULSES + delay) * schedule.pulse)
    buckets = subject.config.plan.buckets.get(symbol) if subject.config else None
    return {symbol: min(length, schedule.limit, max(buckets or [length]))}


def _not_finite(subject: Subject, arrays: list[Any], outputs: Named) -> Iterator[str]:
    plan = subject.plan
    if spoiled := [name for name, array in outputs.items() if not faults.is_finite(array)]:
        yield f"NaN or infinity in {', '.join(spoiled)}"
        for kind, given in (
            ("input", dict(zip(subject.names, arrays, strict=True))),
            ("weight", plan.weights),
        ):
            if names := [name for name, array in given.items() if not faults.is_finite(array)]:
                yield f"the {kind} {names[0]} is not finite"
        if not subject.is_exported:
            yield faults.first_not_finite(plan, arguments_for(plan, arrays))
