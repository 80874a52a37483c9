"""What `jaxrt inspect` shows of a bundle."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrt import native
from jaxrt.cli.io.terminal import readable_size
from jaxrt.errors import CheckpointError


def bundle_summary(path: str) -> dict[str, Any]:
    """Opening compares the checksum of the index, and this that of the weights too."""
    bundle = native.load(path)
    try:
        bundle.verify()
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    variants = [
        {"sizes": sizes, "inputs": _ports(bundle.inputs(index)), "outputs": _ports(bundle.outputs(index))}
        for index, sizes in enumerate(bundle.sizes)
    ]
    return {
        "source": path,
        "format": "bundle",
        "bytes": os.path.getsize(path),
        "signature": bundle.signature,
        "symbol": bundle.symbol,
        "pulse": bundle.pulse,
        "variants": variants,
        "metadata": bundle.metadata,
    }


def bundle_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """All but the metadata."""
    pulse = summary["pulse"]
    yield (
        f"{summary['source']}: bundle, a {'stream' if pulse else 'plan'} of {summary['signature']}, "
        + (f"at a pulse of {summary['symbol']}={pulse}, " if pulse else "")
        + f"{readable_size(summary['bytes'])}, checksums verified"
    )
    for variant in summary["variants"]:
        sizes = ", ".join(f"{symbol}={size}" for symbol, size in variant["sizes"].items())
        yield ""
        yield ("one pulse" if pulse else "one turn") + (f" at {sizes}" if sizes else "")
        ports = [*variant["inputs"], *variant["outputs"]]
        width = max((len(port["name"]) for port in ports), default=0)
        for port in ports:
            time = "" if port["time_axis"] is None else f", time on axis {port['time_axis']}"
            delay = f", delay {port['delay']} frames" if port["delay"] else ""
            yield f"  {port['name']:{width}}  {port['dtype']}{port['shape']}{time}{delay}"


def _ports(ports: tuple[native.Port, ...]) -> list[dict[str, Any]]:
    return [vars(port) | {"dtype": port.dtype.name, "shape": list(port.shape)} for port in ports]
