"""Finds the work that depends only on inputs without a time axis, which is done once, when they arrive."""

import math
from collections.abc import Collection, Sequence

from jaxrt.graph.kinds import RESHAPES
from jaxrt.pulse.signals.signal import Signal


def held_signals(
    signals: Sequence[Signal], outputs: Sequence[Signal], variables: Collection[str]
) -> list[Signal]:
    """The last results of that work, which a stream holds for its steps.

    `signals` are all that the outputs need, each after its inputs. The model's `variables` may be
    updated between pushes, so whatever reads one is left to the steps.
    """
    still: set[Signal] = set()
    for x in signals:
        if not x.clocks and x.weight not in variables and all(y in still for y in x.inputs):
            still.add(x)
    read = {*outputs, *(y for x in signals if x not in still for y in x.inputs)}
    held = {_unrepeated(x) for x in read if x in still and x.live}
    return [x for x in signals if x in held]


def _unrepeated(x: Signal) -> Signal:
    """What `x` repeats, as grouped attention does its keys. A step reads that faster than the copies."""
    source = x
    while source.operation and source.operation.kind in RESHAPES | {"tile"} and len(source.inputs) == 1:
        source = source.inputs[0]
        if math.prod(source.shape) < math.prod(x.shape):
            return _unrepeated(source)
    return x
