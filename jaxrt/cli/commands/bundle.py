"""`jaxrt bundle`: a plan as one file, which runs without JAX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxrt import native
from jaxrt.cli.io.bundles import is_bundle
from jaxrt.cli.io.terminal import readable_size
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.options import SampleRate, Unexported, largest, parse_size_sets
from jaxrt.cli.plans.subject import open_subject
from jaxrt.errors import Error, InputError
from jaxrt.runtime import PulsedPlan


@takes_model
def bundle(
    flags: ModelFlags,
    source: Unexported,
    target: Annotated[Path, Argument(help="The file to write, such as model.jaxrt.")],
    pulse: Annotated[
        bool | None, Option("--pulse/--whole", help="Bundle the stream. Default: if the config has one.")
    ] = None,
    size: Annotated[list[str] | None, Option(help="The sizes of a symbol: B=1, T=32,128 or B=1..4.")] = None,
    sample_rate: SampleRate = None,
) -> None:
    """Write a plan as one file that runs from C or NumPy, without JAX."""
    if target.exists() and target.stat().st_size and not is_bundle(target):
        raise InputError(f"{target} exists, and is not a bundle. Name another file, such as model.jaxrt.")
    sizes: dict[str, Sequence[int]] = parse_size_sets(size)
    flags.check_whole(pulse)
    subject = open_subject(source, flags, "cpu", sizes=largest(sizes), sample_rate=sample_rate)
    if (config := subject.config) is None:
        raise InputError(f"{source} is an exported plan, whose operations are opaque. Bundle its config.")
    plan = subject.pulsed() if (bool(config.stream) if pulse is None else pulse) else subject.plan
    if is_stream := isinstance(plan, PulsedPlan):
        if subject.symbol in sizes:
            raise InputError(f"a stream takes any {subject.symbol}. Leave it out of --size, or pass --whole.")
        usual = {symbol: n for symbol, n in plan.example_sizes.items() if symbol != subject.symbol}
    else:
        usual = {symbol: n for symbol, n in config.plan.sizes.items() if symbol not in config.plan.buckets}
    try:
        plan.bundle(target, subject.metadata, **({symbol: [n] for symbol, n in usual.items()} | sizes))
    except Error as error:
        if "bundle(path" not in str(error):
            raise
        raise Error(f"{error}\nHere, that is --size, as in --size B=1 or --size T=32,128.") from None
    variants = native.load(target).sizes
    at = "".join(
        f", {symbol}={','.join(dict.fromkeys(str(own[symbol]) for own in variants))}"
        for symbol in variants[0]
    )
    kind, written = "stream" if is_stream else "plan", readable_size(target.stat().st_size)
    print(f"bundled a {kind} of {plan.signature}{at} to {target}: {written}")
