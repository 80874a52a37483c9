"""A graph's inputs: what the file declares, and what a call may pass."""

import keyword
import re
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx

from jaxrt.errors import Error, InputError
from jaxrt.onnx.values import OperatorError, dtype_of
from jaxrt.tensor.spec import Spec


@dataclass(frozen=True)
class End:
    """An input. `dims` is `None` if its rank is open, and `dtype` too if it is not a plain tensor."""

    name: str
    dtype: np.dtype[Any] | None
    dims: tuple[str, ...] | None

    @classmethod
    def declared(cls, info: onnx.ValueInfoProto) -> "End":
        if not info.type.tensor_type.elem_type:
            return cls(info.name, None, None)
        tensor = info.type.tensor_type
        try:
            dtype = dtype_of(tensor.elem_type)
        except OperatorError as error:
            raise OperatorError(f"for the input {info.name!r}, {error}") from None
        dims = tuple(_size(dim, f"{info.name}_{axis}") for axis, dim in enumerate(tensor.shape.dim))
        return cls(info.name, dtype, dims if tensor.HasField("shape") else None)

    def overridden(self, example: Any) -> "End":
        """With the shape of a spec, or of anything else that a plan takes for one."""
        spec = Spec.of(example)
        if self.dtype is not None and jax.dtypes.canonicalize_dtype(self.dtype) != spec.dtype:
            raise Error(f"the input {self.name!r} is {self.dtype} in the file, so it cannot be {spec}.")
        if self.dims is not None and len(self.dims) != len(spec.dims):
            raise Error(
                f"the input {self.name!r} is {self.spec()} in the file, so it cannot have the rank of {spec}."
            )
        return End(self.name, spec.dtype if self.dtype is None else self.dtype, tuple(map(str, spec.dims)))

    def spec(self) -> str:
        if self.dtype is None or self.dims is None:
            raise Error(
                f"the file gives the input {self.name!r} no tensor's shape. "
                f'Pass one to `load`, as in inputs={{{self.name!r}: "f32[1,T]"}}.'
            )
        return f"{self.dtype}[{','.join(self.dims)}]"

    def accept(self, value: Any) -> Any:
        """`value` as the graph takes it. Sizes are not checked, as many files fix some that may vary."""
        if self.dtype is None:
            is_sequence = isinstance(value, list | tuple)
            return [self.accept(x) for x in value] if is_sequence else _tensor(value)
        array = _tensor(value)
        if array is None:
            raise InputError(f"the input {self.name!r} is None. Pass an array of {self.dtype}.")
        is_python = not hasattr(value, "dtype") or (
            isinstance(value, jax.Array) and jax.typeof(value).weak_type
        )
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == jax.dtypes.canonicalize_dtype(self.dtype)
        if not (fits or (is_python and _keeps_value(array, self.dtype))):
            raise InputError(
                f"the input {self.name!r} is {array.dtype}, but the model needs {self.dtype}. "
                "Cast it with .astype."
            )
        if self.dims is not None and array.ndim != len(self.dims):
            raise InputError(
                f"the input {self.name!r} has shape {array.shape}, but the model needs {self.spec()}."
            )
        if isinstance(array, jax.Array):
            return array.astype(jax.dtypes.canonicalize_dtype(self.dtype))
        converted = array.astype(self.dtype)
        if self.dtype.kind in "iu" and not np.array_equal(converted, array):
            raise InputError(f"the input {self.name!r} holds a number that does not fit {self.dtype}.")
        return converted


def _tensor(value: Any) -> Any:
    return value if value is None or isinstance(value, jax.Array) else np.asarray(value)


def _keeps_value(array: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a Python number may take this dtype."""
    kinds = "biufc"
    return dtype.kind == "V" or kinds.find(array.dtype.kind.replace("u", "i")) <= kinds.find(dtype.kind)


def _size(dim: Any, fallback: str) -> str:
    """A number, or a symbol. Exporters write an open size as nothing, as -1 or as `?`."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return str(dim.dim_value)
    if dim.dim_param.isdecimal():
        return str(int(dim.dim_param))
    name = dim.dim_param if re.search("[A-Za-z]", dim.dim_param) and dim.dim_param != "None" else fallback
    symbol = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return symbol if symbol.isidentifier() and not keyword.iskeyword(symbol) else f"n_{symbol}"
