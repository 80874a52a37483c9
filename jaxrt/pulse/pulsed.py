"""A pulsed model as plain data: what the pass gives, the cache and an artifact keep, and a stream reads."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrt.errors import InputError
from jaxrt.graph import Graph, evaluate, prune, trace

K = TypeVar("K")
V = TypeVar("V")

POSITION = "position"
"""The state leaf that counts the pulses run so far, less those of the `LAPS`. Both are int32 scalars."""
LAPS = "laps"
"""The state leaf that counts how often `Schedule.lap` was taken off the position, if there is a lap."""
UNKEPT = "unkept"
"""Where ending inside a pulse takes the last frames: the leaf that counts the pulses until they are kept."""
COUNTABLE = 2**31 - 2**27
"""How far an int32 may count frames. The margin is for those that a flush runs past the end."""

foreign_rules: set[str] = set()
"""The primitives whose rule is the user's. What the pass finds is then not kept for another process."""


@dataclass(frozen=True)
class Timing:
    """Where time is in a tensor. After `n` pulses, its frames below `n * rate + offset` are final.

    An input's offset is 0, and an output's is at most 0.
    """

    axis: int
    rate: int
    offset: int = 0


class Meaning(NamedTuple):
    """What a state leaf holds: frames of a signal with this `rate` and `ready`, along `axis`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    rate: int
    ready: int
    lineage: str
    """A digest of the operations and weights that lead to the signal."""
    axis: int


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(pulse: int, meanings: Sequence[Meaning]) -> str:
    return digest(pulse, [meaning[:-1] for meaning in meanings])


@dataclass(frozen=True)
class Schedule:
    """How a stream is fed and read."""

    pulse: int
    """How far one pulse advances the time symbol. Every length below is in units of that symbol."""
    inputs: tuple[Timing | None, ...]
    outputs: tuple[Timing | None, ...]
    limit: int
    """The longest stream: the capacity, or what the model's own int32 positions allow."""
    limit_reason: str
    """Ends the message for a push past `limit`: the cause, and a way out."""
    regular: int
    """From this length on, each further pulse adds the same amounts to an `Ending`."""
    rewinds: bool
    """Whether lowering `POSITION`, and setting any `UNKEPT`, is enough to roll the stream back."""
    caches: tuple[tuple[str, Timing], ...]
    """The state leaves that keep every frame, and how far each is filled. Stale frames must be finite."""
    faults: tuple[str, ...]
    """A message for each assumption that can only be checked while running."""
    fingerprint: str
    """Changes whenever saved `states` would mean something else, and not with the step size."""
    lap: int = 0
    """So many pulses are taken off `POSITION` when it reaches twice as many, so that it never overflows."""
    optional: tuple[str, ...] = ()
    """The state leaves that a saved state may lack. They then have their initial values."""
    meanings: tuple[Meaning, ...] = ()
    """What `fingerprint` is made of, from which that of another capacity follows."""

    @property
    def tabled(self) -> range:
        """The lengths that have a row in `Pulsed.endings`."""
        return range(min(self.regular + 2 * self.pulse, self.limit + 1))

    def unkept(self, position: Any) -> Any:
        """The value of `UNKEPT` for a stream that has just lost its last frames."""
        return (position > 0) * np.int32(self.regular // self.pulse + 1)

    def counters(self, pulses: int) -> dict[str, int]:
        """The values of `POSITION` and `LAPS` after some pulses."""
        if not self.lap:
            return {POSITION: pulses}
        laps = max(pulses // self.lap - 1, 0)
        return {POSITION: pulses - laps * self.lap, LAPS: laps}

    def advanced(self, state: Mapping[str, Any], pulses: Any) -> dict[str, Any]:
        """The counters of a state some pulses later, inside a step."""
        position = state[POSITION] + pulses
        if not self.lap:
            return {POSITION: position}
        laps = lax.max(lax.div(position, np.int32(self.lap)) - 1, np.int32(0))
        return {POSITION: position - laps * self.lap, LAPS: state[LAPS] + laps}


@dataclass(frozen=True)
class Ending:
    """The true lengths of a stream that has ended."""

    lengths: tuple[int, ...]
    """What a flushing step takes as its last input, as an int32 vector."""
    outputs: tuple[int | None, ...]
    """How many frames each output has in all; `None` where it has no time axis."""
    tried: bool = False
    """The model has other operations at this length, and only a trial shows that its results agree."""

    def continued(self, before: "Ending", pulses: int) -> "Ending":
        """The ending so many pulses later, if this one and `before`, a pulse shorter, are both regular."""

        def grown(new: Sequence[Any], old: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(a if a is None else a + pulses * (a - b) for a, b in zip(new, old, strict=True))

        return Ending(grown(self.lengths, before.lengths), grown(self.outputs, before.outputs))


class Step(NamedTuple):
    """One of a stream's programs, which advances it from `n` to `n + pulses` pulses.

    Its `state` has the leaves of `Pulsed.states` and `Pulsed.held`. Its `weights` are named as in the
    model's graph, and include any of the model's own variables that it reads: a stream does not write those.

    Its inputs are those with a time axis, of `pulses * rate` frames. With `flush`, a last input holds
    `Ending.lengths`, without the laps, and the frames past the end are filler of any value.

    An output with a time axis has the frames from `n * rate + offset` up to the new final one, or
    only the `last` of them (maybe none). Those before frame 0 or past the end are junk. With
    `pulses` 0, only the outputs without a time axis mean anything. If the schedule has `faults`,
    a last output has one boolean for each, true when it has happened.
    """

    pulses: int
    last: int | None = None
    flush: bool = False
    padded: bool = False
    """It takes a last input, the number of its pulses that are real, and advances only that far."""
    holds: bool = False
    """It is `HOLD`."""


HOLD = Step(0, holds=True)
"""Takes the inputs without a time axis, and writes `Pulsed.held`. It has no outputs."""


class Table(dict[K, V]):
    """The rows that are `known`. Any other is worked out when it is read."""

    def __init__(self, work_out: Callable[[K], V], known: Mapping[K, V] | None = None) -> None:
        super().__init__(known or {})
        self._work_out = work_out

    def __missing__(self, key: K) -> V:
        return self._work_out(key)


@dataclass(frozen=True, eq=False)
class Pulsed:
    """A model as a stream along `symbol`, with every other size fixed."""

    symbol: str
    schedule: Schedule
    states: Mapping[str, Any]
    """The initial value of each leaf that pulsing adds, as NumPy arrays. `POSITION` is one."""
    pinned: frozenset[str]
    """The weights whose values a proof relies on, such as a mask that is kept as an array."""
    endings: Mapping[int, Ending | str]
    """For each length of `schedule.tabled`: its ending, or why it has none."""
    steps: Mapping[Step, Graph] = field(default_factory=dict)
    """The graph of each step that is not `padded`."""
    name: str | None = None
    """Stands for the graph of every step, in any process."""
    held: Mapping[str, jax.ShapeDtypeStruct] = field(default_factory=dict)
    """All that the steps need of the inputs without a time axis, such as cross-attention's keys."""

    def completed(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Saved `states`, with the optional leaves that they lack."""
        fresh = {name: self.states[name] for name in self.schedule.optional}
        if UNKEPT in fresh and POSITION in states:
            fresh[UNKEPT] = self.schedule.unkept(states[POSITION])
        return {**fresh, **states}

    def whole(self, step: Step) -> Graph:
        """A step joined to `HOLD`: it takes all of the model's inputs, and its state is `states` alone."""
        graph, timings = self.steps[step], self.schedule.inputs
        if None not in timings:
            return graph
        hold = self.steps[HOLD]

        def both(weights: Any, state: Any, inputs: list[Any]) -> Any:
            timeless = [x for x, timing in zip(inputs, timings, strict=False) if not timing]
            rest = [x for x, timing in zip(inputs, (*timings, True), strict=False) if timing]
            blank = {name: jnp.zeros(x.shape, x.dtype) for name, x in self.held.items()}
            held, _ = evaluate(hold, weights, state | blank, timeless)
            return evaluate(graph, weights, state | held, rest)

        timed, timeless = iter(graph.inputs), iter(hold.inputs)
        inputs = [*(next(timed if timing else timeless) for timing in timings), *timed]
        return prune(trace(both, {**hold.weights, **graph.weights}, self.states, inputs))

    def ending(self, length: int) -> Ending:
        """How a stream of `length` ends. Raises `InputError` if it cannot end there exactly."""
        pulse = self.schedule.pulse

        def row(shorter: int) -> Ending:
            if isinstance(ending := self.endings[length - shorter * pulse], str):
                raise InputError(f"a stream cannot end at {self.symbol}={length}, {ending}")
            return ending

        beyond = (length - self.schedule.regular) // pulse - 1
        return row(beyond).continued(row(beyond + 1), beyond) if beyond > 0 else row(0)
