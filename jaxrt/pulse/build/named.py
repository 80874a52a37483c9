"""Finds the numbers that a model's code has at hand where it calls NumPy, such as the width of a window.

A matrix that NumPy makes shows its pattern only as far as it is traced. These say how far that must be.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrt.graph.sizes.witness import profiled
from jaxrt.graph.source import is_users

_DEPTH = 3
"""As in `self.config.window`."""


@contextlib.contextmanager
def numbers_beside_numpy() -> Iterator[set[int]]:
    """The whole numbers in the user's functions that call NumPy within the block, without their signs."""
    found: set[int] = set()
    callers = set()

    def watch(frame: Any, event: str, argument: Any) -> None:
        if event == "call" and _is_numpy(frame.f_globals.get("__name__")):
            callers.add(frame.f_back)
        elif event == "c_call" and _is_numpy(getattr(argument, "__module__", None)):
            callers.add(frame)
        elif event == "return" and frame in callers:
            callers.remove(frame)
            found.update(_numbers(frame) if is_users(frame.f_code.co_filename) else ())

    with profiled(watch):
        yield found


def _is_numpy(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "numpy"


def _numbers(frame: Any) -> Iterator[int]:
    """Its literals and variables, and the attributes and items of those that it names."""
    code = frame.f_code
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    things = [*code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
    for _ in range(_DEPTH):
        yield from (abs(int(x)) for x in things if isinstance(x, int | np.integer))
        things = [part for thing in things for part in _parts(thing, names)]


def _parts(thing: Any, names: set[str]) -> list[Any]:
    if isinstance(thing, tuple | list):
        return list(thing[:64])
    places = [thing] if type(thing) is dict else [getattr(x, "__dict__", {}) for x in (thing, type(thing))]
    return [place[name] for place in places for name in names if name in place]
