"""Watches a symbolic trace for the decisions that it makes in silence.

JAX refuses `T > 200` when `T` is symbolic, but answers `T == 1` and `T % 2 == 0` with a plain False. A model
may also notice that a size is symbolic, by its type or by catching that refusal, and then do something else.
"""

import contextlib
import cProfile
import dis
import functools
import os
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxrt.graph.source import is_users

_TESTS = frozenset({"__eq__", "__hash__", "__bool__"})
_COMPARISONS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_ASKS_TYPE = frozenset({"isinstance", "type", "is_symbolic_dim"})
_GIVES_SIZE = frozenset({"shape", "size"})


@dataclass
class Decisions:
    """Lines of the user's, as `model.py:12`."""

    tests: list[str] = field(default_factory=list)
    """Those that test a symbolic size, and may be told wrong."""
    evasions: list[str] = field(default_factory=list)
    """Those that may treat a symbolic size otherwise than a number."""


@contextlib.contextmanager
def size_decisions() -> Iterator[Decisions]:
    """What the block decides, in this thread."""
    found = Decisions()

    def watch(frame: Any, event: str, argument: Any) -> None:
        # This runs twice for each call in JAX, so the common events leave first.
        if event == "call":
            if frame.f_code.co_name in _TESTS and (asked := _question(frame)) and not _is_settled(*asked[1]):
                found.tests.append(asked[0])
        elif event == "return" or (argument is isinstance and event == "c_call"):
            code = frame.f_code
            if event == "return" and code.co_name in _COMPARISONS:
                if argument is None and (asked := _question(frame)):  # It has raised.
                    found.evasions.append(asked[0])
            elif is_users(code.co_filename):
                for line, names in _type_tests(code):
                    if names & _GIVES_SIZE or any(_has_symbol(frame.f_locals.get(name)) for name in names):
                        found.evasions.append(_place(code, line))

    with profiled(watch):
        yield found


@contextlib.contextmanager
def profiled(watch: Callable[[Any, str, Any], None]) -> Iterator[None]:
    """Shows `watch` each call and return of this thread, and then goes back to any profiler that was on."""
    previous: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if isinstance(previous, cProfile.Profile):
            previous.enable()


def _question(frame: Any) -> tuple[str, list[Any]] | None:
    """The user's line that has called this method of a symbolic size, and the method's arguments."""
    code, caller = frame.f_code, frame.f_back
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if caller is not None and caller.f_code.co_name == "__ne__":
        caller = caller.f_back
    if caller is None or not is_users(caller.f_code.co_filename) or not arguments:
        return None
    return (_place(caller.f_code, caller.f_lineno), arguments) if _has_symbol(arguments[0]) else None


def _is_settled(size: Any, *others: Any) -> bool:
    """Whether `size == other` has the same answer at every size."""
    if not others:
        return False
    other = others[0]
    if not (jax.export.is_symbolic_dim(other) or hasattr(other, "__index__") or isinstance(other, float)):
        return True
    try:
        return bool(size == other or size > other or size < other)
    except Exception:
        return False


@functools.lru_cache(4096)
def _type_tests(code: types.CodeType) -> list[tuple[int, frozenset[str]]]:
    """The line of each call that asks for a type, and the names in its lines."""
    if _ASKS_TYPE.isdisjoint(code.co_names):
        return []
    names: dict[int, set[str]] = defaultdict(set)
    calls = set()
    for step in dis.get_instructions(code):
        first, last = step.positions[:2] if step.positions else (None, None)
        if first is not None and last is not None:
            words = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names[first].update(word for word in words if isinstance(word, str))
            calls |= {(first, last)} if step.opname == "CALL" else set()
    return [
        (first, frozenset().union(*(names[line] for line in range(first, last + 1))))
        for first, last in sorted(calls)
        if names[first] & _ASKS_TYPE
    ]


def _has_symbol(value: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, value if type(value) in (tuple, list) else (value,)))


def _place(code: types.CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}"
