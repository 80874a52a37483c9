"""The endings at every remainder of a long pulse, from traces at a few of them.

Each length in a model is a staircase over the length of its input, and each layer pads or crops by what
its own stride leaves over. So it takes traces at the steps of the staircases, and at what each stride can
leave. Where a trace contradicts this, every remainder is traced.
"""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Numbers = tuple[int, ...]
_SHORT_STRIDE = 8
"""Up to this stride, each remainder of it is traced. Of a longer one, those at both ends are."""
_SAMPLE = 32


class Failure(NamedTuple):
    """Why a remainder has no ending.

    `period` is the total stride up to the `cause`. Both are `None` if the model raises.
    """

    cause: object
    period: int | None


class Stairs(NamedTuple):
    """The functions `height * ((climb * rest + phase) // width)` that fit some traces, one in each row."""

    height: np.ndarray
    climb: np.ndarray
    phase: np.ndarray
    width: np.ndarray

    @classmethod
    def all(cls, rate: int, size: int) -> "Stairs":
        """Those that are 0 at no remainder, and `rate` after a pulse of `size`."""
        shapes = (
            {(rate * w // size, 1, w) for w in _divisors(size) if rate * w % size == 0} if rate else set()
        )
        shapes.add((1, rate // math.gcd(rate, size), size // math.gcd(rate, size)))
        rows = [(h, c, phase, w) for h, c, w in sorted(shapes) for phase in range(w)]
        return cls(*np.array(rows).T[..., None])

    def at(self, rests: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.asarray(self.height * ((self.climb * np.asarray(rests) + self.phase) // self.width))

    def only(self, rows: np.ndarray) -> "Stairs":
        return Stairs(*(column[rows] for column in self))

    def splitter(self, rests: np.ndarray) -> int | None:
        """The remainder at which they are most evenly divided, unless they agree at all of `rests`."""
        count = len(self.width)
        for start in range(stride := -(-count // _SAMPLE)):
            values = self.only(np.r_[0, start:count:stride]).at(rests)
            others = (values != values[0]).sum(0)
            if others.any():
                return int(rests[np.argmax(others * (len(values) - others))])
        return None


@dataclass
class Survey:
    """`trace(rest)` gives numbers that grow by `rates` in a pulse of `size`. It must succeed at 0.

    `periods` are the total strides up to each layer.
    """

    size: int
    rates: Numbers
    periods: Collection[int]
    trace: Callable[[int], Numbers | Failure]
    _found: dict[int, Numbers] = field(default_factory=dict)
    _failed: dict[int, Failure] = field(default_factory=dict)

    def run(self) -> list[Numbers | int]:
        """For each remainder its numbers, or else a traced remainder that fails for the same cause."""
        for rest in {0, 1, self.size - 1, *self.periods} - {self.size}:
            self._visit(rest)
        # A model that rejects one frame less may still accept one frame less at a later layer.
        for period in self.periods if self._rejects(self.size - 1) else ():
            self._rejects(self.size - period)
        while True:
            count = len(self._found) + len(self._failed)
            blamed, doubt = self._failures()
            if count < len(self._found) + len(self._failed):
                continue
            rests = np.array([r for r in range(self.size) if r not in blamed])
            stairs = self._stairs()
            if doubt is None:
                doubt = self._doubt(stairs, np.setdiff1d(rests, list(self._found)))
            if doubt is None:
                break
            self._visit(doubt)
        rows: dict[int, Numbers | int] = {**blamed, **self._found}
        if len(rows) < self.size:
            rises = np.concatenate([own.only(np.arange(1)).at(rests) for own in stairs])
            rows = (
                dict(zip(rests.tolist(), map(tuple, (rises.T + self._found[0]).tolist()), strict=True)) | rows
            )
        return [rows[rest] for rest in range(self.size)]

    def _visit(self, rest: int) -> None:
        if isinstance(row := self.trace(rest), Failure):
            self._failed[rest] = row
        else:
            self._found[rest] = row

    def _stairs(self) -> list[Stairs]:
        """For each number, the staircases that explain it."""
        rests, fitted = list(self._found), {}
        rises = np.array(list(self._found.values())) - self._found[0]
        keys = [(rate, *column) for rate, column in zip(self.rates, rises.T.tolist(), strict=True)]
        for key in set(keys):
            stairs = Stairs.all(key[0], self.size)
            fitted[key] = stairs.only((stairs.at(rests) == key[1:]).all(1))
        return [fitted[key] for key in keys]

    def _failures(self) -> tuple[dict[int, int], int | None]:
        """The remainders that fail as a traced one does, and the one of which that is least clear."""
        blamed, doubts = {rest: rest for rest in self._failed}, dict[int, int]()
        causes: dict[tuple[object, int], dict[int, int | None]] = {}
        for rest, (cause, period) in list(self._failed.items()):
            period = period or self._period(rest)
            causes.setdefault((cause, period), {})[rest % period] = rest
        for (cause, period), marks in causes.items():
            # Within the period, what lies between two traces that fare alike fares as they do.
            marks |= {
                rest % period: None for rest in (self._accepted() if cause is None else self._found)
            } | {period: None}
            places = sorted(marks)
            for rest in range(self.size):
                low = places[bisect.bisect_right(places, place := rest % period) - 1]
                high = places[bisect.bisect_left(places, place)]
                if (failed := marks[low]) is not None and marks[high] is not None:
                    blamed.setdefault(rest, failed)
                elif failed is not None or marks[high] is not None:
                    doubts[rest] = min(place - low, high - place)
        unclear = (rest for rest in doubts if rest not in blamed and rest not in self._found)
        return blamed, max(unclear, key=doubts.__getitem__, default=None)

    def _period(self, rest: int) -> int:
        """The shortest period with which the model rejects a remainder, going by the traces near 0."""
        for period in sorted({*self.periods} - {self.size}):
            like = rest % period
            is_candidate = all(other % period != like for other in self._accepted()) and not self._rejects(
                period
            )
            if is_candidate and self._rejects(like) and self._rejects(self.size - period + like):
                return period
        return self.size

    def _accepted(self) -> list[int]:
        """The traced remainders at which the model itself runs."""
        return [*self._found, *(rest for rest, failure in self._failed.items() if failure.period)]

    def _rejects(self, rest: int) -> bool:
        if rest not in self._found and rest not in self._failed:
            self._visit(rest)
        return rest not in self._accepted()

    def _doubt(self, stairs: Sequence[Stairs], rests: np.ndarray) -> int | None:
        """The one of `rests` that says most, unless the traces so far settle them all."""
        if not len(rests):
            return None
        distinct = list({id(own): own for own in stairs}.values())
        if not all(len(own.width) for own in distinct):
            return int(rests[0])
        for own in distinct:
            if (rest := own.splitter(rests)) is not None:
                return rest
        unseen = np.zeros(len(rests), int)
        for width, phase in {(1, 0), *((int(own.width[0, 0]), int(own.phase[0, 0])) for own in distinct)}:
            stride = min((p // width for p in self.periods if p > width and p % width == 0), default=1)
            left, seen = ((np.asarray(r) + phase) // width % stride for r in (rests, list(self._found)))
            matters = stride <= _SHORT_STRIDE or np.isin(left, (0, 1, stride - 1))
            unseen += matters & ~np.isin(left, seen)
        return int(rests[np.argmax(unseen)]) if unseen.any() else None


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]
