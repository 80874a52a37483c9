"""The table of operators. A function's signature says how a node calls it:

    @operator("Pad", since=11)
    def _pad(x: Array, pads: Ints, value: Setting | None = None, *, mode: Literal["edge"] = "edge") -> Array:

Positional parameters are the node's inputs, with `None` or the default for one that is left out. Keyword-only
parameters are its attributes: text as `str`, lists as tuples, tensors as NumPy arrays, and graphs as
functions from values to a list of values. An attribute that the signature lacks, or a value outside its
`Literal`, is refused when the model loads. Where an old opset has an input as an attribute, that fills the
parameter of its name. The result is one value, or a tuple of at least as many as the node uses.

Four keywords are filled in by the interpreter:

    outputs  how many outputs the node has, up to the last one that is named
    opset    the version of its domain that the model imports
    key      a random key of the node's own, new in each call
    xp       `numpy` if the node is computed at trace time, and else `jax.numpy`. Only a function that takes
             this is given NumPy arrays for its `Array`s, so shape arithmetic needs it and nothing else does.

A function raises `OperatorError` for what is not implemented, and anything else for inputs that do not fit.
Neither names the node. Sizes may be symbolic: see `values.py`.
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

Array = Any
"""A JAX array. This is what an input without one of the annotations below becomes."""
Known = Annotated[np.ndarray, "known"]
"""A NumPy array. An input that depends on data is there in an eager call, and refused in a trace."""
Ints = Annotated[list[Any], "ints"]
"""Like `Known`, as a flat list of Python integers and symbolic sizes."""
Number = Annotated[Any, "number"]
"""Like `Known`, as one Python number or symbolic size."""
Setting = Annotated[Any, "setting"]
"""A NumPy array unless it depends on data, and else a JAX array. What is stored for it is no parameter."""
Either = Annotated[Any, "either"]
"""A NumPy array if it happens to be known, and else a JAX array."""
Raw = Annotated[Any, "raw"]
"""Any value, as it is."""
Shaped = Annotated[Any, "shaped"]
"""Like `Raw`, for a tensor of which only the shape and the dtype are read."""

Role = Literal["array", "known", "ints", "number", "setting", "either", "raw", "shaped"]
SUPPLIED = ("outputs", "opset", "key", "xp")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """One meaning of an operator, which holds from the opset `since` until the next one's."""

    function: Callable[..., Any]
    since: int
    parameters: Mapping[str, inspect.Parameter]
    roles: Mapping[str, Role]
    """For each parameter that is an input."""
    grows: bool

    @classmethod
    def of(cls, function: Callable[..., Any], since: int, grows: bool = False) -> "Operator":
        parameters = inspect.signature(function, eval_str=True).parameters
        inputs = (p for p in parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD))
        return cls(function, since, parameters, {p.name: _role(p.annotation) for p in inputs}, grows)

    def input_at(self, index: int) -> inspect.Parameter | None:
        inputs = [self.parameters[name] for name in self.roles]
        if index < len(inputs):
            return inputs[index]
        return inputs[-1] if inputs and inputs[-1].kind == inspect.Parameter.VAR_POSITIONAL else None

    def choices(self, attribute: str) -> list[Any]:
        """The values that are implemented, if the annotation lists them."""
        options = _options(self.parameters[attribute].annotation)
        return [x for kind in options if typing.get_origin(kind) is Literal for x in typing.get_args(kind)]


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, the newest meaning first."""


def operator(*names: str, since: int = 1, domain: str = "", grows: bool = False) -> Callable[[F], F]:
    """Registers a function for some operators.

    `grows` marks one that takes `xp` and can make a large result from small inputs. It is traced unless
    a shape needs its result, so that the passes see how that follows from the sizes.
    """

    def register(function: F) -> F:
        for name in names:
            meanings = OPERATORS.setdefault((domain, name), [])
            assert all(meaning.since != since for meaning in meanings), f"{name} is registered twice"
            meanings.append(Operator.of(function, since, grows))
            meanings.sort(key=lambda meaning: -meaning.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((meaning for meaning in OPERATORS.get((domain, name), ()) if meaning.since <= opset), None)


def _options(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _role(annotation: Any) -> Role:
    marks = (kind.__metadata__[0] for kind in _options(annotation) if typing.get_origin(kind) is Annotated)
    return next(marks, "array")
