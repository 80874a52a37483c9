"""Finds the work that depends only on inputs without a time axis, which is done once, when they arrive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrt.graph.kinds import RESHAPES
from jaxrt.pulse.signals.signal import Signal, aligned, settled


def held_signals(
    signals: Sequence[Signal], outputs: Sequence[Signal], changes: Callable[[Signal], bool]
) -> list[Signal]:
    """The last results of that work, which a stream holds for its steps.

    `signals` are all that the outputs need, each after its inputs. Whatever reads one that
    `changes`, as a variable of the model may between pushes, is left to the steps.
    """
    still: set[Signal] = set()
    for x in signals:
        if not x.clocks and not changes(x) and all(y in still for y in x.inputs):
            still.add(x)
    read = {*outputs, *(y for x in signals if x not in still for y in x.inputs)}
    held = {_unrepeated(x) for x in read if x in still and x.live}
    return [x for x in signals if x in held]


def hoisted(inputs: Sequence[Signal], likes: Sequence[Any], compute: Callable[..., Any]) -> list[Signal]:
    """Work that is taken out of a loop, so that it can be held. `compute(step, *arrays)` gives a list.

    `likes` have the shape and dtype of each result. The loop reads those as its `Signal.aids`.
    """

    def run(step: Any, windows: Any, *arrays: Any) -> Any:
        return compute(step, *arrays)

    source = settled(Signal((), np.dtype(bool), (), tuple(inputs), aligned(inputs), run))

    def result(index: int, like: Any) -> Signal:
        return settled(
            Signal(like.shape, like.dtype, (), (source,), lambda _: [()], lambda step, _, made: made[index])
        )

    return [result(index, like) for index, like in enumerate(likes)]


def _unrepeated(x: Signal) -> Signal:
    """What `x` repeats, as grouped attention does its keys. A step reads that faster than the copies."""
    source = x
    while source.operation and source.operation.kind in RESHAPES | {"tile"} and len(source.inputs) == 1:
        source = source.inputs[0]
        if math.prod(source.shape) < math.prod(x.shape):
            return _unrepeated(source)
    return x
