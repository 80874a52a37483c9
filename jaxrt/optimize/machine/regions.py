"""Decides which operations go to the machine, and groups them into as few calls as it can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxrt.graph import Graph, Matcher, Operation, Value
from jaxrt.kernels.machine import Words
from jaxrt.optimize.machine.rules import RULES, is_supported

_LEAST_GAIN = 32
"""What connected operations must gain to be taken from XLA, which could fuse them with their neighbours."""

Choice = Callable[[Matcher, Words], set[Operation]]


@dataclass(frozen=True)
class Region:
    operations: tuple[Operation, ...]
    words: Words | None
    """The machine that runs them, or `None` for XLA or for kernels."""


def partition(matcher: Matcher, machines: Sequence[Words]) -> list[Region]:
    """Every operation in one region, and the regions in an order that can be run."""
    operations = matcher.graph.operations
    for words in machines:
        if all(is_supported(operation, words) for operation in operations):
            return [Region(operations, words if any(RULES[op.kind].gain for op in operations) else None)]
    return grouped(operations, machines, _done_better)


def grouped(operations: Sequence[Operation], machines: Sequence[Words], choose: Choice) -> list[Region]:
    """Regions in an order that can be run. Each machine in turn takes what it may `choose` of the rest."""
    regions = [Region(tuple(operations), None)]
    for words in machines:
        regions = [part for region in regions for part in _split(region, words, choose)]
    return regions


def _done_better(matcher: Matcher, words: Words) -> set[Operation]:
    supported = {operation for operation in matcher.graph.operations if is_supported(operation, words)}
    return _worthwhile(matcher, _stages(matcher, supported))


def _split(region: Region, words: Words, choose: Choice) -> list[Region]:
    if region.words:
        return [region]
    matcher = Matcher(Graph.of((), region.operations, ()))
    stages: dict[int, list[Operation]] = {}
    for operation, stage in _stages(matcher, choose(matcher, words)).items():
        stages.setdefault(stage, []).append(operation)
    return [Region(tuple(stages[stage]), words if stage % 2 else None) for stage in sorted(stages)]


def _stages(matcher: Matcher, native: set[Operation]) -> dict[Operation, int]:
    """Numbers the operations so that none reads a higher one. The native ones have the odd numbers."""
    stages: dict[Operation, int] = {}
    made: dict[Value, int] = {}
    last_effect = 0
    for operation in matcher.graph.operations:
        stage = max((made.get(value, 0) for value in operation.inputs), default=0)
        stage += stage % 2 != (operation in native)
        if operation not in native and operation.effects:
            stage = last_effect = max(stage, last_effect)
        stages[operation] = stage
        made.update(dict.fromkeys(operation.outputs, stage))

    # Made as early as can be, a reshaped bias would be the result of one call and an argument of another.
    last = max((stages[operation] for operation in native), default=0)
    for operation in reversed(matcher.graph.operations):
        if operation in native:
            after = (reader for value in operation.outputs for reader in matcher.readers(value))
            needed = min((stages[reader] for reader in after), default=last)
            stages[operation] = needed - (needed % 2 == 0)
    return stages


def _worthwhile(matcher: Matcher, stages: dict[Operation, int]) -> set[Operation]:
    """The native operations that are connected, within their stage, to enough gain."""
    unseen = {operation for operation, stage in stages.items() if stage % 2}
    kept: set[Operation] = set()
    while unseen:
        group = [unseen.pop()]
        for member in group:
            before = filter(None, map(matcher.producer, member.inputs))
            after = [reader for value in member.outputs for reader in matcher.readers(value)]
            found = {x for x in (*before, *after) if x in unseen and stages[x] == stages[member]}
            unseen -= found
            group += found
        if sum(RULES[member.kind].gain for member in group) >= _LEAST_GAIN:
            kept.update(group)
    return kept
