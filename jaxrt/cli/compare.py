"""`jaxrt compare`: checks a plan's outputs, and finds where they first go wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from jaxrt.cli.arrays import named, read_arrays, read_inputs, sample_inputs
from jaxrt.cli.build import Sizes, Source, Subject, open_subject
from jaxrt.cli.stream import run_stream
from jaxrt.errors import Error, InputError
from jaxrt.graph.describe import OperationDescription
from jaxrt.runtime import PulsedPlan
from jaxrt.runtime.placement import to_host

# These bring in an infinity that the model spelled out, as in a mask.
_CARRIERS = {"broadcast_in_dim", "convert_element_type", "max", "min", "pad", "select_n"}


def compare(
    source: Source,
    files: Annotated[
        list[Path] | None, Argument(help="Inputs. Default: those in --reference, or seeded ones at --size.")
    ] = None,
    reference: Annotated[Path | None, Option(help="An .npz file of the right outputs.")] = None,
    device: Annotated[str | None, Option(help="Another device to compare with.")] = None,
    pulse: Annotated[
        bool, Option("--pulse", help="Compare the stream with the whole-sequence call.")
    ] = False,
    size: Sizes = None,
    tolerance: Annotated[float, Option(min=0, help="Both absolute and relative.")] = 1e-4,
) -> None:
    """Check outputs for NaN and infinity, and against a reference, another device or the stream."""
    subject, expected = open_subject(source), read_arrays(reference) if reference else {}
    if isinstance(subject.plan, PulsedPlan):
        raise InputError("this is an exported stream. Compare the config that it came from.")
    if files or reference:
        arrays = read_inputs(subject, files or ([reference] if reference else []))
    else:
        arrays = sample_inputs(subject, subject.sizes(size))
    arguments = subject.arguments(arrays)
    outputs, problems = named(subject.plan.run(*arguments)), []
    if not all(np.isfinite(_wide(array)).all() for array in outputs.values()):
        problems.append(f"the outputs are not finite: {_first_not_finite(subject, arguments)}")
    if reference:
        wanted = {name: array for name, array in expected.items() if name not in subject.names}
        if len(wanted) == len(outputs) == 1:
            wanted = dict(zip(outputs, wanted.values(), strict=True))
        if missing := [name for name in outputs if name not in wanted]:
            raise InputError(f"{reference} has {list(expected)}, and lacks the outputs {missing}.")
        problems += _differences(str(reference), outputs, wanted, tolerance)
    if device:
        other = open_subject(source, device)
        if found := _differences(device, named(other.plan.run(*arguments)), outputs, tolerance):
            problems += [*found, _first_difference(subject, other, arguments, tolerance)]
    if pulse:
        pulsed = subject.pulsed()
        step = pulsed._streams.example.schedule.pulse
        streamed, _ = run_stream(subject, pulsed, arrays, [step, 1, 0, 5 * step + 1])
        problems += _differences("the stream", streamed, outputs, tolerance)
    if problems:
        raise Error("\n".join(problems))
    print("the outputs are finite" + (" and agree" if reference or device or pulse else ""))


def _differences(other: str, got: Mapping[str, Any], want: Mapping[str, Any], tolerance: float) -> list[str]:
    problems = []
    for name, array in got.items():
        if array.shape != want[name].shape:
            problems.append(f"against {other}, {name} has shape {array.shape} and not {want[name].shape}")
            continue
        with np.errstate(invalid="ignore"):
            largest = np.abs(_wide(array) - _wide(want[name])).max(initial=0)
        line = f"against {other}, {name} differs by at most {largest:.3g}"
        if _close(array, want[name], tolerance):
            print(line)
        else:
            problems.append(f"{line}, which is over the tolerance of {tolerance:g}")
    return problems


def _first_not_finite(subject: Subject, arguments: Any) -> str:
    infinite: set[int] = set()
    for operation, outputs in subject.plan.session().walk(*arguments):
        values = [_wide(to_host(output)) for output in outputs]
        if any(np.isnan(value).any() for value in values):
            return f"the first NaN comes from {_place(operation)}"
        if any(np.isinf(value).any() for value in values):
            inherited = any(tensor.id in infinite for tensor in operation.inputs)
            if not inherited and operation.primitive not in _CARRIERS:
                return f"the first infinity comes from {_place(operation)}"
            infinite.update(tensor.id for tensor in operation.outputs)
    return "no operation of a walk makes them so; they come from a constant, an input or a lossy mode"


def _first_difference(subject: Subject, other: Subject, arguments: Any, tolerance: float) -> str:
    walks = (side.plan.session().walk(*arguments) for side in (subject, other))
    for (operation, ours), (_, theirs) in zip(*walks, strict=True):
        if not all(_close(to_host(a), to_host(b), tolerance) for a, b in zip(ours, theirs, strict=True)):
            return f"the first operation that differs is {_place(operation)}"
    return "walks on the two devices agree, so the difference comes from how the plan is compiled"


def _place(operation: OperationDescription) -> str:
    return (
        f"`{operation.name}` in {operation.layer or 'the model'}, at {operation.source or 'an unknown line'}"
    )


def _close(got: Any, want: Any, tolerance: float) -> bool:
    return bool(np.allclose(_wide(got), _wide(want), rtol=tolerance, atol=tolerance, equal_nan=True))


def _wide(array: Any) -> Any:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)
