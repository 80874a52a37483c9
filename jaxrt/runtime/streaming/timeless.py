"""Inputs without a time axis: which of them a push brings anew, and the call that works on those."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.errors import InputError
from jaxrt.pulse.pulsed import HOLD
from jaxrt.runtime.compile.relay import ignore
from jaxrt.runtime.moment import Moment
from jaxrt.tensor import Shapes, Signature, conform


class Timeless:
    """Checks the inputs of a push, of which those at the flat `indices` have no time axis."""

    def __init__(self, signature: Signature, indices: Sequence[int]) -> None:
        self._signature, self.indices = signature, frozenset(indices)
        self._is_flat = signature.structure == jax.tree.structure((0,) * len(signature.specs))

    def accept(self, moment: Moment, inputs: Sequence[Any]) -> tuple[list[Any], Shapes, Moment]:
        """The inputs with a time axis, the shapes of all, and the moment with the others among its `inputs`.

        That is `moment` itself, unless one of them has changed.
        """
        signature, chunk, shapes, changed = self._signature, [], [], {}
        for index, given in enumerate(self._flat(inputs)):
            place, is_timeless = signature.places[index], index in self.indices
            kept: Any = moment.inputs.get(index) if is_timeless else None
            if given is None and is_timeless and kept is None:
                raise InputError(
                    f"{place} is None, which means as before, but this stream has not been given it yet."
                )
            array = (
                kept if given is None and is_timeless else conform(given, signature.specs[index].dtype, place)
            )
            if not is_timeless:
                chunk.append(array)
            elif not _is_same(array, kept):
                changed[index] = array
            shapes.append(array.shape)
        if any(isinstance(array, jax.core.Tracer) for array in changed.values()):
            raise InputError("a stream cannot run under jit, vmap or grad. Use plan.step there.")
        return (
            chunk,
            tuple(shapes),
            moment._replace(inputs={**moment.inputs, **changed}) if changed else moment,
        )

    def _flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """`None` may stand for a whole tree of inputs."""
        if self._is_flat and len(inputs) == len(self._signature.specs):
            return inputs
        if len(inputs) == len(parts := self._signature.structure.children()):
            inputs = [
                part.unflatten([None] * part.num_leaves) if x is None else x
                for x, part in zip(inputs, parts, strict=True)
            ]
        return self._signature.flatten(inputs)


def given(moment: Moment) -> list[Any]:
    """The inputs of `HOLD`."""
    return [array for index, array in sorted(moment.inputs.items()) if index not in moment.stream.variant.fed]


def holding(moment: Moment) -> Moment:
    """A moment whose buffers lack what follows from its inputs without a time axis, with that filled in."""
    if not (arrays := given(moment)):
        return moment
    made: list[Moment] = []

    def keep(buffers: Any, shared: int) -> None:
        made.append(moment._replace(buffers=buffers, shared=shared))

    moment.stream.variant.runnable(HOLD).call(arrays, ignore, moment.buffers, moment.shared, keep)
    return made[0]


def _is_same(new: Any, old: Any) -> bool:
    """A JAX array cannot change, and NumPy data is compared bit by bit."""
    if type(new) is np.ndarray and type(old) is np.ndarray and new is not old:
        return new.shape == old.shape and np.array_equal(_bytes(new), _bytes(old))
    return new is old


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
