"""The files of the SDK, and how they replace those of an earlier one."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from jaxrt.errors import InputError
from jaxrt.native.library import FOLDER

LIBRARIES = ("lib/libjaxrt.a", "lib/libjaxrt.so")
_MANIFEST = ".jaxrt-sdk.json"


def sdk_files() -> dict[str, bytes]:
    """Each file by its path in the SDK. The libraries are there if they were built."""
    root = FOLDER.parent / "csrc"
    sources = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
    paths = {name: path for name, path in sources.items() if not name.startswith("xla/")}
    paths |= {name: path for name in LIBRARIES if (path := FOLDER.parent / name).exists()}
    paths["README.md"] = Path(__file__).with_suffix(".md")
    return {name: path.read_bytes() for name, path in paths.items()}


def write_sdk(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces or removes only files that an earlier SDK wrote and nobody has changed since."""
    earlier, digests = _earlier(folder), {name: _digest(data) for name, data in files.items()}
    for name in earlier | digests:
        path, known = folder / name, (earlier.get(name), digests.get(name))
        if os.path.lexists(path) and not (path.is_file() and _digest(path.read_bytes()) in known):
            raise InputError(
                f"{path} is not as `jaxrt sdk` wrote it, and would be lost. Move it, or name another folder."
            )
    if not earlier:  # So that a first attempt that fails can be run again.
        _replace(folder / _MANIFEST, b"{}")
    for name in earlier.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, data in files.items():
        _replace(folder / name, data)
    _replace(folder / _MANIFEST, json.dumps(digests, indent=1).encode())


def _earlier(folder: Path) -> dict[str, str]:
    """The digest of each file of the SDK that is there."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return {}
    try:
        digests = json.loads((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        digests = None
    if not isinstance(digests, dict) or any(n.startswith("/") or ".." in n.split("/") for n in digests):
        raise InputError(f"{folder} exists, and is not a jaxrt SDK. Name a new or an empty folder.")
    return digests


def _replace(path: Path, data: bytes) -> None:
    """A running program may have the shared library mapped, so no file is written in place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".jaxrt-{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
