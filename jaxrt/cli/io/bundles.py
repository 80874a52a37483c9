"""Tells a bundle, and a state as bytes, from other files."""

import os
from pathlib import Path

from jaxrt.errors import InputError


def is_bundle(path: str | Path) -> bool:
    """One that is cut within its first bytes is known by its suffix."""
    head = _head(path)
    return (
        head is not None
        and b"JAXRTBDL".startswith(head)
        and (len(head) == 8 or Path(path).suffix == ".jaxrt")
    )


def is_state(path: str | Path) -> bool:
    return _head(path) == b"JAXRTSTA"


def refuse_bundle(path: str | Path, instead: str) -> None:
    if is_bundle(path):
        raise InputError(
            f"{path} is a bundle, which only `run`, `stream` and `inspect` take. Give {instead}."
        )


def _head(path: str | Path) -> bytes | None:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        return file.read(8)
