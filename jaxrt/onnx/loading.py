"""From a file to a model."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from flax import nnx

from jaxrt.errors import Error, nearest
from jaxrt.formats.io.limits import MAX_UNSTORED_BYTES, blame
from jaxrt.onnx.ends import End
from jaxrt.onnx.model import OnnxModel, OnnxProgram
from jaxrt.onnx.program.build import BodyBuilder, opsets_of, pruned, with_arrays
from jaxrt.onnx.program.demand import demanded
from jaxrt.onnx.program.source import OnnxFile
from jaxrt.onnx.program.support import check_support
from jaxrt.onnx.values import OperatorError, narrowed

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MADE_UP = re.compile(r"const|[/:]|^\d+$|^(val|scalar|ortshared)_", re.IGNORECASE)
"""The names that exporters give to the numbers in a model's code."""
_LEAST_WEIGHT = 64


def load(
    source: str | os.PathLike[str] | onnx.ModelProto,
    *,
    inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> OnnxModel:
    """An ONNX model as an `nnx.Module`, whose float initializers are its parameters.

    Args:
        source: A path, an `hf://owner/name/file.onnx` address, or a `ModelProto`.
        inputs: Specs by name, such as `{"x": "f32[1,T,80]"}`, over what the file declares.
        outputs: The names wanted, inner values too. Nodes that they do not need are dropped.
        state: Input name to output name. Each pair becomes a variable that starts at zero, and leaves the
            inputs and the outputs.
        constants: Input name to a fixed value, which leaves the inputs.

    A damaged file is a `CheckpointError`. Everything that is not implemented is listed in one `Error`, before
    any weight is read.
    """
    label = "the model" if isinstance(source, onnx.ModelProto) else source
    try:
        with OnnxFile(source) as file, blame(label):
            return _model(file, dict(inputs or {}), outputs, dict(state or {}), dict(constants or {}))
    except OperatorError as error:
        raise OperatorError(f"cannot load {label}: {error}") from None


def _model(
    file: OnnxFile,
    specs: dict[str, Any],
    outputs: Sequence[str] | None,
    state: dict[str, str],
    fixed: dict[str, Any],
) -> OnnxModel:
    proto = file.parse()
    declared = {info.name: info for info in proto.graph.input}
    for option, names in {"inputs": specs, "state": state, "constants": fixed}.items():
        _check_names(f"`{option}=`", names, "input", declared)
    for name in state.keys() & fixed.keys():
        raise Error(f"the input {name!r} is in both `state=` and `constants=`. Keep it in one.")

    builder = BodyBuilder(proto.functions)
    whole = builder.main(proto.graph, opsets_of(proto.opset_import), [*specs, *state, *fixed])
    values = {*whole.inputs, *builder.stored, *(name for node in whole.nodes for name in node.outputs)} - {""}
    shown = [name for name in whole.outputs if name not in state.values()] if outputs is None else outputs
    shown = [shown] if isinstance(shown, str) else list(shown)
    _check_names("`outputs=`", shown, "value", values)
    _check_names("`state=`", state.values(), "value", values)
    body = pruned(whole, list(dict.fromkeys([*shown, *state.values()])))
    check_support(body)

    ends = {name: End.declared(declared[name]) for name in body.inputs}
    ends |= {name: ends[name].overridden(spec) for name, spec in specs.items()}
    wanted = demanded(body, ends.keys() - fixed.keys())
    constants = {name: _fixed(ends.pop(name), value) for name, value in fixed.items()}
    dtypes: dict[str, Any] = {name: ends[name].dtype for name in state}
    variables: dict[str, nnx.Variable[Any]] = {name: nnx.Variable(_zeros(ends.pop(name))) for name in state}
    # Some exporters write every weight as a Constant.
    learned = builder.initializers if _has_weights(builder) else builder.stored.keys()
    for name in body.captures:
        array = file.read(name, builder.stored[name])
        if name in learned and name not in wanted and (kind := _variable_for(name, array)):
            variables[name], dtypes[name] = kind(jax.device_put(narrowed(array))), array.dtype
        else:
            constants[name] = array
    program = OnnxProgram(
        with_arrays(body, file.read), list(ends.values()), shown, state, constants, dtypes, wanted
    )
    return OnnxModel(program, variables)


def _check_names(option: str, names: Iterable[str], what: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            listed = f" It has {', '.join(map(repr, known))}." if len(known) <= 12 else ""
            hint = nearest(str(name), known) or listed
            raise Error(f"{option} names {name!r}, which is no {what} of the model.{hint}")


def _has_weights(builder: BodyBuilder) -> bool:
    tensors: list[Any] = [builder.stored[name] for name in builder.initializers]
    return any(np.prod(tensor.dims, dtype=float) >= _LEAST_WEIGHT for tensor in tensors)


def _variable_for(name: str, array: np.ndarray) -> type[nnx.Variable[Any]] | None:
    """What holds a stored tensor, unless it is part of the program. Quantized weights are not trained."""
    if array.dtype.name in _FLOATS:
        return nnx.Param if array.size and (array.ndim or not _MADE_UP.search(name)) else None
    return nnx.Variable if array.size >= _LEAST_WEIGHT and array.dtype.name not in ("int64", "bool") else None


def _fixed(end: End, value: Any) -> Any:
    if end.dims is not None and np.ndim(value) == 0 and set(end.dims) <= {"1"}:
        value = (
            np.reshape(value, (1,) * len(end.dims)) if hasattr(value, "dtype") else _nested(value, end.dims)
        )
    return end.accept(np.asarray(value) if isinstance(value, jax.Array) else value)


def _nested(value: Any, dims: Sequence[str]) -> Any:
    return [_nested(value, dims[1:])] if dims else value


def _zeros(end: End) -> jax.Array:
    if end.dtype is None or end.dims is None or not all(map(str.isdecimal, end.dims)):
        found = "no tensor's shape" if end.dims is None else f"the open sizes {end.spec()}"
        raise Error(f"the state {end.name!r} has {found}. Give it fixed ones with `inputs=`.")
    shape = tuple(map(int, end.dims))
    if np.prod(shape, dtype=float) * end.dtype.itemsize > 64 * MAX_UNSTORED_BYTES:
        raise Error(f"the state {end.name!r} is {end.spec()}, over the limit of 16 GiB.")
    return jnp.zeros(shape, jax.dtypes.canonicalize_dtype(end.dtype))
