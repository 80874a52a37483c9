"""The machine is built twice: with words of 32 bits, and of 64."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Words:
    """One build of the machine. A word is a `real`, or a `whole` number, which also holds `others`."""

    family: str
    real: np.dtype[Any]
    whole: np.dtype[Any]
    others: tuple[np.dtype[Any], ...]

    def holds(self, dtype: Any) -> bool:
        return isinstance(dtype, np.dtype) and dtype in (self.real, self.whole, *self.others)

    def widened(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which an array crosses a call."""
        return dtype if dtype.itemsize == self.whole.itemsize else self.whole

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        """The elements of an array as the machine holds them."""
        flat = array.ravel()
        return flat.astype(self.real).view(self.whole) if flat.dtype.kind == "f" else flat.astype(self.whole)


NARROW = Words("machine", np.dtype("float32"), np.dtype("int32"), (np.dtype("uint32"), np.dtype("bool")))
WIDE = Words("machine64", np.dtype("float64"), np.dtype("int64"), (np.dtype("int32"), np.dtype("bool")))
