"""The arguments and options that several commands take."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from typer import Argument, Option

from jaxrt.errors import InputError

_MODELS = "An ONNX file, a GGUF file, a model folder, a hub id, a YAML config"
Source = Annotated[str, Argument(metavar="MODEL", help=f"{_MODELS}, a run folder or an exported plan.")]
Runnable = Annotated[
    str, Argument(metavar="MODEL", help=f"{_MODELS}, a run folder, an exported plan or a bundle.")
]
Unexported = Annotated[str, Argument(metavar="MODEL", help=f"{_MODELS} or a run folder.")]
Device = Annotated[str | None, Option(help="cpu, gpu, tpu or gpu:1, in place of the config's.")]
SizeFlags = Annotated[
    list[str] | None, Option("--size", help="The size of a symbol, as T=128. May be repeated.")
]
SampleRate = Annotated[
    int | None, Option(min=1, help="The frames a second that the model takes, in place of the config's.")
]


def parse_size_sets(options: Sequence[str] | None) -> dict[str, Sequence[int]]:
    """Reads `T=128`, `T=32,128` and `T=1..512`, which includes both ends."""
    sets: dict[str, Sequence[int]] = {}
    for option in options or ():
        symbol, _, text = option.partition("=")
        low, dots, high = text.partition("..")
        try:
            sizes = range(int(low), int(high) + 1) if dots else [int(size) for size in text.split(",")]
        except ValueError:
            sizes = []
        if not sizes:
            raise InputError(f"cannot read --size {option}. Write one symbol in each --size, as T=128.")
        if sets.setdefault(symbol.strip(), sizes) != sizes:
            raise InputError(f"--size gives {symbol} twice. Keep one.")
    return sets


def largest(sets: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """A size of each symbol to try the model at."""
    return {symbol: sizes[-1] if isinstance(sizes, range) else max(sizes) for symbol, sizes in sets.items()}


def parse_sizes(options: Sequence[str] | None) -> dict[str, int]:
    """Reads `T=128`."""
    sets = parse_size_sets(options)
    if several := [symbol for symbol, sizes in sets.items() if len(sizes) > 1]:
        raise InputError(f"this command takes one size for {several[0]}, as in --size {several[0]}=128.")
    return {symbol: sizes[0] for symbol, sizes in sets.items()}
