"""Walks a traced model, and has the rules turn each of its values into a signal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxrt.graph import Graph, Operation, Value
from jaxrt.graph.kinds import SCATTERS, uses_references
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.constants import constant
from jaxrt.pulse.build.ends import Ends
from jaxrt.pulse.build.site import RESCUES, RULES, Site
from jaxrt.pulse.build.traces import unforeseen
from jaxrt.pulse.signals.signal import Known, Refusal, Signal, Windows, settled
from jaxrt.pulse.signals.step import StepContext, cut

_TAKES_TAILS = {"concatenate", "dynamic_update_slice", *SCATTERS}


def build(builder: Builder) -> list[Known]:
    """What each output of the model is."""
    graph = builder.family.graph
    for name, value in (*graph.weights.items(), *graph.state.items()):
        builder.known[value] = _weight(name, value)
    outputs = walk(
        builder, graph, [_input(builder, index, value) for index, value in enumerate(graph.inputs)]
    )
    return Ends.of(builder).finished(outputs)


def walk(builder: Builder, graph: Graph, inputs: Sequence[Known]) -> list[Known]:
    """The outputs of the model, or of one of its bodies, for the given inputs."""
    builder.matcher.include(graph.operations)
    builder.known.update(zip(graph.inputs, inputs, strict=True))
    ends = Ends.of(builder)
    for operation in graph.operations:
        try:
            arguments = [
                ends.read(_read(builder, value, operation), (operation, index))
                for index, value in enumerate(operation.inputs)
            ]
            results = [ends.made(x, operation) for x in _apply(Site(builder, operation), arguments)]
        except Refusal as refusal:
            results = [refusal.with_traceback(None)] * len(operation.outputs)
        except Exception as error:
            results = [unforeseen(operation, error)] * len(operation.outputs)
        builder.known.update(zip(operation.outputs, results, strict=True))
    return [_read(builder, value) for value in graph.outputs]


def _read(builder: Builder, value: Value, reader: Operation | None = None) -> Known:
    if value not in builder.known:
        builder.known[value] = constant(builder, value, reader)
    return builder.known[value]


def _apply(site: Site, arguments: list[Known]) -> Sequence[Known]:
    operation = site.operation
    results = None
    if operation.kind in RESCUES and any(isinstance(x, Refusal) or x.gap for x in arguments):
        results = RESCUES[operation.kind](site, *arguments)
    if results is None:
        for x in arguments:
            if isinstance(x, Refusal):
                raise x.blame(operation)
        results = _by_rule(site, [x for x in arguments if isinstance(x, Signal)])
    return [results] if isinstance(results, Signal | Refusal) else list(results)


def _by_rule(site: Site, inputs: list[Signal]) -> Sequence[Known] | Known:
    operation, tails = site.operation, tuple(dict.fromkeys(t for x in inputs for t in x.tails))
    if uses_references(operation):
        raise site.refuse("a stream cannot keep the order of writes to a jax.Ref. Use `x.at[...].set`.")
    if not any(x.clocks for x in inputs) and not _grows(site.builder, operation):
        return [x.but(tails=tails) if tails else x for x in site.per_frame(*inputs)]
    if operation.kind not in RULES:
        raise site.refuse(
            "jaxrt has no rule for it. Write it with other operations, "
            "or add a rule with jaxrt.experimental.pulse_rule."
        )
    results = RULES[operation.kind](site, *inputs)
    gaps = [x.gap for x in inputs if x.gap]
    if results is None and gaps:
        raise gaps[0].refusal
    results = [results] if isinstance(results, Signal | Refusal) else list(results)
    if tails and operation.kind not in _TAKES_TAILS:
        raise tails[0].refusal
    if not gaps:
        return results
    gap = max(gaps, key=lambda gap: gap.frames)
    pace = [(clock.rate, 1) for x in inputs if x.gap for clock in x.clocks][:1]

    def keeps(x: Known) -> bool:
        return isinstance(x, Signal) and x.framewise and [(c.rate, c.fold) for c in x.clocks] == pace

    return [x.but(gap=gap) if isinstance(x, Signal) and keeps(x) else gap.refusal for x in results]


def _grows(builder: Builder, operation: Operation) -> bool:
    if any(builder.family.growth(value) for value in operation.outputs):
        return True
    if operation.kind == "slice":
        starts = operation.params["start_indices"]
        return bool(builder.family.twins[0].operation(operation).params["start_indices"] != starts)
    return bool(builder.family.bodies(operation)) and (
        builder.runs_longer(operation) or builder.changes_inside(operation)
    )


def _input(builder: Builder, index: int, value: Value) -> Known:
    clocks = [builder.clock(value, axis) for axis in builder.family.growth(value)]
    if len(clocks) > 1:
        raise Refusal(None, f"input {index} has {builder.symbol} on several axes. Build it inside the model.")
    clocks = [replace(clock, ready=0) for clock in clocks]

    def frames(step: StepContext, windows: Windows) -> Any:
        x = step.inputs[index]
        return cut(x, clocks[0].axis, windows[0].start, windows[0].stop) if clocks else x

    return settled(Signal(value.shape, value.dtype, tuple(clocks), (), lambda _: (), frames, live=True))


def _weight(name: str, value: Value) -> Signal:
    def read(step: StepContext, windows: Windows) -> Any:
        return step.weights[name]

    return Signal(value.shape, value.dtype, (), (), lambda _: (), read, weight=name, learned=True)
