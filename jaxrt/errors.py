"""The exceptions that jaxrt raises, and what their messages are made with."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class Error(Exception):
    """The base of every error that jaxrt raises on purpose."""


class InputError(Error):
    """An input does not fit its plan. The session that refused it is unchanged."""


class PulseError(Error):
    """A model cannot be turned into a stream."""


class CheckpointError(Error):
    """A checkpoint or saved state cannot be read or written, or does not fit.

    `report` says what matched when a checkpoint does not fit a model, and is `None` otherwise.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or raises an error that names the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("sklearn", "scikit-learn")
        raise Error(
            f"{purpose} needs the `{package}` package ({error}). "
            f"Install jaxrt with its `{extra}` extra, or run: pip install {package}"
        ) from error


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that suggests the closest of `names`, or `""` if none is close."""
    close = difflib.get_close_matches(name, list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def printable(text: str) -> str:
    """Text from a file, with every character that could drive a terminal spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
