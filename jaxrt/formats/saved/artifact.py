"""An exported plan on disk: a folder of StableHLO modules, safetensors and one JSON manifest."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrt.errors import CheckpointError
from jaxrt.formats.io.atomic import current, replacing_folder
from jaxrt.formats.io.bulk import read_each
from jaxrt.formats.io.limits import blame
from jaxrt.formats.io.paths import PathLike, local
from jaxrt.formats.read import open_checkpoint
from jaxrt.formats.write import write_checkpoint
from jaxrt.tensor import RawTensor

VERSION = 3
_KIND, _MANIFEST = "jaxrt-plan", "plan.json"
_WEIGHTS, _STATE = "model.safetensors", "state.safetensors"


@dataclass(frozen=True)
class Artifact:
    """`facts` is JSON, and `modules` maps a file's name to its StableHLO. Keys are their uint32 data."""

    facts: Mapping[str, Any]
    modules: Mapping[str, bytes]
    weights: Mapping[str, Any]
    state: Mapping[str, Any]
    version: int = 1
    """The oldest format that can hold it.

    Version 2 added named tuples among the inputs. Version 3 added a stream's laps, and its step for
    inputs without a time axis.
    """


def is_artifact(path: PathLike) -> bool:
    return bool((current(local(path, "a config or an exported plan")) / _MANIFEST).is_file())


def write_artifact(path: PathLike, artifact: Artifact) -> None:
    """Writes the folder whole, or leaves what was there. It replaces only another artifact."""
    with blame(os.fspath(path), "write"):
        target = local(path, "an exported plan").absolute()
        if target.exists() and not (target.is_dir() and _holds_only_an_artifact(target)):
            raise CheckpointError("something other than an exported plan is there. Choose another path.")
        with replacing_folder(target) as folder:
            folder.mkdir()
            for name, arrays in ((_WEIGHTS, artifact.weights), (_STATE, artifact.state)):
                tensors = {leaf: RawTensor.from_array(leaf, array) for leaf, array in arrays.items()}
                write_checkpoint(folder / name, tensors, framework="flax")
            for name, module in artifact.modules.items():
                (folder / name).write_bytes(module)
            files = {name: _file_digest(folder / name) for name in (_WEIGHTS, _STATE, *artifact.modules)}
            body = {"format": _KIND, "version": artifact.version, "files": files, "plan": artifact.facts}
            (folder / _MANIFEST).write_text(json.dumps({**body, "sha256": _digest(body)}) + "\n", "utf-8")


def read_artifact(path: PathLike) -> Artifact:
    """Reads an artifact, after checking that every byte of it is as it was written."""
    with blame(os.fspath(path)):
        folder = current(local(path, "an exported plan").absolute())
        if not (folder / _MANIFEST).is_file():
            raise CheckpointError(f"it has no {_MANIFEST}, so it is not a folder that plan.export wrote.")
        body = json.loads((folder / _MANIFEST).read_bytes())
        if body["format"] != _KIND:
            raise CheckpointError(f"its {_MANIFEST} is not that of an exported plan.")
        if body["version"] > VERSION:
            raise CheckpointError(
                f"it has format version {body['version']}, and this jaxrt reads up to {VERSION}. "
                "Upgrade jaxrt."
            )
        if body.pop("sha256") != _digest(body):
            raise _altered(_MANIFEST)
        for name, digest in body["files"].items():
            if (
                Path(name).name != name
                or not (folder / name).is_file()
                or _file_digest(folder / name) != digest
            ):
                raise _altered(name)
        modules = {name: (folder / name).read_bytes() for name in body["files"].keys() - {_WEIGHTS, _STATE}}
        weights, state = _arrays(folder / _WEIGHTS), _arrays(folder / _STATE)
        return Artifact(body["plan"], modules, weights, state, body["version"])


def _holds_only_an_artifact(folder: Path) -> bool:
    names = {entry.name for entry in folder.iterdir() if entry.suffix != ".stablehlo"}
    return not any(folder.iterdir()) or (_MANIFEST in names and names <= {_MANIFEST, _WEIGHTS, _STATE})


def _arrays(path: Path) -> dict[str, Any]:
    with open_checkpoint(path) as checkpoint:
        return dict(zip(checkpoint, read_each(checkpoint.values()), strict=True))


def _altered(name: str) -> CheckpointError:
    return CheckpointError(f"{name} is missing, cut short or edited. Copy the plan again, or export it anew.")


def _digest(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
