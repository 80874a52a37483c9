"""A session's state as bytes, which a bundle reads and writes too (csrc/engine/state.cc)."""

import hashlib
import struct
import weakref
from collections.abc import Mapping
from importlib.metadata import distributions
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrt.errors import CheckpointError
from jaxrt.graph import inline, prune
from jaxrt.graph.digest import digest
from jaxrt.native.words import WordWriter, checksum
from jaxrt.runtime.capture.model import Model
from jaxrt.runtime.capture.tracer import Tracer
from jaxrt.runtime.engine import Engine
from jaxrt.runtime.moment import Moment, Runner
from jaxrt.runtime.placement import to_host
from jaxrt.runtime.pure import ADDED
from jaxrt.runtime.state import SessionState, counter
from jaxrt.runtime.streaming.job import received
from jaxrt.runtime.streaming.runner import Streams
from jaxrt.tensor.keys import is_key, unwrap_key, wrap_key

VERSION = 1
_MAGIC, _HEAD, _FACTS = b"JAXRTSTA", struct.Struct("<8sqQ"), struct.Struct("<QQQ6q")
_TRACERS = ("jax", "flax", "jaxrt")
_MODELS: weakref.WeakKeyDictionary[Model, int] = weakref.WeakKeyDictionary()


class _Facts(NamedTuple):
    identity: int
    weights: int
    model: int
    turns: int
    pulses: int
    waiting: int
    has_ended: int
    is_given: int
    size_count: int


def saved_leaves(moment: Moment) -> dict[str, jax.ShapeDtypeStruct]:
    """The leaves that the bytes hold, in order."""
    held = {ADDED + name for name in moment.stream.variant.pulsed.held} if moment.stream else ()
    return {name: like for name, like in moment.packing.leaves.items() if name not in held}


def identity(moment: Moment) -> int:
    """Differs between plans whose states mean different things."""
    leaves = [(name, str(like.dtype), like.shape) for name, like in saved_leaves(moment).items()]
    variant = moment.stream and moment.stream.variant
    return _word(repr((leaves, variant and (int(variant.fingerprint), variant.sizes))))


def weights_identity(engine: Engine) -> int:
    return _word(engine.weights.digest)


def unsized_identity(moment: Moment) -> int:
    """Stands for `identity` in a new stream, whose first push may still choose any sizes."""
    variant = moment.stream.variant
    leaves = [(name, str(like.dtype), like.shape) for name, like in variant.engine.structs.items()]
    return _word(repr((leaves, variant.schedule.pulse, variant.schedule.limit)))


def model_identity(engine: Engine) -> int:
    """The low half tells apart models with equal leaves, by their graphs. 0 if a graph has no digest.

    Graphs are equal only where they were traced alike, so the high half says how this one was.
    """
    if not isinstance(model := engine.model, Tracer) or engine.placement.mesh is not None:
        return 0
    if model not in _MODELS:
        graph = digest(prune(inline(model.trace(model.example).graph)))
        versions = [{found.version for found in distributions(name=name)} for name in _TRACERS]
        setting = [*map(sorted, versions)], engine.placement.platform, str(model.signature), model.example
        high = _word(repr(setting)) >> 32 | 1
        _MODELS[model] = high << 32 | _word(graph) >> 32 if graph else 0
    return _MODELS[model]


def to_bytes(moment: Moment, engine: Engine) -> bytes:
    place, leaves = moment.stream, moment.packing.unpack(moment.buffers)
    if not place and moment.inputs:
        raise CheckpointError("this state is in the middle of a walk. Finish the turn, and freeze it then.")
    if place and place.kept_from > place.pulses:
        raise CheckpointError(
            "this stream was truncated, or saved by an earlier jaxrt, and lacks its last frames. "
            f"Push {(place.kept_from - place.pulses) * place.variant.schedule.pulse} more first."
        )
    is_unsized = bool(place and place.variant.sizes) and _is_new(moment)
    body = WordWriter().add((unsized_identity if is_unsized else identity)(moment))
    body.add(weights_identity(engine), model_identity(engine), moment.turns)
    if place and not is_unsized:
        waiting, sizes = received(moment) - place.pulses * place.variant.schedule.pulse, place.variant.sizes
        is_given = any(index not in place.variant.fed for index in moment.inputs)
        body.add(place.pulses, waiting, place.ended, is_given).numbers(sizes.values())
    else:
        body.add(0, 0, False, False).numbers(())
    for array in (
        *(leaves[name] for name in (engine.tensors if is_unsized else saved_leaves(moment))),
        *(x for _, x in sorted(moment.inputs.items())),
    ):
        body.raw(to_host(array).tobytes())
    return _HEAD.pack(_MAGIC, VERSION, checksum(words := body.words())) + words.tobytes()


def _is_new(stream: Moment) -> bool:
    is_empty = not (received(stream) or stream.inputs or stream.stream.ended)
    return is_empty and max(stream.sizes.values()) < 0


def from_bytes(data: bytes, runner: Runner, check_weights: bool) -> Moment:
    facts, rest = _opened(memoryview(data).cast("B"))
    start, inputs, sizes = runner.start(), {}, dict[str, int]()
    if isinstance(runner, Streams) and facts.size_count == len(runner.example.sizes) <= len(rest) // 8:
        sizes = dict(
            zip(runner.example.sizes, np.frombuffer(rest, "<i8", facts.size_count).tolist(), strict=True)
        )
        start, rest = runner.start(runner.variant_for(sizes)), rest[8 * facts.size_count :]
    is_unsized = bool(start.stream) and facts.identity == unsized_identity(start)
    if not is_unsized and facts.identity != identity(start):
        raise CheckpointError(
            "the state is of another model, pulse or capacity. Use the plan that it came from."
        )
    if check_weights and facts.weights != weights_identity(runner.engine):
        raise CheckpointError(
            "the state was saved with other weights than this plan has. Use the weights that it was saved "
            "with, or pass check_weights=False to carry its state over to these."
        )
    if check_weights and 0 < facts.model ^ model_identity(runner.engine) < 1 << 32:
        raise CheckpointError(
            "the state is of another model, which has the same leaves. Use the plan that it came from, "
            "or pass check_weights=False to carry its state over to this one."
        )
    if is_unsized:
        state = runner.show(start)
        state.tensors, state.turns = _arrays(runner.engine.structs, rest), counter(facts.turns)
        state.resolved_symbols = dict.fromkeys(runner.signature.symbols, counter(-1))
        return runner.resume(state, "the state")
    if start.stream:
        variant = start.stream.variant
        _require(0 <= facts.waiting < variant.schedule.pulse, "its position is out of range")
        chunk = enumerate(variant.frames(facts.waiting))
        inputs = {i: x for i, x in chunk if (facts.waiting if i in variant.fed else facts.is_given)}
    leaves = _arrays({**saved_leaves(start), **inputs}, rest)
    state = SessionState(
        {index: leaves[index] for index in inputs},
        {symbol: counter(sizes.get(symbol, -1)) for symbol in runner.signature.symbols},
        {name: leaves[name] for name in runner.engine.tensors},
        turns=counter(facts.turns),
    )
    if start.stream:
        state.states = {name: leaves[ADDED + name] for name in variant.pulsed.states}
        state.states |= {"ended": np.bool_(facts.has_ended), "fingerprint": variant.fingerprint}
    return runner.resume(state, "the state")


def _opened(data: memoryview) -> tuple[_Facts, memoryview]:
    if not _MAGIC.startswith(data[:8].tobytes()):
        raise CheckpointError("these bytes are not a saved state. Get one from to_bytes().")
    _require(len(data) >= _HEAD.size + _FACTS.size, "it is cut short")
    _, version, expected = _HEAD.unpack_from(data)
    if version > VERSION:
        raise CheckpointError(
            f"the state has format version {version}, and this jaxrt reads up to {VERSION}. Upgrade jaxrt."
        )
    body = data[_HEAD.size :]
    _require(
        version == VERSION and not len(body) % 8 and checksum(body) == expected,
        "it is cut short, or has changed",
    )
    return _Facts(*_FACTS.unpack_from(body)), body[_FACTS.size :]


def _arrays(types: Mapping[Any, jax.ShapeDtypeStruct], data: memoryview) -> dict[Any, Any]:
    arrays, at = {}, 0
    for name, like in types.items():
        raw = jax.eval_shape(unwrap_key, like) if is_key(like) else like
        size = raw.size * raw.dtype.itemsize
        _require(at + size <= len(data), "it has the wrong size")
        array = np.frombuffer(data[at : at + size], raw.dtype).reshape(raw.shape)
        arrays[name], at = wrap_key(array, like.dtype) if is_key(like) else array, at + size + -size % 8
    _require(at == len(data), "it has the wrong size")
    return arrays


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the state is damaged: {problem}. Copy it again, or write it anew.")


def _word(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
