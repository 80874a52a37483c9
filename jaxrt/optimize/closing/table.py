"""The tables of rules that spell an operation out in others, which may have rules in their turn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrt.graph import Operation
from jaxrt.optimize.machine.rules import Test, always

Spell = Callable[..., Any]
"""`(operation, *arrays)` to an array, or to a list of them."""


class Pair(NamedTuple):
    """A complex array as its real and imaginary parts, or threefry keys as their two words."""

    first: Any
    second: Any


EXPANSIONS: dict[str, list[tuple[Test, Spell]]] = {}
"""For each kind, the rules that see arrays as they are. The first whose test passes applies."""

PAIRED: dict[str, Spell] = {}
"""For other operations on complex numbers or keys, a rule that takes and gives each as a `Pair`."""


def expands(*kinds: str, when: Test = always) -> Callable[[Spell], Spell]:
    def register(spell: Spell) -> Spell:
        for kind in kinds:
            EXPANSIONS.setdefault(kind, []).append((when, spell))
        return spell

    return register


def on_pairs(*kinds: str) -> Callable[[Spell], Spell]:
    def register(spell: Spell) -> Spell:
        PAIRED.update(dict.fromkeys(kinds, spell))
        return spell

    return register


def is_complex(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def is_threefry(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and str(dtype) == "key<fry>"


def is_paired(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return is_complex(dtype) or is_threefry(dtype)


def part_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype of each part of a pair."""
    return np.finfo(dtype).dtype if is_complex(dtype) else np.dtype(np.uint32)


def has_complex(operation: Operation) -> bool:
    return any(is_complex(x.dtype) for x in (*operation.inputs, *operation.outputs))
