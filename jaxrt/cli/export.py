"""`jaxrt export`: a plan that runs without its source."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxrt.cli.build import Source, open_subject, parse_sizes
from jaxrt.cli.inspect import readable_size


def export(
    source: Source,
    target: Annotated[Path, Argument(help="The folder to write.")],
    pulse: Annotated[
        bool | None, Option("--pulse/--whole", help="Export the stream. Default: if the config has one.")
    ] = None,
    size: Annotated[
        list[str] | None, Option(help="Fix, list or bound a symbol: B=1, T=32,128 or T=1..512.")
    ] = None,
) -> None:
    """Write a plan as StableHLO for CPU, CUDA and TPU, with its weights."""
    sizes, subject = parse_sizes(size), open_subject(source)
    streams = bool(subject.config and subject.config.stream) if pulse is None else pulse
    (subject.pulsed() if streams else subject.plan).export(target, **sizes)
    written = readable_size(sum(file.stat().st_size for file in target.iterdir()))
    print(f"exported a {'stream' if streams else 'plan'} of {subject.signature} to {target}, {written}")
