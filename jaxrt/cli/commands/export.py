"""`jaxrt export`: a plan that runs without its source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxrt.cli.io.terminal import readable_size
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.options import Device, SampleRate, Unexported, largest, parse_size_sets
from jaxrt.cli.plans.subject import open_subject
from jaxrt.errors import Error
from jaxrt.runtime import PulsedPlan


@takes_model
def export(
    flags: ModelFlags,
    source: Unexported,
    target: Annotated[Path, Argument(help="The folder to write.")],
    pulse: Annotated[
        bool | None, Option("--pulse/--whole", help="Export the stream. Default: if the config has one.")
    ] = None,
    size: Annotated[
        list[str] | None, Option(help="Fix, list or bound a symbol: B=1, T=32,128 or T=1..512.")
    ] = None,
    sample_rate: SampleRate = None,
    device: Device = None,
) -> None:
    """Write a plan as StableHLO for CPU, CUDA and TPU, with its weights."""
    sizes: dict[str, Sequence[int]] = parse_size_sets(size)
    flags.check_whole(pulse)
    subject = open_subject(source, flags, device, sizes=largest(sizes), sample_rate=sample_rate)
    if pulse is None:
        pulse = bool(subject.config and subject.config.stream)
    plan = subject.pulsed() if pulse else subject.plan
    if isinstance(plan, PulsedPlan):
        if plan.symbol in sizes:
            raise Error(f"a stream takes any {plan.symbol}. Leave it out of --size, or pass --whole.")
        sizes = {symbol: [n] for symbol, n in plan.example_sizes.items() if symbol != plan.symbol} | sizes
    try:
        plan.export(target, subject.metadata, **sizes)
    except Error as error:
        if "export(path" not in str(error):
            raise
        raise Error(f"{error}\nHere, that is --size, as in --size T=32,128 or --size T=2..512.") from None
    at = "".join(
        f", {symbol}={f'{given[0]}..{given[-1]}' if isinstance(given, range) else ','.join(map(str, given))}"
        for symbol, given in sizes.items()
    )
    written = readable_size(sum(file.stat().st_size for file in target.iterdir()))
    print(f"exported a {'stream' if pulse else 'plan'} of {plan.signature}{at} to {target}: {written}")
