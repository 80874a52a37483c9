"""Tells the user's code from a library's, and finds the line of it that an operation came from."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import jax
from jax.extend import source_info_util

from jaxrt.graph.ir import Operation

_PACKAGE = Path(__file__).parent.parent
_SITE = Path(jax.__file__).parent.parent
_FLAX = f"{_SITE / 'flax'}{os.sep}"
LIBRARIES = ("jaxrt", "jax", "jaxlib", "flax", "optax", "numpy", "ml_dtypes", "einops")
"""What models are built on."""
_TOOLKITS = [_SITE / name for name in ("equinox", "haiku", "keras", "chex", "jaxtyping")]
"""A plan treats their code as the model's, but its lines are none that the user wrote."""


@functools.lru_cache(4096)
def author(module: str | None) -> Literal["python", "library", "user"]:
    """Whose code a module holds. The reference models count as the user's."""
    package, *inner = str(module).split(".")
    if package in LIBRARIES:
        return "user" if (package, inner[:1]) == ("jaxrt", ["models"]) else "library"
    return "python" if package in sys.stdlib_module_names and package != "__main__" else "user"


def source(operation: Operation) -> str:
    """Its label, or the nearest frame of the user's, as `encoder.py:41 (Encoder.__call__)`, or else `""`."""
    if label := label_of(operation):
        return str(label)
    for frame in user_frames(operation):
        if not any(map(Path(frame.file_name).is_relative_to, _TOOLKITS)):
            return f"{os.path.basename(frame.file_name)}:{frame.line_num} ({frame.function_name})"
    return ""


def user_frames(operation: Operation) -> Iterator[Any]:
    """The frames of the model's own code that led to an operation, the innermost first."""
    return (frame for frame in _frames(operation) if is_users(frame.file_name))


def is_written(operation: Operation) -> bool:
    """Whether an operation comes from the model's code or from Flax, and not from a pass."""
    files = (frame.file_name for frame in _frames(operation))
    return bool(label_of(operation)) or any(is_users(file) or file.startswith(_FLAX) for file in files)


def is_trace(function: str) -> bool:
    """JAX caches the body of a call, so the frames beyond this one may be those of some other caller."""
    return function.startswith("trace_to_jaxpr")


def _frames(operation: Operation) -> Iterator[Any]:
    for place in operation.origin:
        frames = place.traceback.frames if place.traceback else ()
        yield from takewhile(lambda frame: not is_trace(frame.function_name), frames)


class SourceLabel(str):
    """A name on JAX's stack of names that stands for a line of code, in a model that is read from a file."""

    layer: str


def labelled(text: str, layer: str) -> AbstractContextManager[Any]:
    """While it is open, what is traced has `text` for its source, and belongs to `layer`."""
    label = SourceLabel(text)
    label.layer = layer
    return source_info_util.extend_name_stack(label)


def label_of(operation: Operation) -> SourceLabel | None:
    """The innermost label that was open when an operation was traced."""
    names = (scope.name for place in operation.origin for scope in reversed(place.name_stack.stack))
    return next((name for name in names if isinstance(name, SourceLabel)), None)


class _Credit(str):
    """An empty name on JAX's stack of names, which carries an origin to what is traced under it."""

    origin: tuple[Any, ...]


def credited_to(operation: Operation | None) -> AbstractContextManager[Any]:
    """While it is open, what is traced has the origin of `operation`, under any that is open already."""
    credit = _Credit()
    credit.origin = operation.origin if operation else ()
    return source_info_util.extend_name_stack(credit)


def origin_of(equation: Any) -> tuple[Any, ...]:
    """The places that led to an equation of a jaxpr, the innermost first."""
    names = (scope.name for scope in reversed(equation.source_info.name_stack.stack))
    # A rule that runs for an operation may also bind that very operation.
    credited = dict.fromkeys(place for name in names if isinstance(name, _Credit) for place in name.origin)
    return tuple(credited) or (equation.source_info,)


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file holds a model, and is not part of jaxrt or of a library that models are built on."""
    path = Path(file)
    for root, package in ((_PACKAGE, _PACKAGE.parent), (_SITE, _SITE)):
        if path.is_relative_to(root):
            return author(".".join(path.relative_to(package).parts)) != "library"
    return not path.is_relative_to(sysconfig.get_path("stdlib")) and not file.startswith("<frozen")


@functools.cache
def is_project(file: str) -> bool:
    """Whether a file is the user's and was not installed, as a script or a notebook is."""
    return is_users(file) and not any(map(Path(file).is_relative_to, (_PACKAGE, _SITE)))


def is_jax(file: str) -> bool:
    return Path(file).is_relative_to(_SITE / "jax")
