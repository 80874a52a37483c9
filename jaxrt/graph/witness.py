"""Watches a symbolic trace for the decisions that it makes in silence.

JAX refuses `T > 200` when `T` is symbolic, but answers `T == 1` and `T % 2 == 0` with a plain False.
"""

import contextlib
import cProfile
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxrt.graph.source import is_users

_TESTS = ("__eq__", "__hash__", "__bool__")


@contextlib.contextmanager
def size_decisions() -> Iterator[list[str]]:
    """Lists each line of the user's, in this thread, that tests a symbolic size and may be told wrong."""
    lines: list[str] = []

    def watch(frame: Any, event: str, _: Any) -> None:
        if event != "call" or frame.f_code.co_name not in _TESTS or not frame.f_code.co_argcount:
            return
        size, *others = (
            frame.f_locals[name] for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]
        )
        caller = frame.f_back
        if caller is not None and caller.f_code.co_name == "__ne__":
            caller = caller.f_back
        asked = (
            caller is not None and is_users(caller.f_code.co_filename) and jax.export.is_symbolic_dim(size)
        )
        if asked and not (others and _is_settled(size, others[0])):
            lines.append(f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")

    previous: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield lines
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if isinstance(previous, cProfile.Profile):
            previous.enable()


def _is_settled(size: Any, other: Any) -> bool:
    """Whether `size == other` has the same answer at every size."""
    if not (jax.export.is_symbolic_dim(other) or hasattr(other, "__index__") or isinstance(other, float)):
        return True
    try:
        return bool(size == other or size > other or size < other)
    except Exception:
        return False
