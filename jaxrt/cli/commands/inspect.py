"""`jaxrt inspect`: what a checkpoint or a bundle holds."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxrt.cli.io.bundle_report import bundle_lines, bundle_summary
from jaxrt.cli.io.bundles import is_bundle
from jaxrt.cli.io.terminal import readable_size
from jaxrt.errors import printable

if TYPE_CHECKING:
    from jaxrt.formats import Checkpoint
    from jaxrt.tensor import RawTensor

_VALUE_WIDTH = 100
_NAME_WIDTH = 60
_TREE_DEPTH = 32


def inspect(
    source: Annotated[str, typer.Argument(help="A file, a folder or hf://owner/name.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the metadata in full.")] = False,
) -> None:
    """Show a checkpoint's tensors and metadata, without reading tensor data. Show and verify a bundle."""
    if is_bundle(source):
        summary = bundle_summary(source)
        lines = [*map(printable, bundle_lines(summary)), *_section("metadata", summary["metadata"])]
        print(json.dumps(_strict(summary), indent=2) if as_json else "\n".join(lines))
        return
    from jaxrt.formats import open_checkpoint  # It imports JAX, which a bundle does without.

    with open_checkpoint(source) as checkpoint:
        if as_json:
            print(json.dumps(_strict(_summary(checkpoint)), indent=2))
        else:
            print("\n".join(_report(checkpoint)))


def _summary(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "source": checkpoint.source,
        "format": checkpoint.format,
        "framework": checkpoint.framework,
        "elements": sum(math.prod(raw.shape) for raw in checkpoint.values()),
        "bytes": sum(raw.nbytes for raw in checkpoint.values()),
        "tensors": [
            {"name": name, "shape": raw.shape, "dtype": raw.dtype.value, "bytes": raw.nbytes}
            for name, raw in checkpoint.items()
        ],
        "scalars": checkpoint.scalars,
        "metadata": checkpoint.metadata,
        "skipped": checkpoint.skipped,
        "unread": [name for name in checkpoint.skipped if name in checkpoint.unread],
    }


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _report(checkpoint: Checkpoint) -> Iterator[str]:
    totals = _summary(checkpoint)
    yield (
        f"{printable(checkpoint.source)}: {checkpoint.format}, {len(checkpoint):,} tensors, "
        f"{totals['elements']:,} elements, {readable_size(totals['bytes'])}"
        + (f", and {len(checkpoint.unread):,} unread (see below)" if checkpoint.unread else "")
    )
    rows = list(_branches(_nested(checkpoint), ""))
    cells = [(f"{raw.dtype.value}{list(raw.shape)}" if raw else "") for _, raw in rows]
    names = min(max((len(label) for label, _ in rows), default=0), _NAME_WIDTH)
    types = max(map(len, cells), default=0)
    for (label, raw), cell in zip(rows, cells, strict=True):
        yield f"{label:{names}}  {cell:{types}}  {readable_size(raw.nbytes):>8}" if raw else label
    for section in ("scalars", "metadata"):
        yield from _section(section, totals[section])
    others = [name for name in checkpoint.skipped if name not in checkpoint.unread]
    for title, keys in (("skipped", others), ("unread: these hold tensors, or may", totals["unread"])):
        if keys:
            yield f"\n{title}"
            yield from (printable(f"  {key}: {checkpoint.skipped[key]}") for key in keys)


def _section(title: str, values: Mapping[str, Any]) -> Iterator[str]:
    if values:
        yield f"\n{title}"
        yield from (f"  {printable(key)}: {_short(value)}" for key, value in values.items())


def _nested(tensors: Mapping[str, RawTensor]) -> dict[Any, Any]:
    """Names split at their dots. A node's own tensor is under the key `None`."""
    root: dict[Any, Any] = {}
    for name, raw in tensors.items():
        node = root
        for part in name.split(".", _TREE_DEPTH):
            node = node.setdefault(part, {})
        node[None] = raw
    return root


def _branches(node: dict[Any, Any], indent: str) -> Iterator[tuple[str, RawTensor | None]]:
    labels = sorted(
        (key for key in node if key is not None), key=lambda key: (key.isdigit() and len(key), key)
    )
    for index, label in enumerate(labels, 1):
        child = node[label]
        while len(child) == 1 and None not in child:  # A level with one child shares its line.
            ((part, child),) = child.items()
            label = f"{label}.{part}"
        branch, below = ("└─ ", "   ") if index == len(labels) else ("├─ ", "│  ")
        yield indent + branch + (printable(label) or '""'), child.get(None)
        yield from _branches(child, indent + below)


def _short(value: Any) -> str:
    text = str(value[:_VALUE_WIDTH] if isinstance(value, list) else value)
    if len(text) <= _VALUE_WIDTH:
        return printable(text)
    length = f"{len(value):,} items" if isinstance(value, list | dict) else f"{len(text):,} characters"
    return f"{printable(text[:_VALUE_WIDTH])}... ({length})"
