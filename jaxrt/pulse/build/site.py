"""The table of rules, and the `Site` through which a rule sees its operation and builds signals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from jaxrt.errors import Error, PulseError
from jaxrt.graph import Operation, Value, bind
from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.traces import unforeseen
from jaxrt.pulse.proofs.prover import Trust
from jaxrt.pulse.proofs.transfers import transfer
from jaxrt.pulse.pulsed import foreign_rules
from jaxrt.pulse.signals import bounds
from jaxrt.pulse.signals.signal import Clock, Extent, Refusal, Signal, Window, Windows, settled

F = TypeVar("F", bound=Callable[..., Any])
AxisMap = Callable[[int, int], int | None]
"""Given an input's index and one of its axes, the output's axis that it becomes, or `None` if it is mixed."""

RULES: dict[str, Callable[..., Any]] = {}
RESCUES: dict[str, Callable[..., Any]] = {}


def pulse_rule(*primitives: str) -> Callable[[F], F]:
    """Registers `rule(site, *inputs)` for the named JAX primitives, in place of any earlier rule.

    It is called for each operation that has a time axis, with one `Signal` for each input. It returns
    a signal for each output, or raises `site.refuse(reason)`.
    """
    return lambda rule: _register(RULES, primitives, rule)


def rescue_rule(*primitives: str) -> Callable[[F], F]:
    """Registers a rule for when some inputs are refusals or have gaps. It returns `None` to give up."""
    return lambda rule: _register(RESCUES, primitives, rule)


def _register(table: dict[str, Callable[..., Any]], primitives: Sequence[str], rule: F) -> F:
    table.update(dict.fromkeys(primitives, rule))
    if not getattr(rule, "__module__", "").startswith("jaxrt."):
        foreign_rules.update(primitives)
    return rule


@dataclass(frozen=True)
class Site:
    """One operation of the model, at the point where a rule turns it into signals."""

    builder: Builder
    operation: Operation

    @property
    def params(self) -> Mapping[str, Any]:
        return self.operation.params

    @property
    def time(self) -> str:
        """The name of the time symbol, for messages."""
        return self.builder.symbol

    @property
    def output(self) -> Value:
        return self.operation.outputs[0]

    def refuse(self, reason: str, *, misfit: bool = False) -> Refusal:
        """The exception to raise. `reason` ends a sentence, and should be followed by a way out."""
        return Refusal(self.operation, reason, misfit=misfit)

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Applies the operation to arrays, with `changes` to its parameters. Several results are a list."""
        results = bind(self.operation, *arrays, **changes)
        return results if self.operation.primitive.multiple_results else results[0]

    def rates(self, value: Value | None = None) -> Mapping[int, int]:
        """The frames per pulse of each time axis of a value, by default the first output."""
        return self.builder.family.growth(value or self.output)

    def clock(self, axis: int, ready: int | None = None, value: Value | None = None, **more: Any) -> Clock:
        """The clock of an output's time axis. No frame is final before it is sure to exist."""
        value = value or self.output
        if axis not in self.rates(value):
            raise self.refuse(f"one pulse of {self.time} does not give it a whole frame.", misfit=True)
        clock = self.builder.clock(value, axis)
        return replace(clock, ready=clock.extra if ready is None else min(ready, clock.extra), **more)

    def extent(self, index: int, axis: int) -> Extent:
        """The true length of a time axis of an input."""
        operation = self.operation
        return self.builder.extent(
            (operation, index, axis), lambda twin: twin.operation(operation).inputs[index].shape[axis]
        )

    def expect(self, holds: Callable[[Twin], bool]) -> None:
        """Requires something of the model at every other length, when that is traced."""
        self.builder.checks.append((self.operation, holds))

    def proved(self, x: Signal, *windows: Window) -> bounds.Bound:
        """The bound of `x` in the given windows, or else in all of its frames."""
        return self.builder.prover.bound(x, windows or None)

    def plain(self, x: Signal, axis: int) -> Clock:
        """The clock of an axis that the operation works along, which must hold a single sequence."""
        clock = x.along(axis)
        assert clock is not None
        if clock.fold > 1:
            raise self.refuse(
                f"it works along an axis in which {self.time} is merged under another axis. "
                "Reshape them apart first."
            )
        return clock

    def signal(
        self,
        inputs: Sequence[Signal],
        taps: Callable[[Windows], Sequence[Windows]],
        compute: Callable[..., Any],
        clocks: Sequence[Clock],
        *,
        value: Value | None = None,
        view: bool = False,
        cheap: bool = False,
        **more: Any,
    ) -> Signal:
        """A signal with the shape and dtype of `value`, by default the first output. See `Signal`."""
        value = value or self.output
        ordered = tuple(sorted(clocks, key=lambda clock: clock.axis))
        more.setdefault("operation", self.operation)
        made = Signal(value.shape, value.dtype, ordered, tuple(inputs), taps, self._guarded(compute), **more)
        return settled(made, view=view, cheap=cheap)

    def per_frame(
        self,
        *inputs: Signal,
        axes: AxisMap = lambda index, axis: axis,
        compute: Callable[..., Any] | None = None,
        view: bool = False,
        spreads: bool = False,
    ) -> list[Signal]:
        """The outputs of an operation that treats each frame by itself.

        `axes` says where each time axis goes. `compute(shape, *arrays)` replaces the operation, for
        one whose parameters spell out the `shape` of its first output. If it `spreads`, the output may
        have further time axes, along which it is the same everywhere.
        """
        routes = [[axes(index, axis) for axis in x.axes] for index, x in enumerate(inputs)]
        if any(None in route for route in routes):
            raise self.refuse(
                f"it mixes frames along {self.time}, so its first output needs the last frame. "
                "A running sum (jnp.cumsum), a window or a causal mask would stream."
            )
        order = list(self.rates())
        for x in inputs:
            if x.tails and order:
                raise x.flaw()
        if any(axis not in order for route in routes for axis in route):
            raise self.refuse(f"one pulse of {self.time} does not give it a whole frame.", misfit=True)
        joined: dict[int | None, list[Clock]] = {axis: [] for axis in order}
        for x, route in zip(inputs, routes, strict=True):
            for clock, axis in zip(x.clocks, route, strict=True):
                joined[axis].append(clock)
        if not spreads and not all(joined.values()):
            raise self.refuse(
                f"what it makes depends on {self.time}, which is not known until the stream ends. "
                "Compute each frame from its position (jnp.arange)."
            )
        clocks = [self.join(axis, joined[axis]) for axis in order]
        places = [[order.index(axis) for axis in route if axis is not None] for route in routes]

        def taps(windows: Windows) -> list[Windows]:
            return [tuple(windows[place] for place in own) for own in places]

        def result(index: int, value: Value) -> Signal:
            def frames(step: Any, windows: Windows, *arrays: Any) -> Any:
                made = compute(signal.shape_at(windows), *arrays) if compute else self.bind(*arrays)
                return made[index] if isinstance(made, list) else made

            more = {"bound": self.bound(inputs), "framewise": True}
            signal = self.signal(inputs, taps, frames, clocks, value=value, view=view, cheap=True, **more)
            return signal

        return [result(index, value) for index, value in enumerate(self.operation.outputs)]

    def join(self, axis: int, clocks: Sequence[Clock], value: Value | None = None) -> Clock:
        """The clock of an output's axis that is made frame by frame from the given ones."""
        folds = {clock.fold for clock in clocks if not clock.uniform}
        if len(folds) > 1:
            raise self.refuse(
                f"its inputs have {self.time} merged with other axes in different ways. "
                "Reshape them apart first."
            )
        ready = min((clock.ready for clock in clocks), default=None)
        clock = self.clock(axis, ready, value, fold=max(folds, default=1), uniform=not folds)
        if any(other.rate != clock.rate for other in clocks):
            raise self.refuse(f"its inputs advance at different rates along {self.time}.", misfit=True)
        return clock

    def bound(self, inputs: Sequence[Signal]) -> Callable[..., Any] | None:
        """How to bound the result from the bounds of the inputs, if anything is known."""
        known = transfer(self.operation)
        if known is not None:
            return lambda prover, windows, *given: known(*given)
        if all(len(x.clocks) < 2 for x in inputs):
            return None
        product = self.operation.kind == "dot_general"

        def bound(prover: Any, windows: Windows, *given: bounds.Bound) -> bounds.Bound:
            if product and any(x.is_exactly(0) for x in given):
                return bounds.ZERO
            # A product with weights is a score like any other. Anything else may pass a mask's values on.
            scores = product and prover.trust >= Trust.SCORES and not all(x.clocks for x in inputs)
            return bounds.between(-bounds.MODERATE, bounds.MODERATE) if scores else bounds.ANYTHING

        return bound

    def _guarded(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """`compute` runs long after its rule, when a step is traced. Its errors still name the operation."""

        def guarded(*arguments: Any) -> Any:
            try:
                return compute(*arguments)
            except Error:
                raise
            except Exception as error:
                refusal = unforeseen(self.operation, error)
                raise PulseError(f"cannot stream {refusal.subject}: {refusal.reason}") from error

        return guarded
