"""Checks the plan of an ONNX file against ONNX Runtime, and finds the node at which they part."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.cli.build import load_onnx, read_constants
from jaxrt.cli.config import Config
from jaxrt.cli.io.outputs import Named, named
from jaxrt.cli.plans import faults
from jaxrt.cli.plans.peer import Peer, reads
from jaxrt.cli.plans.subject import Subject
from jaxrt.errors import InputError
from jaxrt.tensor import Spec

_PEER = "ONNX Runtime"
_TURNS = 3
"""For a model with state, since a first turn from zeros hides much."""


def against_onnxruntime(subject: Subject, arrays: Sequence[Any], tolerance: float) -> list[str]:
    """Prints what agrees, and returns a line for each problem.

    The outputs are the compiled plan's. Inner values are those of an eager call, which has every node.
    """
    config, outputs = _config(subject), subject.outputs or ()
    state, given = config.model.state, dict(zip(subject.names, arrays, strict=True))
    peer, session = Peer(str(config.model.onnx), [*outputs, *state.values()]), subject.plan.session()
    constants = read_constants(config.model)
    if state:
        specs = _stateless(config, list(state.values())).inputs
        shapes = {name: Spec.of(specs[name]).at({}) for name in state}
        given |= {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}

    turns = _TURNS if state else 1
    for turn in range(1, turns + 1):
        got, theirs = named(session.run(*arrays), outputs), peer.run(given | constants)
        inner = [name for node in peer.nodes for name in node.output if _fits(theirs.get(name))]
        model = _stateless(config, inner or outputs)
        ours = named(model(*(given[name] for name in model.inputs)), model.outputs)
        other = f"{_PEER} in turn {turn}" if state else _PEER
        problems = faults.differences(other, got, theirs, tolerance)
        if node := _first_node(peer, ours, theirs, other, tolerance):
            return [*problems, node]
        if problems:
            return [*problems, "every node agrees, so suspect a lossy mode, or how the plan is compiled"]
        given |= {name: theirs[output] for name, output in state.items()}
    print(f"against {_PEER}, all {len(inner):,} values of {len(peer.nodes):,} nodes agree")
    return []


def _config(subject: Subject) -> Config:
    if not (subject.config and subject.config.model.onnx):
        raise InputError("--onnxruntime needs an ONNX file, or a config that names one as `onnx:`.")
    if subject.config.model.checkpoint or subject.config.train:
        raise InputError(
            "--onnxruntime runs the file's own weights, and this config replaces them. Name the file itself."
        )
    return subject.config


def _stateless(config: Config, outputs: Sequence[str]) -> Any:
    section = config.model.model_copy(update={"outputs": list(outputs), "state": {}})
    return load_onnx(section, config.inputs or {})


def _fits(value: Any) -> bool:
    """Whether JAX can hold it. Shape arithmetic has numbers such as 2**63 - 1, for "to the end"."""
    if value is None or value.dtype.kind not in "iu":
        return value is not None
    return bool(np.array_equal(value.astype(jax.dtypes.canonicalize_dtype(value.dtype)), value))


def _first_node(peer: Peer, ours: Named, theirs: Named, other: str, tolerance: float) -> str:
    wrong = {name for name, x in ours.items() if not faults.are_close(x, theirs[name], tolerance)}
    for node in peer.nodes:
        if wrong.isdisjoint(reads(node)) and (name := next((x for x in node.output if x in wrong), None)):
            (problem,) = faults.differences(other, {name: ours[name]}, theirs, tolerance)
            return f"the first node that differs is {node.name or name!r} ({node.op_type}): {problem}"
    return ""
