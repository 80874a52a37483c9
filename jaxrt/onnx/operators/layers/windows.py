"""The geometry that convolutions and poolings share, and the checks of their attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from jaxrt.onnx.table import Array
from jaxrt.onnx.values import OperatorError

PerAxis = Sequence[int] | None
Padding = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def per_axis(name: str, values: PerAxis, count: int, default: int) -> tuple[int, ...]:
    """An attribute with `count` numbers, none of them below its default."""
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < default:
        raise OperatorError(
            f"`{name}` is {list(values)}, but must hold {count} numbers of at least {default}."
        )
    return tuple(values)


def halves(total: Any, upper: bool) -> tuple[Any, Any]:
    """Padding for both ends. An odd one goes to the `upper` end, or else to the lower."""
    half = total // 2
    return (half, total - half) if upper else (total - half, half)


@dataclass(frozen=True)
class Sliding:
    """How a kernel moves over the axes that follow the batch and the channels."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Any, Any], ...]

    @classmethod
    def of(cls, kernel: Sequence[int], strides: PerAxis, dilations: PerAxis, pads: PerAxis) -> "Sliding":
        rank = len(kernel)
        ends = per_axis("pads", pads, 2 * rank, 0)
        return cls(
            tuple(kernel),
            per_axis("strides", strides, rank, 1),
            per_axis("dilations", dilations, rank, 1),
            tuple(zip(ends[:rank], ends[rank:], strict=True)),
        )

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True))

    def over(self, shape: Sequence[Any], auto_pad: Padding) -> "Sliding":
        """With the padding that `auto_pad` gives an input of this shape."""
        if len(shape) != len(self.kernel) + 2:
            raise ValueError(f"a kernel of {len(self.kernel)} axes needs an input of {len(self.kernel) + 2}")
        if not auto_pad.startswith("SAME"):
            return self if auto_pad != "VALID" else replace(self, pads=((0, 0),) * len(self.kernel))
        totals = (
            jax.core.max_dim(span - 1 - (size - 1) % stride, 0)
            for size, span, stride in zip(shape[2:], self.spans, self.strides, strict=True)
        )
        return replace(self, pads=tuple(halves(total, auto_pad == "SAME_UPPER") for total in totals))

    def places(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        return tuple((size + sum(ends) - span) // stride + 1 for size, ends, span, stride in axes)


def along(vector: Array, axis: int, rank: int) -> Any:
    """A vector, shaped to broadcast along `axis` of an array of `rank` axes."""
    return vector.reshape([-1 if other == axis % rank else 1 for other in range(rank)])
