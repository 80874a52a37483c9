"""Signals: the values of a model, as functions of the position in the stream.

A signal says only how to compute a window of its frames from windows of its inputs. It declares no
buffer: `emit/circuit.py` sees how far back each signal is read, and keeps that much.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxrt.graph import Operation, source
from jaxrt.graph.sizes.family import Twin


class Refusal(Exception):
    """Why a value cannot stream. It stands in for the value, and is raised only if an output needs it.

    `misfit` says that another pulse might work.
    """

    def __init__(self, operation: Operation | None, reason: str, *, misfit: bool = False) -> None:
        super().__init__(reason)
        self.operation, self.reason, self.misfit = operation, reason, misfit

    def blame(self, reader: Operation) -> "Refusal":
        """The refusal to pass on to the results of an operation that reads the refused value."""
        return self

    @property
    def subject(self) -> str:
        return f"`{self.operation.kind}`{place(self.operation)}" if self.operation else "the model"


def place(operation: Operation | None) -> str:
    """Where an operation is in the user's code, if known: ` at encoder.py:41 (Encoder.__call__)`."""
    return f" at {line}" if operation is not None and (line := source(operation)) else ""


class Window(NamedTuple):
    """The frames from `n * rate + start` up to `n * rate + stop`, in a step that follows `n` pulses.

    With rate 0 the window stands still, and reading it takes a cache.
    """

    rate: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def shifted(self, frames: int) -> "Window":
        return Window(self.rate, self.start + frames, self.stop + frames)


Windows = tuple[Window, ...]
"""One window for each time axis of a signal."""


@dataclass(frozen=True)
class Clock:
    """A time axis. A sequence of `n` pulses has `n * rate + extra` frames on it.

    After `n` pulses, the frames below `n * rate + ready` are final. If `fold` is above 1, the axis
    holds that many sequences end to end, and counts the frames of all of them. A `uniform` axis has
    the same frame everywhere, so it fits any fold.
    """

    axis: int
    rate: int
    extra: int
    ready: int
    fold: int = 1
    uniform: bool = False

    @property
    def base(self) -> int:
        """Where a step's new frames begin. Frames that are final before any pulse are made again."""
        return min(self.ready, 0)

    def fresh(self, pulses: int) -> Window:
        """The frames that a step of `pulses` computes."""
        return Window(self.rate, self.base, pulses * self.rate + self.ready)


@dataclass(frozen=True, eq=False)
class Extent:
    """A length that is known only at the end. It is `n * rate + extra` for a whole number of pulses."""

    index: int
    rate: int
    extra: int
    measure: Callable[[Twin], int]


@dataclass(frozen=True, eq=False)
class Leaf:
    """A state leaf. Its name is its `kind`, and its rank among the leaves of that kind."""

    kind: str
    initial: np.ndarray
    optional: bool = False
    """A saved state may lack it, and it then starts anew. It needs a kind of its own."""


class Tail(NamedTuple):
    """A signal is made from the end of `source`, and is valid once all but `spare` frames are final."""

    source: "Signal"
    extent: Extent
    spare: int
    refusal: Refusal


class Gap(NamedTuple):
    """The first `frames` of a signal need the future, so something must overwrite or drop them."""

    frames: int
    refusal: Refusal


_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Signal:
    """A value of the model, with no, one or several time axes.

    `taps(windows)` gives the windows to read of each of `inputs`, and `compute(step, windows, *read)`
    gives the array. Frames before the first, past the last or not yet final may hold anything.
    """

    shape: tuple[int, ...]
    """Its sizes, of which those of the time axes mean nothing."""
    dtype: Any
    clocks: tuple[Clock, ...]
    inputs: tuple["Signal", ...]
    taps: Callable[[Windows], Sequence[Windows]]
    compute: Callable[..., Any]
    bound: Callable[..., Any] | None = None
    """`bound(prover, windows, *bounds of the inputs)`, if its values can be bounded."""
    operation: Operation | None = None
    weight: str | None = None
    live: bool = False
    """Whether it depends on an input."""
    learned: bool = False
    """Whether it depends on a weight."""
    stored: bool = False
    """Whether each frame is computed once and kept. Otherwise it is computed for each window read."""
    eager: bool = False
    """Whether it runs in every step, on the fresh window, because it has `leaves` or is a fault."""
    leaves: tuple[Leaf, ...] = ()
    faults: tuple[tuple[str, Callable[[], "Signal"]], ...] = ()
    """What it assumes: a message, and a function that makes an eager signal that is true if it is not so."""
    due: int = 0
    """It is junk until this many pulses have arrived, since it is made from the first frames."""
    tails: tuple[Tail, ...] = ()
    gap: Gap | None = None
    repeated: bool = False
    """Whether it is a view that repeats its input, which is then cheaper to keep."""
    framewise: bool = False
    """Whether each frame depends on the same frame of the inputs only, and not on where that is."""
    prefix_of: "tuple[Signal, int] | None" = None
    """The signal and the frame that it was cut from, if it is a run of early frames."""
    pace: int = 0
    """If it counts from the stream's start, with `StepContext.lapped`: by how much it grows in a pulse."""
    period: int = 1
    """If it follows a pattern along time: after how many pulses that repeats."""
    picks: bool = False
    """Whether its second input holds frame indices, which it takes back into the current lap."""
    aids: int = 0
    """How many of its last inputs only save it work. They are no part of a state's fingerprint."""
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    @property
    def clock(self) -> Clock:
        """Its one time axis."""
        (clock,) = self.clocks
        return clock

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(clock.axis for clock in self.clocks)

    @property
    def quiet(self) -> bool:
        """Whether the frames before the first read as zero, as a fresh history does."""
        return self.stored and self.clock.base == 0

    def along(self, axis: int) -> Clock | None:
        return next((clock for clock in self.clocks if clock.axis == axis), None)

    def shape_at(self, windows: Windows) -> tuple[int, ...]:
        sizes = dict(zip(self.axes, windows, strict=True))
        return tuple(sizes[axis].size if axis in sizes else size for axis, size in enumerate(self.shape))

    def flaw(self) -> Refusal:
        """Why a signal with a gap or tails cannot be used as it is."""
        return self.gap.refusal if self.gap else self.tails[0].refusal

    def but(self, **changes: Any) -> "Signal":
        return replace(self, **changes)


Known = Signal | Refusal
"""What a value of the model has turned out to be."""

Request = tuple[Signal, Windows]


def aligned(inputs: Sequence[Signal]) -> Callable[[Windows], list[Windows]]:
    """The `taps` that read the very same windows of each input that has time axes."""
    return lambda windows: [windows if x.clocks else () for x in inputs]


def settled(signal: Signal, *, view: bool = False, cheap: bool = False) -> Signal:
    """Completes a new signal with what follows from its inputs, and decides whether to store it.

    A `view` is never stored. A `cheap` signal is not stored if waiting until it is due would add delay.
    """
    inputs, clocks = signal.inputs, signal.clocks
    live = signal.live or any(x.live for x in inputs)
    due = max([signal.due, *(x.due for x in inputs)])
    plain = len(clocks) == 1 and clocks[0].fold == 1 and not clocks[0].uniform
    stored = live and plain and not view and not signal.eager
    if due > 1 and (stored or signal.eager):
        clock = waiting(clocks[0], due)
        if cheap and clock != clocks[0]:
            stored = False
        else:
            clocks, due = (clock,), 0
    return signal.but(
        clocks=clocks,
        live=live,
        learned=signal.learned or any(x.learned for x in inputs),
        stored=stored,
        due=due,
    )


def waiting(clock: Clock, due: int) -> Clock:
    """The clock delayed so that no frame is final before `due` pulses."""
    return replace(clock, ready=min(clock.ready, (1 - due) * clock.rate)) if due > 1 else clock


def ancestry(signals: Sequence[Signal]) -> list[Signal]:
    """The signals and all that they read, each after its inputs."""
    seen, pending = set(signals), list(signals)
    while pending:
        for x in pending.pop().inputs:
            if x not in seen:
                seen.add(x)
                pending.append(x)
    return sorted(seen, key=lambda signal: signal.serial)
