"""One use of a tensor by an operation."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxrt.errors import Error


class TensorStatus(enum.Enum):
    NOT_INIT = "not_init"
    """The operation makes the tensor."""
    READ_ONLY = "read_only"
    """Later uses remain, or the buffer is not the plan's to reuse."""
    READ_WRITE = "read_write"
    """The last use of a buffer that the plan owns."""


@dataclass(frozen=True)
class TensorDescription:
    """`id` is the same for every use of a tensor. `dtype` is a NumPy dtype, or the name of a key's."""

    id: int
    shape: tuple[int, ...]
    status: TensorStatus
    dtype: Any

    def __post_init__(self) -> None:
        dtype = self.dtype.value if isinstance(self.dtype, enum.Enum) else self.dtype
        object.__setattr__(self, "dtype", str(dtype) if str(dtype).startswith("key<") else jnp.dtype(dtype))
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "status", TensorStatus(self.status))

    def to_json(self) -> str:
        fields = {"id": self.id, "shape": self.shape, "status": self.status.value, "dtype": str(self.dtype)}
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> "TensorDescription":
        """From what `to_json` wrote, as text or already parsed."""
        try:
            return cls(**(text if isinstance(text, Mapping) else json.loads(text)))
        except (TypeError, ValueError) as error:
            raise Error(f"this is not the JSON of a tensor description: {error}") from None
