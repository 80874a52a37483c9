"""The module that `load` gives."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from jaxrt.errors import InputError
from jaxrt.onnx.ends import End
from jaxrt.onnx.program.interpreter import Interpreter
from jaxrt.onnx.program.nodes import Body
from jaxrt.onnx.program.support import is_random
from jaxrt.onnx.values import DataDependenceError, OperatorError, as_array, is_symbolic, is_tracing


class OnnxProgram:
    """All of a model but its variables. It never changes, so the copies of a model share it.

    It is no dataclass, which a plan would search and copy.
    """

    def __init__(
        self,
        body: Body,
        inputs: Sequence[End],
        outputs: Sequence[str],
        state: Mapping[str, str],
        constants: Mapping[str, np.ndarray],
        dtypes: Mapping[str, np.dtype[Any]],
        wanted: frozenset[str],
    ) -> None:
        self.body, self.inputs, self.outputs = body, tuple(inputs), tuple(outputs)
        self.state, self.constants, self.wanted = state, constants, wanted
        self.dtypes = dtypes
        """For each value that a variable holds, the dtype in the file."""
        self.attributes = {name: _attribute(name, dtypes) for name in dtypes}
        self.is_random = is_random(body)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{len(self.body.nodes):,} ONNX nodes>"


class OnnxModel(nnx.Module, pytree=False):
    """An ONNX graph as a Flax module. Each variable is an attribute, under its name in the file."""

    def __init__(self, program: OnnxProgram, variables: Mapping[str, nnx.Variable[Any]]) -> None:
        self._program = program
        for name, variable in variables.items():
            setattr(self, program.attributes[name], variable)
        if program.is_random:
            self.rngs = nnx.Rngs(0)

    @property
    def inputs(self) -> dict[str, str]:
        """The spec of each argument, by name, in the file's order. A named dimension is a symbol."""
        return {end.name: end.spec() for end in self._program.inputs}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the results, in order."""
        return self._program.outputs

    def __call__(self, *inputs: Any) -> Any:
        """An array for one output, and else a tuple. A sequence is a list, and an empty optional `None`."""
        program = self._program
        if len(inputs) != len(program.inputs):
            names = ", ".join(end.name for end in program.inputs)
            raise InputError(
                f"the model takes {len(program.inputs)} inputs ({names}), and got {len(inputs)}."
            )
        held = {name: getattr(self, attribute).get_value() for name, attribute in program.attributes.items()}
        key = self.rngs() if program.is_random else None
        # An eager call computes in the declared dtypes, so that an integer too large for JAX's is noticed.
        with contextlib.nullcontext() if is_tracing() else jax.enable_x64(True):
            made = _outputs(program, held, inputs, key)
        results = {name: _result(name, x) for name, x in zip(program.body.outputs, made, strict=True)}
        for name, output in program.state.items():
            old, new = held[name], results[output]
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise InputError(
                    f"the state {name!r} is {old.dtype}{list(old.shape)}, and its next value {output!r} is "
                    f"{new.dtype}{list(new.shape)}. State keeps its shape: "
                    "give it in `inputs=` as it will stay."
                )
        for name, output in program.state.items():
            getattr(self, program.attributes[name]).set_value(results[output])
        outputs = tuple(results[name] for name in program.outputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _outputs(program: OnnxProgram, held: Mapping[str, Any], inputs: Sequence[Any], key: Any) -> list[Any]:
    values = {name: _widened(array, program.dtypes[name]) for name, array in held.items()}
    values |= program.constants
    values |= {end.name: end.accept(x) for end, x in zip(program.inputs, inputs, strict=True)}
    keys = map(functools.partial(jax.random.fold_in, key), itertools.count())
    interpreter = Interpreter(program.wanted, keys.__next__)
    try:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return interpreter.evaluate(program.body, values, *map(values.get, program.body.inputs))
    except DataDependenceError as error:
        if any(is_symbolic(size) for x in jax.tree.leaves(inputs) for size in np.shape(x)):
            raise InputError(f"it needs fixed sizes, or else {error}") from error
        raise


def _widened(array: Any, dtype: np.dtype[Any]) -> Any:
    return array.astype(jax.dtypes.canonicalize_dtype(dtype)) if dtype.itemsize == 8 else array


def _attribute(name: str, names: Collection[str]) -> str:
    """A name that the class or Flax uses gets an underscore after it."""
    attribute = f"value{name}" if name.startswith(("_pytree__", "_object__")) else name
    while hasattr(OnnxModel, attribute) or attribute in ("_program", "rngs") or name != attribute in names:
        attribute += "_"
    return attribute


def _result(name: str, value: Any) -> Any:
    def narrow(x: Any) -> Any:
        is_wide = isinstance(x, jax.Array) and x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
        return as_array(np.asarray(x) if is_wide else x)

    try:
        return jax.tree.map(narrow, value)
    except OperatorError as error:
        raise OperatorError(f"cannot give the output {name!r}: {error}") from None


def input_names(model: OnnxModel) -> list[str]:
    """The keys of `model.inputs`, even if one of them has no spec."""
    return [end.name for end in model._program.inputs]
