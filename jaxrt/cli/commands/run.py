"""`jaxrt run`: turns of a plan, on arrays or text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from jaxrt.cli.io.bundles import is_bundle, is_state
from jaxrt.cli.io.outputs import Named, check_target, joined, named, summary, write_arrays
from jaxrt.cli.io.texts import read_prompts
from jaxrt.cli.plans.bundled import Bundled, check_state_target, write_state
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.inputs import read_inputs, sample_inputs, text_inputs
from jaxrt.cli.plans.options import Device, Runnable, SampleRate, SizeFlags, parse_sizes
from jaxrt.cli.plans.sources import check_sizes_apply
from jaxrt.cli.plans.subject import arguments_for, open_subject
from jaxrt.errors import InputError
from jaxrt.pulse.pulsed import Timing
from jaxrt.runtime import Plan, PulsedPlan


@takes_model
def run(
    flags: ModelFlags,
    source: Runnable,
    files: Annotated[
        list[Path] | None,
        Argument(help="A .npy file for each input, one .npz or audio file, or a .txt file of turns."),
    ] = None,
    text: Annotated[list[str] | None, Option(help="A text to run as one turn. May be repeated.")] = None,
    sample: Annotated[bool, Option("--sample", help="Run on seeded inputs, at --size.")] = False,
    size: SizeFlags = None,
    rows: Annotated[
        bool, Option("--rows", help="Run a turn for each row of the arrays' first axis.")
    ] = False,
    pulse: Annotated[bool, Option("--pulse", help="Run the stream, with each turn as a push.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the outputs as .npy or .npz.")
    ] = None,
    save_state: Annotated[
        str | None, Option(help="Save the session in this folder; a bundle's, in a file.")
    ] = None,
    resume: Annotated[str | None, Option(help="Start from the session in this folder or file.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub id, a folder or `bytes`, for text.")] = None,
    sample_rate: SampleRate = None,
    device: Device = None,
) -> None:
    """Run a plan on arrays or text. Its state carries over from turn to turn."""
    check_target(output, ".npy", ".npz")
    if sum(map(bool, (files, text, sample))) > 1:
        raise InputError("give files, --text or --sample, and only one of them.")
    if files and [file.suffix.lower() for file in files] == [".txt"]:
        text, files = read_prompts(files[0]), []
    if rows and not files:
        raise InputError("--rows goes with files of arrays.")
    if not sample:
        check_sizes_apply(source, size)
    sizes, pulse = parse_sizes(size), pulse or bool(flags.stream)
    subject = (
        Bundled(source, flags, device, pulse)
        if is_bundle(source)
        else open_subject(source, flags, device, sizes=sizes)
    )
    plan = subject if isinstance(subject, Bundled) else subject.pulsed() if pulse else subject.plan
    if save_state and isinstance(plan, Bundled):
        check_state_target(save_state)
    if text:
        turns = text_inputs(subject, text, tokenizer)
    else:
        arrays = sample_inputs(plan, sizes) if sample else read_inputs(subject, files or [], sample_rate)
        turns = _rows(arrays) if rows else [arrays]

    session, timings, results = _session(plan, resume), _timings(plan), []
    call, turn = session.run if timings is None else session.push, getattr(session, "turns", 0)
    for inputs in turns:
        outputs = call(
            *(plan.arguments(inputs) if isinstance(plan, Bundled) else arguments_for(plan, inputs))
        )
        turn = getattr(session, "turns", turn + 1)
        results.append(_shown(f"turn {turn}", named(outputs, subject.outputs)))
    if timings is not None and not save_state:
        results.append(_shown("flush", named(session.flush(), subject.outputs)))
    # The state is saved last, so a command that failed can be run again as it was.
    if output:
        write_arrays(output, _gathered(results, rows) if timings is None else joined(timings, results))
    if save_state:
        if isinstance(plan, Bundled):
            write_state(save_state, session)
        else:
            session.freeze().save(save_state)
        print(f"saved the state after turn {turn} in {save_state}")


def _session(plan: Plan | Bundled, resume: str | None) -> Any:
    if isinstance(plan, Bundled):
        return plan.session(resume or None)
    if resume and is_state(resume):
        return plan.from_bytes(Path(resume).read_bytes())
    return plan.restore(resume) if resume else plan.session()


def _timings(plan: Plan | Bundled) -> Sequence[Timing | None] | None:
    """Those of a stream's outputs, or `None` if it takes turns."""
    return plan.schedule.outputs if isinstance(plan, PulsedPlan | Bundled) and plan.schedule.pulse else None


def _rows(arrays: list[Any]) -> list[Any]:
    counts = {array.shape[0] if array.ndim else 0 for array in arrays}
    if len(counts) != 1 or not min(counts):
        shapes = [array.shape for array in arrays]
        raise InputError(f"with --rows, the arrays need the same first axis, but their shapes are {shapes}.")
    return list(zip(*arrays, strict=True))


def _shown(label: str, arrays: Named) -> Named:
    for name, array in arrays.items():
        print(f"{label}  {summary(name, array)}")
    return arrays


def _gathered(results: list[Named], stacked: bool) -> Named:
    """Rows give each output a first axis of turns. Texts differ in length, so their turns are numbered."""
    if stacked:
        return {name: np.stack([result[name] for result in results]) for name in results[0]}
    if len(results) == 1:
        return results[0]
    return {f"{turn}.{name}": x for turn, result in enumerate(results) for name, x in result.items()}
