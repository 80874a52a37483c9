"""From a plan to a bundle. csrc/engine/bundle.cc and variant.cc read the index that is written here."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrt import kernels
from jaxrt.errors import Error, InputError
from jaxrt.formats.io.limits import blame
from jaxrt.formats.io.paths import PathLike, local
from jaxrt.graph import inline
from jaxrt.graph.axes import changed
from jaxrt.native.library import library
from jaxrt.native.words import WordWriter, dtype_code
from jaxrt.optimize import Target
from jaxrt.optimize.machine.fusion import KernelsFirst
from jaxrt.pulse.pulsed import Timing
from jaxrt.runtime.bundle.file import WeightArea, write_file
from jaxrt.runtime.bundle.routines import Routine, RoutineMaker, plain, state_offsets
from jaxrt.runtime.bundle.streams import SHORT_LADDER, StreamTables
from jaxrt.runtime.capture.tracer import Tracer
from jaxrt.runtime.compile.footprint import is_zero
from jaxrt.runtime.compile.packing import nbytes
from jaxrt.runtime.engine import Engine
from jaxrt.runtime.export.encoding import encode_structure
from jaxrt.runtime.moment import Moment, Runner
from jaxrt.runtime.placement import to_host
from jaxrt.runtime.streaming.runner import Streams
from jaxrt.runtime.wire import identity, model_identity, saved_leaves, unsized_identity, weights_identity
from jaxrt.tensor import format_sizes

_MOST_VARIANTS = 256
_SPARE_BYTES, _MOST_SMALL = 1 << 17, 1 << 23
"""Repeats of up to the first size are let be. With more weights than the second, no step is small."""


class _Body(NamedTuple):
    """The words of all variants, how each one's outputs nest, and the bytes of weights that repeat others."""

    words: np.ndarray
    structures: list[Any]
    weights: WeightArea
    repeated: int


def write_bundle(
    runner: Runner, path: PathLike, sizes: Mapping[str, Any], metadata: Mapping[str, Any]
) -> None:
    _check(engine := runner.engine)
    try:
        # NaN is not JSON, and a reader in another language would refuse all of the notes.
        json.dumps(metadata := dict(metadata), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"metadata is not JSON: {error}. Pass a dict of strings, finite numbers, lists and dicts."
        ) from None
    with blame(os.fspath(path), "write"):
        target = local(path, "a bundle").absolute()
    signature, symbol = runner.signature, runner.symbol if isinstance(runner, Streams) else None
    variants = list(_variants(runner, symbol, sizes))
    takes = encode_structure(signature.structure, records=False)
    body, structures, weights, _ = _leanest(runner, variants)
    if len(set(structures)) > 1:
        raise Error("the model's outputs nest differently at these sizes. Write a bundle for each.")

    notes = {"signature": str(signature), "symbol": symbol, "sizes": variants, "metadata": metadata}
    notes |= {"inputs": takes, "outputs": encode_structure(structures[0], records=True)}
    listed = f" at {' or '.join(map(format_sizes, variants))}" if variants[0] else ""
    index = WordWriter().text(json.dumps(notes)).text(f"{signature}{listed}")
    pulse = runner.example.schedule.pulse if isinstance(runner, Streams) else 0
    index.add(weights.checksum(), weights_identity(engine), model_identity(engine))
    index.add(unsized_identity(runner.start()) if symbol else 0, pulse)
    paths = jax.tree.leaves_with_path(structures[0].unflatten([0] * structures[0].num_leaves))
    for names in (signature.places, [f"output{jax.tree_util.keystr(path)}" for path, _ in paths]):
        index.add(len(names))
        for name in names:
            index.text(name)
    with blame(os.fspath(path), "write"):
        write_file(target, np.concatenate([index.add(len(variants)).words(), body]), weights)


def _leanest(runner: Runner, variants: Sequence[Mapping[str, int]]) -> _Body:
    """The machine takes small steps and the kernels large ones, and each lays a matrix out in its own way.

    Where that would store much twice, a stream loses its longest step, or the kernels take all steps.
    """
    best = _body(runner, variants, Target, SHORT_LADDER)
    has_short_steps = isinstance(runner, Streams) and not runner.example.schedule.caches
    for kind, ladder in [(Target, SHORT_LADDER[:-1])] * has_short_steps + [(KernelsFirst, SHORT_LADDER)]:
        needed = best.weights.nbytes - best.repeated
        if best.repeated <= max(_SPARE_BYTES, needed // 8) or needed > _MOST_SMALL:
            break
        other = _body(runner, variants, kind, ladder)
        best = other if other.weights.nbytes < needed + best.repeated // 2 else best
    return best


def _body(
    runner: Runner, variants: Sequence[Mapping[str, int]], kind: type[Target], ladder: tuple[int, ...]
) -> _Body:
    make, index = RoutineMaker(runner.engine, kind), WordWriter()
    if isinstance(runner, Streams):
        structures = [_stream(index, runner, sizes, make, ladder) for sizes in variants]
    else:
        structures = [_turn(index, runner, sizes, make) for sizes in variants]
    return _Body(index.words(), structures, make.weights, make.weights.nbytes - make.most_read)


def _turn(index: WordWriter, runner: Any, sizes: Mapping[str, int], make: RoutineMaker) -> Any:
    trace, start = runner.engine.model.trace(sizes), runner.start()
    routine = make(inline(trace.graph), start.packing)
    _head(index, start, [(like, None) for _, like in (*routine.inputs, *routine.outputs)], make)
    index.add(1)
    _routine(index, routine, 0, [True] * len(routine.inputs), [None] * len(routine.outputs))
    return trace.structure


def _stream(
    index: WordWriter, runner: Streams, sizes: Mapping[str, int], make: RoutineMaker, ladder: tuple[int, ...]
) -> Any:
    tables = StreamTables(variant := runner.variant(sizes), ladder)
    schedule = variant.schedule
    routines = [make(variant.trace(step).graph, variant.packing) for step in tables.steps]
    inputs = zip(map(plain, variant.frames(schedule.pulse)), schedule.inputs, strict=True)
    outputs = zip((like for _, like in routines[0].outputs), schedule.outputs, strict=False)
    _head(index, runner.start(variant), [*inputs, *outputs], make)
    index.add(len(routines))
    for step, routine in zip(tables.steps, routines, strict=True):
        takes = [step.holds == (timing is None) for timing in schedule.inputs]
        _routine(index, routine, step.pulses, takes, schedule.outputs)
    tables.write(index)
    return variant.structure


def _head(
    index: WordWriter, start: Moment, ports: Sequence[tuple[Any, Timing | None]], make: RoutineMaker
) -> None:
    """A variant's ports and its state. A port's type is that of one pulse."""
    index.add(identity(start)).numbers(start.stream.variant.sizes.values() if start.stream else ())
    for like, timing in ports:
        if like.ndim > 8:
            raise Error(f"a bundle's inputs and outputs have at most 8 axes, and one is {list(like.shape)}.")
        shape = changed(like.shape, timing.axis, timing.rate) if timing else like.shape
        index.add(dtype_code(like.dtype)).numbers(shape).add(
            *((timing.axis, -timing.offset) if timing else (-1, 0))
        )
    offsets, size = state_offsets(start.packing)
    initial = [
        (at, x)
        for at, x in zip(offsets, map(to_host, start.buffers), strict=True)
        if x.size and not is_zero(x)
    ]
    index.add(size, len(initial))
    for at, x in initial:
        index.add(at, x.nbytes, make.weights.add(x))
    leaves, places = saved_leaves(start), start.packing.places()
    index.add(len(leaves))
    for name, like in leaves.items():
        buffer, offset = places[name]
        index.add(offsets[buffer] + offset, nbytes(plain(like)))
    index.add(len(make.engine.tensors))


def _routine(
    index: WordWriter, routine: Routine, pulses: int, takes: Sequence[bool], gives: Sequence[Timing | None]
) -> None:
    inputs, outputs = iter(routine.inputs), iter(routine.outputs)
    index.numbers(routine.program).add(pulses).numbers([next(inputs)[0] if taken else -1 for taken in takes])
    pairs = [(next(outputs, None), timing) for timing in gives]
    index.numbers(output[0] if output else -1 for output, _ in pairs)
    index.numbers(
        1 if not timing else output[1].shape[timing.axis] if output else 0 for output, timing in pairs
    )
    extra, faults = next(inputs, None), next(outputs, None)
    index.add(*((extra[0], extra[1].size) if extra else (0, 0)), faults[0] if faults else -1)


def _variants(runner: Runner, time: str | None, sizes: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    signature, buckets = runner.signature, runner.engine.buckets
    signature.check_sizes(dict.fromkeys(sizes, 1))
    if time in sizes:
        raise InputError(f"a stream's bundle takes any {time}, so do not name a size for it.")
    symbols, options = [symbol for symbol in signature.symbols if symbol != time], []
    for symbol in symbols:
        if (given := sizes.get(symbol, buckets.limits.get(symbol) if buckets else None)) is None:
            raise InputError(
                f"a bundle has a program for each size that it takes. Name those of {symbol}, "
                f"as in bundle(path, {symbol}=1) or {symbol}=[1, 8]."
            )
        options.append(given if isinstance(given, list | tuple | range) else [given])
    if not 0 < (count := int(np.prod([float(len(listed)) for listed in options]))) <= _MOST_VARIANTS:
        raise InputError(f"these sizes make {count} sets, and a bundle has from 1 to {_MOST_VARIANTS}.")
    checked = (
        signature.check_sizes(dict(zip(symbols, row, strict=True))) for row in itertools.product(*options)
    )
    return iter({format_sizes(own): own for own in checked}.values())


def _check(engine: Engine) -> None:
    library()
    if not isinstance(engine.model, Tracer):
        raise Error(
            "this plan was loaded from an exported folder, whose operations are opaque. Bundle the original."
        )
    if engine.placement.mesh is not None:
        raise Error("a bundle runs on one processor. Bundle a plan that was made without a mesh.")
    if not kernels.available("machine"):
        raise Error(f"a bundle is made of native kernels, and the CPU runs on {kernels.status()}.")
