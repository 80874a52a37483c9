"""Where a checkpoint's files may lie."""

import os
from pathlib import Path
from typing import Any

from jaxrt.errors import CheckpointError

PathLike = str | os.PathLike[str]


def is_remote(path: Any) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> Any:
    """An absolute `Path`, or an `epath.Path` for an address such as `gs://bucket/run`."""
    text = os.fsdecode(path).removeprefix("file://")
    if not text:
        raise CheckpointError("the path is empty")
    if is_remote(text):
        from etils import epath

        return epath.Path(text)
    return Path(text).expanduser().absolute()


def inside(folder: Any, name: str) -> Any:
    """The path of a file that a checkpoint names, which must lie in the checkpoint's own folder."""
    if (
        not isinstance(name, str)
        or name.startswith(("/", "\\"))
        or ".." in name.replace("\\", "/").split("/")
    ):
        raise CheckpointError(f"it names the path {name!r}, which is outside its folder")
    path = folder / name
    if not is_remote(folder):
        home, target = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
        if not target.is_relative_to(home) and not _is_hub_blob(home, target):
            raise CheckpointError(
                f"{name!r} is a link to {target}, which is outside its folder. "
                "Copy that file into the folder, or open it by its own path."
            )
    return path


def _is_hub_blob(folder: Path, target: Path) -> bool:
    """A hub cache links `repository/snapshots/revision/name` to its own or the cache's `blobs`."""
    return any(
        target.is_relative_to(owner / "blobs")
        for parent in folder.parents
        if parent.name == "snapshots"
        for owner in (parent.parent, parent.parent.parent)
    )
