"""Runs a `Body`: shape arithmetic in NumPy, and the rest in JAX."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.graph.source import labelled
from jaxrt.onnx.program.demand import demanded
from jaxrt.onnx.program.functions import expanded
from jaxrt.onnx.program.nodes import Body, OnnxNode
from jaxrt.onnx.program.support import operator_of
from jaxrt.onnx.table import Operator, Role
from jaxrt.onnx.values import OperatorError, as_array, is_known, is_symbolic, known, settled

_SMALL = 16
"""Known values up to this size are computed on at trace time, even if no shape needs the result."""


@dataclass(frozen=True)
class Interpreter:
    wanted: Collection[str]
    """The values that stay known if they can."""
    keys: Callable[[], jax.Array] | None = None

    def evaluate(self, body: Body, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        """The outputs of `body`, whose captures are in `outer`."""
        if len(inputs) != len(body.inputs):
            raise ValueError(f"its graph takes {len(body.inputs)} inputs, and is given {len(inputs)}")
        values = {name: outer[name] for name in body.captures} | dict(zip(body.inputs, inputs, strict=True))
        last = {name: node for node in body.nodes for name in node.reads}
        for name in body.outputs:
            last.pop(name, None)
        for node in body.nodes:
            arguments = [values[name] if name else None for name in node.inputs]
            try:
                with labelled(str(node), node.name):
                    values.update(self._results(node, arguments, values))
            except Exception as error:
                if hasattr(error, "node") or isinstance(error, MemoryError):
                    raise
                raise _blamed(error, node, arguments) from error
            for name in node.reads:
                if last.get(name) is node:
                    values.pop(name, None)
        return [values[name] for name in body.outputs]

    def _results(self, node: OnnxNode, arguments: Sequence[Any], values: Mapping[str, Any]) -> dict[str, Any]:
        if not (meaning := operator_of(node)):
            body, constants = expanded(node, arguments)
            wanted = demanded(body, (name for name in body.inputs if not is_known(values[name])))
            results = replace(self, wanted=wanted).evaluate(body, constants, *map(values.get, body.inputs))
            return dict(zip(body.outputs, results, strict=True))
        keywords = {
            key: functools.partial(self.evaluate, value, values) if isinstance(value, Body) else value
            for key, value in node.attributes.items()
        }
        supplied = {"outputs": len(node.outputs), "opset": node.opset}
        keywords |= {key: value for key, value in supplied.items() if key in meaning.parameters}
        if "key" in meaning.parameters and self.keys:
            keywords["key"] = self.keys()
        is_wanted = not node.bodies or "xp" in meaning.parameters
        is_wanted &= any(name in self.wanted for name in node.outputs)
        result = _apply(meaning, arguments, keywords, is_wanted)
        made = result if isinstance(result, tuple) else (result,)
        if len(made) < len(node.outputs):
            raise OperatorError(f"it gives {len(made)} outputs here, and the node has {len(node.outputs)}.")
        return {name: settled(value) for name, value in zip(node.outputs, made, strict=False) if name}


def _apply(meaning: Operator, arguments: Sequence[Any], keywords: dict[str, Any], is_wanted: bool) -> Any:
    """Calls the function: with NumPy, or with JAX at trace time, or with JAX for the program."""
    parameters = [p for index in range(len(arguments)) if (p := meaning.input_at(index))]
    given = [(p, meaning.roles[p.name], x) for p, x in zip(parameters, arguments, strict=True)]
    data = [x for _, role, x in given if role in ("array", "setting", "either") and x is not None]
    folds = "xp" in meaning.parameters

    def call(xp: Any) -> Any:
        inputs = [_default(p) if x is None else _converted(x, role, xp) for p, role, x in given]
        moved = {
            key: _converted(_tensor(keywords[key]), role, xp)
            for key, role in meaning.roles.items()
            if key in keywords
        }
        return meaning.function(*inputs, **{**keywords, **moved, **({"xp": xp} if folds else {})})

    if not all(map(is_known, data)):
        return call(jnp)
    is_small = not meaning.grows and all(x.size <= _SMALL and x.dtype.isbuiltin == 1 for x in data)
    if folds and (is_wanted or is_small):
        try:
            with np.errstate(all="ignore"):
                return call(np)
        except jax.errors.InconclusiveDimensionOperation:
            return call(jnp)  # The answer depends on the sizes, so the program computes it.
    if not is_wanted or any(map(is_symbolic, data)):
        return call(jnp)
    with jax.ensure_compile_time_eval():
        result = call(jnp)
    return jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), result)


def _converted(value: Any, role: Role, xp: Any) -> Any:
    match role:
        case "array":
            return value if xp is np else as_array(value)
        case "known":
            return known(value)
        case "ints":
            return known(value).reshape(-1).tolist()
        case "number":
            return known(value).item()
        case "setting" if is_symbolic(value) and xp is not np:
            return as_array(value)
    return value


def _default(parameter: inspect.Parameter) -> Any:
    return None if parameter.default is parameter.empty else parameter.default


def _tensor(attribute: Any) -> np.ndarray:
    array = np.asarray(attribute)
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)


def _blamed(error: Exception, node: OnnxNode, arguments: Sequence[Any]) -> Error:
    """A failure that other sizes may cure is an `InputError`, as a plan then tries others."""
    named: Error
    if isinstance(error, OperatorError):
        named = type(error)(f"cannot run {node}: {error}")
    else:
        reason = str(error).strip().split("\n")[0][:400].rstrip(".")
        found = ", ".join(map(_described, arguments))
        named = InputError(f"{node} fails on ({found}), with {type(error).__name__}: {reason}.")
    vars(named)["node"] = node.name
    return named


def _described(value: Any) -> str:
    if value is None or isinstance(value, list):
        return "nothing" if value is None else f"a sequence of {len(value)}"
    if is_known(value) and value.size <= 8 and value.dtype.kind in "iO":
        return str(value.tolist())
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"
