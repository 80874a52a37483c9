"""The machine is built twice: with words of 32 bits, and of 64."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def kind_of(dtype: Any) -> str:
    """NumPy's letter for a kind of dtype, with `f` for bfloat16 too."""
    return "f" if dtype == jnp.bfloat16 else str(dtype.kind)


@dataclass(frozen=True)
class Words:
    """One build of the machine. A word is a `real`, or a `whole` number, which also holds `others`."""

    family: str
    real: np.dtype[Any]
    whole: np.dtype[Any]
    others: tuple[np.dtype[Any], ...]

    def holds(self, dtype: Any) -> bool:
        return isinstance(dtype, np.dtype) and dtype in (self.real, self.whole, *self.others)

    def emulates(self, dtype: Any) -> bool:
        """Whether a word has room for each value of a dtype. Results are then rounded, or wrapped, to it."""
        known = isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in _FLOATS)
        return known and self.spare(dtype) >= 0

    def spare(self, dtype: np.dtype[Any]) -> int:
        """How many more bits a word has than a dtype."""
        return 8 * (self.whole.itemsize - dtype.itemsize)

    def widened(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which an array crosses a call."""
        return dtype if dtype.itemsize == self.whole.itemsize else self.whole

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        """The elements of an array as the machine holds them."""
        flat = array.ravel()
        is_real = kind_of(flat.dtype) == "f"
        return flat.astype(self.real).view(self.whole) if is_real else flat.astype(self.whole)


NARROW = Words("machine", np.dtype("float32"), np.dtype("int32"), (np.dtype("uint32"), np.dtype("bool")))
WIDE = Words("machine64", np.dtype("float64"), np.dtype("int64"), (np.dtype("int32"), np.dtype("bool")))
