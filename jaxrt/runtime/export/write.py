"""From a plan to an artifact."""

from collections.abc import Mapping
from typing import Any

from jaxrt.errors import Error, InputError
from jaxrt.formats.saved.artifact import Artifact
from jaxrt.runtime.capture.tracer import Tracer
from jaxrt.runtime.engine import Engine
from jaxrt.runtime.export.encoding import encode_dtype, encode_structure, has_named_tuples
from jaxrt.runtime.export.module import store
from jaxrt.runtime.export.streams import encode_stream, stored_steps
from jaxrt.runtime.export.turns import ranges, store_turn
from jaxrt.runtime.moment import Runner
from jaxrt.runtime.streaming.runner import Streams


def to_artifact(runner: Runner, sizes: Mapping[str, Any]) -> Artifact:
    _check(engine := runner.engine)
    signature = engine.model.signature
    signature.check_sizes(dict.fromkeys(sizes, 1))
    version = 3 if isinstance(runner, Streams) else 2 if has_named_tuples(signature.structure) else 1
    modules: dict[str, bytes] = {}
    state = {f"tensors/{name}": leaf for name, leaf in engine.tensors.items()}

    def keep(module: bytes, facts: dict[str, Any]) -> dict[str, Any]:
        modules[name := f"program-{len(modules)}.stablehlo"] = module
        return {"module": name, **facts}

    facts: dict[str, Any] = {
        "inputs": encode_structure(signature.structure, records=False),
        "specs": [[encode_dtype(spec.dtype), list(map(str, spec.dims))] for spec in signature.specs],
        "weights": {name: encode_dtype(leaf.dtype) for name, leaf in engine.weights.structs.items()},
        "tensors": {name: encode_dtype(leaf.dtype) for name, leaf in engine.tensors.items()},
        "random": sorted(engine.model.random),
    }
    if not isinstance(runner, Streams):
        limits = engine.buckets.limits if engine.buckets else {}
        sizes = {**{symbol: range(1, listed[-1] + 1) for symbol, listed in limits.items()}, **sizes}
        facts["turns"] = [keep(*store_turn(engine, covered)) for covered in ranges(signature.symbols, sizes)]
        return Artifact(facts, modules, engine.weights, state, version)
    facts |= {"symbol": runner.symbol, "streams": []}
    for covered in ranges([symbol for symbol in signature.symbols if symbol != runner.symbol], sizes):
        if loose := [symbol for symbol, (low, high) in covered.items() if low != high]:
            raise InputError(
                "a stream is exported at fixed sizes of all but time. "
                f"Name them, as in export(path, {loose[0]}=1)."
            )
        variant = runner.variant({symbol: low for symbol, (low, _) in covered.items()})
        pulsed, prefix = variant.pulsed, f"states/{len(facts['streams'])}/"
        state.update((prefix + name, leaf) for name, leaf in pulsed.states.items())
        programs = [
            {
                "pulses": step.pulses,
                "flush": step.flush,
                "holds": step.holds,
                **keep(*store(pulsed.steps[step])),
            }
            for step in stored_steps(pulsed.schedule)
        ]
        facts["streams"].append(
            {
                "sizes": variant.sizes,
                "outputs": encode_structure(variant.structure, records=True),
                "states": {name: encode_dtype(leaf.dtype) for name, leaf in pulsed.states.items()},
                "steps": programs,
                **encode_stream(pulsed),
            }
        )
    return Artifact(facts, modules, engine.weights, state, version)


def _check(engine: Engine) -> None:
    if not isinstance(engine.model, Tracer):
        raise Error("this plan was itself loaded from an artifact. Copy that folder, or export the original.")
    if engine.placement.mesh is not None:
        raise Error(
            "an exported plan runs on one device. Export a plan that was made without a mesh, "
            "of a function that names none."
        )
    if engine.target.weight_dtype or engine.target.compute_dtype:
        raise Error(
            "an artifact holds the model as written. Export a plan without weight_dtype and compute_dtype."
        )
