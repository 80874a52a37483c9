"""The module that `load` gives."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from jaxrt.errors import InputError
from jaxrt.onnx.ends import End
from jaxrt.onnx.program.interpreter import evaluate
from jaxrt.onnx.program.nodes import Body
from jaxrt.onnx.values import OperatorError, as_array


class OnnxProgram:
    """All of a model but its variables. It never changes, so the copies of a model share it."""

    def __init__(
        self,
        body: Body,
        inputs: Sequence[End],
        outputs: Sequence[str],
        state: Mapping[str, str],
        constants: Mapping[str, np.ndarray],
        attributes: Mapping[str, str],
        wanted: frozenset[str],
    ) -> None:
        self.body, self.inputs, self.outputs = body, tuple(inputs), tuple(outputs)
        self.state, self.constants, self.wanted = state, constants, wanted
        self.attributes = attributes
        """For each value that a variable holds, the model's attribute."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{len(self.body.nodes):,} ONNX nodes>"


class OnnxModel(nnx.Module, pytree=False):
    """An ONNX graph as a Flax module. Each variable is an attribute, under the name that the file gives it."""

    def __init__(self, program: OnnxProgram, variables: Mapping[str, nnx.Variable[Any]]) -> None:
        self._program = program
        for name, variable in variables.items():
            setattr(self, program.attributes[name], variable)

    @property
    def inputs(self) -> dict[str, str]:
        """The spec of each argument, by name, in the file's order. A named dimension is a symbol."""
        return {end.name: end.spec() for end in self._program.inputs}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the results, in order."""
        return self._program.outputs

    def __call__(self, *inputs: Any) -> Any:
        """An array for one output, and else a tuple. A sequence is a list, and an empty optional is `None`."""
        program = self._program
        if len(inputs) != len(program.inputs):
            names = ", ".join(end.name for end in program.inputs)
            raise InputError(
                f"the model takes {len(program.inputs)} inputs ({names}), and got {len(inputs)}."
            )
        values = {name: getattr(self, attribute)[...] for name, attribute in program.attributes.items()}
        values |= program.constants
        values |= {end.name: end.accept(x) for end, x in zip(program.inputs, inputs, strict=True)}
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            made = evaluate(program.body, values, program.wanted, *map(values.get, program.body.inputs))
        results = {name: _result(name, x) for name, x in zip(program.body.outputs, made, strict=True)}
        for name, output in program.state.items():
            old, new = values[name], results[output]
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise InputError(
                    f"the state {name!r} is {old.dtype}{list(old.shape)}, and its next value {output!r} is "
                    f"{new.dtype}{list(new.shape)}. State keeps its shape: give it in `inputs=` as it will stay."
                )
        for name, output in program.state.items():
            getattr(self, program.attributes[name]).set_value(results[output])
        outputs = tuple(results[name] for name in program.outputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _result(name: str, value: Any) -> Any:
    try:
        return as_array(value)
    except OperatorError as error:
        raise OperatorError(f"cannot give the output {name!r}: {error}") from None


def input_names(model: OnnxModel) -> list[str]:
    """The keys of `model.inputs`, even if one of them has no spec."""
    return [end.name for end in model._program.inputs]
