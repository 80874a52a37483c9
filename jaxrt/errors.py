"""The exceptions that jaxrt raises, and what their messages are made with."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

_DEPENDENCIES = (
    *("jax", "jaxlib", "ml_dtypes", "filelock", "flax", "orbax", "optax"),
    *("pydantic", "yaml", "rich", "scipy", "soundfile", "typer"),
)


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


class OutOfMemoryError(Error, MemoryError):
    """Work that memory cannot hold was refused before it began."""

    def __str__(self) -> str:
        return (
            f"out of memory: {super().__str__()}. Nothing has changed. "
            "Use smaller inputs, fewer lanes or a smaller capacity."
        )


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


@contextlib.contextmanager
def explaining_flax() -> Iterator[None]:
    """Says which versions go together, if the block fails while it imports Flax.

    Flax uses JAX's internals, and its metadata admits releases of JAX that have changed them.
    """
    try:
        yield
    except Exception as error:
        import traceback

        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        importing = {
            frame.f_globals.get("__package__") for frame in frames if frame.f_code.co_name == "<module>"
        }
        if not importing & {"flax", "flax.nnx", "flax.linen"}:
            raise
        from importlib.metadata import version

        raise Error(
            f"Flax {version('flax')} does not import with JAX {version('jax')} ({error}). "
            "Flax 0.12.8 goes with JAX 0.10.2, and Flax 0.12.12 with JAX 0.11.2 to 0.12.1. "
            "For the newest such pair, run: pip install --upgrade 'flax<=0.12.12' 'jax<=0.12.1'"
        ) from error


@contextlib.contextmanager
def explaining_absence(purpose: str) -> Iterator[None]:
    """Says what to install, if the block imports a dependency that `pip install --no-deps` left out."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _DEPENDENCIES:
            raise
        raise Error(
            f"{purpose} needs JAX and jaxrt's other dependencies, and `{package}` is not installed. "
            "Install jaxrt again without --no-deps. `jaxrt.native`, which runs bundles, needs NumPy alone."
        ) from error


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that suggests the closest of `names`, or `""` if none is close."""
    import difflib  # Not at the top, since `jaxrt.native` would wait for it.

    close = difflib.get_close_matches(name, list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def printable(text: str) -> str:
    """Text from a file, with every character that could drive a terminal spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
