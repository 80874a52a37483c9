"""`jaxrt profile`: how long a turn takes, and where the time goes."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

from jaxrt.cli.commands.describe import shapes
from jaxrt.cli.io import plots
from jaxrt.cli.io.outputs import check_target
from jaxrt.cli.io.terminal import note, print_table
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.inputs import read_inputs, sample_inputs
from jaxrt.cli.plans.layers import Depth, by_layer
from jaxrt.cli.plans.options import Device, SampleRate, SizeFlags, Source, parse_sizes
from jaxrt.cli.plans.sources import check_sizes_apply
from jaxrt.cli.plans.subject import arguments_for, open_subject, sizes_of
from jaxrt.errors import InputError
from jaxrt.graph.describe import OperationDescription
from jaxrt.runtime import Plan, PulsedPlan
from jaxrt.tensor import format_sizes

Layers = Mapping[str, Sequence[int]]
"""The positions of the operations of the costliest layers."""


@takes_model
def profile(
    flags: ModelFlags,
    source: Source,
    files: Annotated[list[Path] | None, Argument(help="Inputs. Default: seeded ones, at --size.")] = None,
    size: SizeFlags = None,
    turns: Annotated[int, Option(min=1, help="How many turns to time.")] = 100,
    top: Annotated[int, Option(min=1, help="How many layers and operations to list.")] = 10,
    depth: Depth = None,
    plot: Annotated[Path | None, Option(help="Plot time and live memory in this image file.")] = None,
    sample_rate: SampleRate = None,
    device: Device = None,
) -> None:
    """Time a plan: its compilation, its turns, and its costliest layers and operations."""
    check_target(plot, ".png", ".svg", ".pdf")
    if files:
        check_sizes_apply(source, size)
    given, figure = parse_sizes(size), plots.figure(3, share=False) if plot else None
    subject = open_subject(source, flags, device, sizes=given, trained=False)
    if isinstance(plan := subject.plan, PulsedPlan):
        raise InputError("this is an exported stream. Time it with `jaxrt stream`.")
    if flags.stream:
        note("these are the times of whole sequences. `jaxrt stream` times the pushes of a stream")
    arrays = read_inputs(subject, files, sample_rate) if files else sample_inputs(plan, given)
    _report_compiled(plan, arrays, turns)
    if subject.is_exported:
        note("an exported plan hides its operations. To rank or plot them, profile its config")
        return
    operations, times = _time_operations(plan, arguments_for(plan, arrays))
    groups = by_layer(operations, depth)
    layers = dict(sorted(groups.items(), key=lambda item: -times[item[1]].sum())[:top])
    _report_walk(operations, times, layers, top)
    if plot and figure:
        canvas, axes = figure
        _draw(axes, operations, times, layers)
        plots.save(canvas, plot)
        print(f"wrote {plot}")


def _report_compiled(plan: Plan, arrays: Sequence[Any], turns: int) -> None:
    sizes, arguments, session = sizes_of(plan, arrays), arguments_for(plan, arrays), plan.session()
    compiling = _seconds(lambda: plan.compile(**sizes))
    latencies = [_seconds(lambda: jax.device_get(session.run(*arguments))) for _ in range(turns + 1)][1:]
    cached = jax.config.values["jax_compilation_cache_dir"]
    caveat = " (with the cache; JAXRT_CACHE=off times a first start)" if cached else ""
    percentiles = (f"p{p} {1e3 * np.percentile(latencies, p):.3f} ms" for p in (50, 90, 99))
    print(f"From the compiled plan, at {format_sizes(sizes) or 'its fixed sizes'}:")
    print(f"  compile time {compiling:.2f} s{caveat}")
    print(f"  latency over {turns} turns: {', '.join(percentiles)}")


def _report_walk(operations: Sequence[OperationDescription], times: Any, layers: Layers, top: int) -> None:
    total = times.sum()
    print(f"\nFrom a walk, one operation at a time, without fusion or native kernels ({1e3 * total:.2f} ms):")

    def cost(seconds: float) -> tuple[str, str]:
        return f"{1e3 * seconds:.3f}", f"{seconds / total:.0%}"

    totals = [(name, len(positions), *cost(times[positions].sum())) for name, positions in layers.items()]
    print_table(["layer", "operations", "ms", "share"], totals, numbers=3)
    print("The costliest operations of that walk:")
    ranked = [(operations[index], times[index]) for index in np.argsort(-times)[:top]]
    rows = [(op.name, op.layer, shapes(op), op.source, *cost(seconds)) for op, seconds in ranked]
    print_table(["operation", "layer", "outputs", "source", "ms", "share"], rows, numbers=2)


def _draw(
    axes: Sequence[Any], operations: Sequence[OperationDescription], times: Any, layers: Layers
) -> None:
    """Each of the costliest layers has one colour, in its own bar and in those of its operations."""
    totals, each, memory = axes
    colours = ["lightgrey"] * len(operations)
    for number, (name, positions) in enumerate(layers.items()):
        totals.barh(name, 1e3 * times[positions].sum(), color=f"C{number}")
        for position in positions:
            colours[position] = f"C{number}"
    totals.invert_yaxis()
    totals.set(xlabel="time in a walk (ms)", ylabel="layer")
    order = "operation (number, in the order that they run)"
    each.vlines(range(len(times)), 0, 1e3 * times, colours, linewidth=max(1, 300 / (len(times) + 20)))
    each.set(xlabel=order, ylabel="time in a walk (ms)", ylim=(0, None))
    unit, scale = ("MB", 1e6) if any(op.live_bytes >= 1e6 for op in operations) else ("kB", 1e3)
    memory.sharex(each)
    memory.plot([operation.live_bytes / scale for operation in operations], drawstyle="steps-mid", color="k")
    memory.set(xlabel=order, ylabel=f"estimated live memory ({unit})", ylim=(0, None))
    memory.locator_params("x", integer=True)


def _time_operations(plan: Plan, arguments: Any) -> tuple[list[OperationDescription], Any]:
    """The first walk compiles each operation, and the faster of two more is its time."""
    walks = [_walk(plan, arguments) for _ in range(3)]
    times = np.min([[seconds for _, seconds in walk] for walk in walks[1:]], axis=0)
    return [operation for operation, _ in walks[0]], times


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _walk(plan: Plan, arguments: Any) -> list[tuple[OperationDescription, float]]:
    steps, timed = plan.session().walk(*arguments), []
    start = time.perf_counter()
    for operation, outputs in steps:
        jax.block_until_ready(outputs)
        timed.append((operation, time.perf_counter() - start))
        start = time.perf_counter()
    return timed
