"""From an artifact to a plan's runner. Nothing here needs Flax or the model's source."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxrt.errors import Error, InputError
from jaxrt.formats.saved.artifact import Artifact
from jaxrt.optimize import Target
from jaxrt.pulse.pulsed import Ending, Pulsed, Step, Table
from jaxrt.runtime.capture.model import Trace
from jaxrt.runtime.compile.weights import Weights
from jaxrt.runtime.engine import Engine
from jaxrt.runtime.export.encoding import StoredSignature, decode_dtype, decode_structure
from jaxrt.runtime.export.module import Stored
from jaxrt.runtime.export.streams import decode_stream
from jaxrt.runtime.export.turns import load_turn
from jaxrt.runtime.placement import Placement
from jaxrt.runtime.streaming.runner import Streams
from jaxrt.runtime.turns import Turns
from jaxrt.tensor import Signature, Spec, format_sizes
from jaxrt.tensor.keys import wrap_key
from jaxrt.tensor.symbols import Dim


def from_artifact(artifact: Artifact, device: Any) -> Turns | Streams:
    facts, placement = artifact.facts, Placement.of(device)

    def placed(arrays: Mapping[str, Any], prefix: str, dtypes: Mapping[str, str]) -> dict[str, Any]:
        # These arrays were read just now, so the device may take them over without a copy.
        return {n: jax.device_put(x, placement.whole) for n, x in _typed(arrays, prefix, dtypes).items()}

    weights = Weights(placed(artifact.weights, "", facts["weights"]), placement)
    tensors = placed(artifact.state, "tensors/", facts["tensors"])
    structs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in {**weights, **tensors}.items()}
    model = _Exported(artifact, structs)
    engine = Engine(model, placement, Target(placement.platform), weights, tensors)
    if "streams" in facts:
        source = _Streams(artifact, model.signature, structs, engine)
        return Streams(engine, source, facts["symbol"], facts["streams"][0]["sizes"])
    return Turns(engine)


class _Exported:
    """The `Model` of an artifact."""

    def __init__(self, artifact: Artifact, leaves: Mapping[str, Any]) -> None:
        facts = artifact.facts
        specs = (Spec(decode_dtype(dtype), tuple(map(Dim.parse, dims))) for dtype, dims in facts["specs"])
        self.signature: Signature = StoredSignature(decode_structure(facts["inputs"]).unflatten(specs))
        self.example: Mapping[str, int] = dict.fromkeys(self.signature.symbols, 1)
        self.objects: Sequence[str] = ()
        self.random = frozenset(facts["random"])
        self._leaves, self._state = leaves, {name: leaves[name] for name in facts["tensors"]}
        self._programs = [
            Stored(artifact.modules[entry["module"]], entry) for entry in facts.get("turns", ())
        ]

    def trace(self, sizes: Mapping[str, int]) -> Trace:
        return load_turn(self._programs, sizes, self._leaves, self._state, self.signature.at(sizes))

    def extract(self, name: str | None, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """The classes are gone, so an object is its leaves by name."""
        if name is None or name in leaves:
            return dict(leaves) if name is None else leaves[name]
        found = {key.removeprefix(f"{name}."): x for key, x in leaves.items() if key.startswith(f"{name}.")}
        if not found:
            raise Error(f"the plan has no object named {name!r}.")
        return found


class _Streams:
    """The `PulsedFor` of an artifact."""

    def __init__(
        self, artifact: Artifact, signature: Signature, leaves: Mapping[str, Any], engine: Engine
    ) -> None:
        facts, symbol = artifact.facts, artifact.facts["symbol"]
        self._variants: dict[str, tuple[Pulsed, Any]] = {}
        self._pinned, self._weights = {}, weakref.ref(engine.weights)
        for index, entry in enumerate(facts["streams"]):
            modules = {
                Step(s["pulses"], flush=s["flush"], holds=s.get("holds", False)): Stored(
                    artifact.modules[s["module"]], s
                )
                for s in entry["steps"]
            }

            def frames(length: int, sizes: Mapping[str, int] = entry["sizes"]) -> list[Any]:
                return signature.at({**sizes, symbol: length})

            states = _typed(artifact.state, f"states/{index}/", entry["states"])
            stream = decode_stream(symbol, entry, modules, states, leaves, frames)
            self._variants[format_sizes(entry["sizes"])] = stream, decode_structure(entry["outputs"])
            self._pinned.update({name: _leaf(engine, name) for name in stream.pinned})

    def __call__(self, engine: Engine, sizes: Mapping[str, int]) -> tuple[Pulsed, Any]:
        for name, value in self._pinned.items():
            if not (_leaf(engine, name) == value).all():
                raise Error(
                    f"the exported stream is right only for the {name!r} that it has. Export it anew."
                )
        if format_sizes(sizes) not in self._variants:
            raise InputError(
                f"the stream was exported for {list(self._variants)}, not {format_sizes(sizes)}."
            )
        stream, structure = self._variants[format_sizes(sizes)]
        return stream if engine.weights is self._weights() else _untried(stream), structure


def _untried(stream: Pulsed) -> Pulsed:
    """The stream for other weights. An artifact cannot run its trials again, so their endings warn."""

    def ending(length: int) -> Ending | str:
        if isinstance(row := stream.endings[length], Ending) and row.tried:
            warnings.warn(
                f"the model has other operations at a length of {length}, where the stream was checked "
                "only on the exported weights. Give the new weights to the original plan, and export that.",
                stacklevel=2,
            )
        return row

    return replace(stream, endings=Table(ending))


def _leaf(engine: Engine, name: str) -> Any:
    return engine.weights[name] if name in engine.weights else engine.tensors[name]


def _typed(arrays: Mapping[str, Any], prefix: str, dtypes: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: wrap_key(arrays[prefix + name], decode_dtype(dtype))
        if dtype.startswith("key:")
        else arrays[prefix + name]
        for name, dtype in dtypes.items()
    }
