"""Finds the line of the user's code that an operation came from."""

import functools
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrt.graph.ir import Operation

_PACKAGE = Path(__file__).parent.parent
_SITE = Path(jax.__file__).parent.parent
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "einops")


def source(operation: Operation) -> str:
    """The nearest frame of the user's, as `encoder.py:41 (Encoder.__call__)`, or `""` if there is none."""
    for frame in user_frames(operation):
        return f"{os.path.basename(frame.file_name)}:{frame.line_num} ({frame.function_name})"
    return ""


def user_frames(operation: Operation) -> Iterator[Any]:
    """The frames of the model's own code that led to an operation, the innermost first."""
    # JAX caches a jitted helper's body, so the frames inside it may lead back to some other caller.
    for place in reversed(operation.origin):
        frames = place.traceback.frames if place.traceback else ()
        inside = []
        for frame in frames:
            if _is_tracer(frame.file_name):
                break
            if is_users(frame.file_name):
                inside.append(frame)
        if inside:
            yield from inside
            return


@functools.cache
def _is_tracer(file: str) -> bool:
    """Whether a file is where jaxrt starts a trace, beyond which frames are not the model's."""
    return Path(file) == _PACKAGE / "graph" / "trace.py"


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file holds a model, and is not part of jaxrt or of a library that models are built on."""
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "models")
    if path.is_relative_to(_SITE):
        return path.relative_to(_SITE).parts[0] not in _LIBRARIES
    return not path.is_relative_to(sysconfig.get_path("stdlib")) and not file.startswith("<frozen")
