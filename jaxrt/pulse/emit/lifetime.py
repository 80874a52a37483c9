"""How long a stream can run on int32 positions.

Its steps count frames within a lap, so a model that asks only how near the two ends are runs for ever.
One that counts from the start runs until a count that it looks at no longer fits. Sums and products may
wrap on the way there: a distance, or the index of a nearby frame, comes out right all the same.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrt.graph.kinds import MOVES, RESHAPES
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.pulsed import COUNTABLE, foreign_rules
from jaxrt.pulse.signals.signal import Signal, place

_WRAPPING = RESHAPES | MOVES | {"add", "sub", "mul", "neg", "split", "tile"}
_LAP = 2**29
"""Frames at the highest rate. A stream is within its first two laps, which leaves as much for a step."""
_SHORTEST_LAP = 128
_MOST_LAPS = 2**30


class Lifetime(NamedTuple):
    """In pulses. `lap` is 0 for a stream that needs none."""

    pulses: int
    lap: int
    reason: str


def lifetime(builder: Builder, signals: Sequence[Signal], outputs: Sequence[Signal]) -> Lifetime:
    """`signals` are all that the outputs need, each after its inputs."""
    period = math.lcm(*(x.period for x in signals))
    lap = _LAP // builder.fastest // period * period
    foreign = any(x.operation and x.operation.kind in foreign_rules for x in signals)
    if builder.capacity or foreign or lap < _SHORTEST_LAP:
        reason = "its positions would no longer fit in an int32. Start a new stream."
        return Lifetime(COUNTABLE // builder.fastest, 0, reason)
    pace, count = max(_counts(builder, signals, outputs), key=lambda pair: pair[0], default=(0, None))
    if not pace or count is None:
        return Lifetime(_MOST_LAPS * lap, lap, "it has counted all the laps that it can. Start a new stream.")
    reason = (
        f"the position that the model counts{place(count.operation)} would no longer fit in an int32. "
        "Start a new stream, or compute with the distances between frames only."
    )
    return Lifetime(int(COUNTABLE // min(pace, builder.fastest)), lap, reason)


def _counts(
    builder: Builder, signals: Sequence[Signal], outputs: Sequence[Signal]
) -> Iterator[tuple[float, Signal]]:
    """The counts whose true values matter, each with how much it grows in a pulse."""
    paces: dict[Signal, int] = {}
    read = dict.fromkeys(outputs)
    for x in signals:
        counts = [y for index, y in enumerate(x.inputs) if y in paces and not (x.picks and index == 1)]
        if x.pace:
            paces[x] = x.pace
        if counts and _may_wrap(x):
            paces[x] = max(paces[y] for y in counts)
        else:
            read.update(dict.fromkeys(counts))
    for x in read:
        if x.pace:
            yield x.pace, x
        elif x in paces:
            bound = builder.prover.bound(x, tuple(clock.fresh(1) for clock in x.clocks))
            is_known = max(-bound.low, bound.high) < COUNTABLE // 2
            yield (abs(bound.slope) if is_known else builder.fastest), x


def _may_wrap(x: Signal) -> bool:
    """Whether a signal is right modulo the range of its dtype if its inputs are.

    One without an operation only moves them.
    """
    wide = (np.int64,) if x.dtype == np.int64 else (np.int32, np.int64)
    is_no_wider = all(y.dtype in wide for y in (x, *x.inputs))
    return is_no_wider and (x.operation is None or x.operation.kind in _WRAPPING)
