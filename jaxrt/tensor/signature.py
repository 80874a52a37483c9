"""All the inputs of a plan: their structure, their specs and their symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.tensor.spec import Spec, conform
from jaxrt.tensor.symbols import solve, unsolvable

Shapes = tuple[tuple[int, ...], ...]


class Signature:
    """Checks the inputs of a turn, and flattens them to one array for each of `specs`."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.structure: Any
        found, self.structure = jax.tree.flatten_with_path(tuple(inputs))
        self.specs = tuple(Spec.of(leaf) for _, leaf in found)
        self.places = tuple(f"input {path[0].idx}{jax.tree_util.keystr(path[1:])}" for path, _ in found)
        dims = [dim for spec in self.specs for dim in spec.dims]
        self.symbols = tuple(dict.fromkeys(symbol for dim in dims for symbol in dim.symbols))
        if stuck := unsolvable(dims):
            raise Error(
                f"{', '.join(stuck)} cannot be solved from the shapes of {self}. "
                "Each symbol needs an axis that is linear in it, once the others there are known."
            )
        self._count = len(inputs)
        self._dtypes = tuple(spec.dtype for spec in self.specs)
        self._is_flat = self.structure == jax.tree.structure((0,) * len(inputs))

    def accept(self, inputs: Sequence[Any]) -> tuple[list[Any], Shapes]:
        """The flat inputs, of the right dtypes and safe from later writes, and their shapes."""
        arrays, shapes = [], []
        is_flat = self._is_flat and len(inputs) == self._count
        for index, array in enumerate(inputs if is_flat else self.flatten(inputs)):
            dtype = self._dtypes[index]
            if type(array) is np.ndarray and array.dtype is dtype:
                array = array.copy()  # The device may read it after the call has returned.
            else:
                array = conform(array, dtype, self.places[index])
            arrays.append(array)
            shapes.append(array.shape)
        return arrays, tuple(shapes)

    def solve(self, shapes: Shapes) -> dict[str, int]:
        """The size of each symbol."""
        axes = []
        for spec, shape, place in zip(self.specs, shapes, self.places, strict=True):
            if len(shape) != len(spec.dims):
                raise InputError(
                    f"{place} has shape {tuple(shape)}, of rank {len(shape)}, "
                    f"but the plan needs {spec}, of rank {len(spec.dims)}."
                )
            axes += [(d, shape[axis], f"axis {axis} of {place} ({spec})") for axis, d in enumerate(spec.dims)]
        sizes = solve(axes)
        return {symbol: sizes[symbol] for symbol in self.symbols}

    def check_sizes(self, sizes: Mapping[str, Any], *, needed: Sequence[str] = ()) -> dict[str, int]:
        """`sizes` as plain integers, if they name only this signature's symbols and all those `needed`."""
        for symbol, size in sizes.items():
            if symbol not in self.symbols:
                raise InputError(f"{symbol!r} is not a symbol of the inputs {self}.")
            if not isinstance(size, int | np.integer) or size < 0:
                raise InputError(f"{symbol} must be a whole number, at least 0, and not {size!r}.")
        if missing := [symbol for symbol in needed if symbol not in sizes]:
            raise InputError(f"no size was given for {', '.join(missing)}. Pass one, as in {missing[0]}=1.")
        return {symbol: int(sizes[symbol]) for symbol in self.symbols if symbol in sizes}

    def at(self, sizes: Mapping[str, int]) -> list[jax.ShapeDtypeStruct]:
        return [spec.at(sizes) for spec in self.specs]

    def flatten(self, inputs: Sequence[Any]) -> list[Any]:
        """Whatever stands in the place of each of `specs`."""
        if len(inputs) != self._count:
            raise InputError(f"the plan takes {self._count} inputs, {self}, and was given {len(inputs)}.")
        try:
            leaves: list[Any] = self.structure.flatten_up_to(tuple(inputs))
        except (ValueError, TypeError) as error:
            raise InputError(f"the inputs do not have the structure {self}: {str(error)[:200]}") from None
        return leaves

    def __str__(self) -> str:
        return repr(self.structure.unflatten(map(str, self.specs))).replace("'", "").replace(",)", ")")
