"""ONNX's standard backend interface: `prepare(model).run(inputs)`. It computes in the declared dtypes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from flax import nnx
from onnx.backend import base

from jaxrt.errors import Error, InputError
from jaxrt.onnx.loading import load
from jaxrt.onnx.model import OnnxModel, input_names
from jaxrt.onnx.values import DataDependenceError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_PLATFORMS = {"CPU": "cpu", "CUDA": "gpu"}


class PreparedModel(base.BackendRep):
    """Compiles the model for each set of shapes. One whose shapes depend on data is run node by node."""

    def __init__(self, model: OnnxModel, device: Any) -> None:
        self._model, self._device = model, device
        definition, self._state = nnx.split(model, graph=True)
        self._compiled: Any = jax.jit(lambda state, inputs: nnx.merge(definition, state)(*inputs))

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs in order, and by name. `inputs` is a list, a dict by name, or the only array."""
        names = input_names(self._model)
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise InputError(f"the model takes the inputs {names}, and was given {list(inputs)}.")
            inputs = [inputs[name] for name in names]
        inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        with jax.enable_x64(True), jax.default_device(self._device):
            results = self._results(inputs)
        outputs = self._model.outputs
        arrays = jax.tree.map(np.asarray, (results,) if len(outputs) == 1 else results)
        return tuple.__new__(base.namedtupledict("Outputs", outputs), arrays)

    def _results(self, inputs: list[Any]) -> Any:
        if self._compiled:
            try:
                return self._compiled(self._state, inputs)
            except DataDependenceError:
                self._compiled = None
        return self._model(*inputs)


def prepare(
    model: onnx.ModelProto | str | os.PathLike[str], device: str = "CPU", **options: Any
) -> PreparedModel:
    """Loads a model for `"CPU"`, `"CUDA"` or `"CUDA:1"`. As in other backends, `options` are not used."""
    if (found := _device(device)) is None:
        raise Error(f"JAX has no device {device!r} here. Pass 'CPU'.")
    with jax.enable_x64(True), jax.default_device(found):
        return PreparedModel(load(model), found)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """Runs one node on the inputs that it names, at the newest opset or at `opset_version`."""
    given = dict(zip(filter(None, node.input), inputs, strict=True))
    ins, outs = ([onnx.ValueInfoProto(name=n) for n in names if n] for names in (given, node.output))
    opset = onnx.helper.make_opsetid(
        node.domain, options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    )
    graph = onnx.helper.make_graph([node], "node", ins, outs)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), given, device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` takes the model."""
    try:
        prepare(model, device)
    except Error:
        return False
    return True


def supports_device(device: str) -> bool:
    return _device(device) is not None


def _device(name: str) -> Any:
    kind, _, index = name.partition(":")
    try:
        return jax.devices(_PLATFORMS[kind])[int(index or 0)]
    except (LookupError, RuntimeError, ValueError):
        return None
