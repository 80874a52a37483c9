"""`jaxrt run`: turns of a plan, on arrays or text."""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

from jaxrt.cli.arrays import check_target, named, read_inputs, summary, text_inputs, write_arrays
from jaxrt.cli.build import Device, Source, open_subject
from jaxrt.errors import InputError
from jaxrt.runtime import Stream


def run(
    source: Source,
    files: Annotated[
        list[Path] | None,
        Argument(help="A .npy file for each input, one .npz file, or a .txt file with a turn on each line."),
    ] = None,
    text: Annotated[list[str] | None, Option(help="A text to run as one turn. May be repeated.")] = None,
    turns: Annotated[
        bool, Option("--turns", help="Run a turn for each row of the arrays' first axis.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the outputs as .npy or .npz.")
    ] = None,
    save_state: Annotated[Path | None, Option(help="Save the session in this folder afterwards.")] = None,
    resume: Annotated[Path | None, Option(help="Start from the session in this folder.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub id, a folder or `bytes`, for text.")] = None,
    device: Device = None,
) -> None:
    """Run a plan on arrays or text. Its state carries over from turn to turn."""
    check_target(output, ".npy", ".npz")
    files, texts = files or [], text or []
    if len(files) == 1 and files[0].suffix.lower() == ".txt" and not texts:
        files, texts = [], _lines(files[0])
    if texts and (files or turns):
        raise InputError("give either text or arrays, not both. Each text is a turn already.")
    subject = open_subject(source, device)
    rows = text_inputs(subject, texts, tokenizer) if texts else [read_inputs(subject, files)]
    session: Any = subject.plan.restore(resume) if resume else subject.plan.session()
    results = []
    for row in _rows(rows[0]) if turns else rows:
        arguments = subject.arguments(row)
        outputs = session.push(*arguments) if isinstance(session, Stream) else session.run(*arguments)
        results.append(named(outputs))
        for name, array in results[-1].items():
            print(f"turn {session.turns}  {summary(name, array)}")
    if isinstance(session, Stream) and not save_state:
        owed = {name: array for name, array in named(session.flush()).items() if array.size}
        results += [owed] if owed else []
        for name, array in owed.items():
            print(f"flush   {summary(name, array)}")
    if output:
        write_arrays(output, _gathered(results, stacked=turns and not isinstance(session, Stream)))
    if save_state:
        session.freeze().save(save_state)
        print(f"saved the state after turn {session.turns} in {save_state}")


def _lines(path: Path) -> list[str]:
    try:
        lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not lines:
        raise InputError(f"{path} has no text.")
    return lines


def _rows(arrays: list[Any]) -> list[Any]:
    counts = {array.shape[0] if array.ndim else 0 for array in arrays}
    if len(counts) != 1 or not min(counts):
        shapes = [array.shape for array in arrays]
        raise InputError(f"with --turns, the arrays need the same first axis, but their shapes are {shapes}.")
    return list(zip(*arrays, strict=True))


def _gathered(results: list[dict[str, Any]], *, stacked: bool) -> dict[str, Any]:
    """With `--turns`, each output has a first axis of turns. Other turns may differ, and are numbered."""
    if stacked:
        return dict(jax.tree.map(lambda *rows: np.stack(rows), *results))
    if len(results) == 1:
        return results[0]
    return {f"{name}.{turn}": x for turn, result in enumerate(results) for name, x in result.items()}
