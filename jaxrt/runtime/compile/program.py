"""Runs a compiled graph on the buffers of a session."""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, TypeVar

import jax

from jaxrt.errors import Error, InputError
from jaxrt.runtime.compile.compiler import Compiled
from jaxrt.runtime.compile.footprint import make_room
from jaxrt.runtime.compile.memory import AMPLE, require_room
from jaxrt.runtime.compile.packing import Buffers, Packing, nbytes
from jaxrt.runtime.compile.relay import LOST, Keep, copied, failure, is_used_up
from jaxrt.runtime.compile.weights import Weights
from jaxrt.runtime.compile.whole import addresses

T = TypeVar("T")


def entry_of(executable: Any) -> Any:
    """What to call so that no interrupt can drop the results, given `results += starmap(entry, ...)`.

    Python raises Ctrl-C only between its own instructions. Once an executable has run it has an entry
    in C++, from which the results reach the list with no such instruction in between.
    """
    return getattr(executable, "_call", None) or executable


class Program:
    """An executable that serves any weights of the same types. Large state that it writes is donated.

    `first_weights` are those of the plan that it is made for.
    """

    def __init__(
        self,
        compiled: Compiled,
        first_weights: dict[str, jax.Array],
        structure: Any,
        shardings: Sequence[Any],
        packing: Packing,
    ) -> None:
        self.compiled, self.first_weights, self.structure = compiled, first_weights, structure
        self.weight_packing = Packing.of(self.first_weights, packing.placement)
        self.shardings = packing.placement.padded(shardings, compiled.inputs)
        buffers = list(packing.buffers.values())
        make_room(sum(nbytes(buffers[index]) for index in compiled.donated))


class Runnable:
    """A program together with the values of its weights."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program, compiled = program, program.compiled
        arrays = weights.derive(compiled.weights, compiled.recipes)
        program.first_weights = {}  # They were kept only so as not to be derived twice.
        self._weights = program.weight_packing.pack(arrays)
        if compiled.by_address:
            self._weights = (addresses(self._weights, program.weight_packing.placement),)
        self._executable, self._written = compiled.executable, compiled.written
        self._count = len(compiled.written)
        self._placement = program.weight_packing.placement
        self._donated = sum(1 << index for index in compiled.donated)
        self._on_mesh = self._placement.mesh is not None
        self._is_large = compiled.room >= AMPLE and self._placement.platform == "cpu"

    def call(
        self, inputs: Sequence[Any], take: Callable[[Any], T], buffers: Buffers, shared: int, keep: Keep
    ) -> T:
        """Gives the new state to `keep`, and returns `take` of the outputs.

        After an exception `keep` has the new state only if the call used up the old.
        """
        given, count = buffers, self._count
        if self._is_large or shared & self._donated:
            given, shared = self._prepared(buffers, shared & self._donated), shared & ~self._donated
        results: list[Any] = []
        entry = entry_of(self._executable)
        arguments = *self._weights, *given, *(self._placed(inputs) if self._on_mesh else inputs)
        try:
            try:
                results += starmap(entry, (arguments,))
            except (ValueError, RuntimeError, TypeError) as error:
                results.append(self._retry(error, given, inputs))
            (new,) = results
            outputs = take(new[count:])
            keep(tuple(new[:count]) if count == len(given) else self._merged(given, new), shared)
        except BaseException as error:
            if (used_up := is_used_up(buffers)) and results:
                keep(self._merged(given, *results), shared)
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise failure(error, used_up) from error
            raise
        return outputs

    def _prepared(self, buffers: Buffers, bits: int) -> Buffers:
        """Makes sure of the memory for a call, and copies the buffers of `bits`."""
        if is_used_up(buffers):
            raise Error(LOST)
        try:
            if self._is_large:  # A turn that is still queued has not yet taken its memory.
                jax.block_until_ready(buffers)
        except jax.errors.JaxRuntimeError as error:
            raise failure(error, True) from error
        copies = sum(buffer.nbytes for index, buffer in enumerate(buffers) if bits >> index & 1)
        require_room(self.program.compiled.room + copies, "this call", self._placement.platform)
        return copied(buffers, bits)

    def _merged(self, buffers: Buffers, results: Sequence[Any]) -> Buffers:
        state = list(buffers)
        for index, result in zip(self._written, results, strict=False):
            state[index] = result
        return tuple(state)

    def _placed(self, inputs: Sequence[Any]) -> list[jax.Array]:
        return list(map(self._placement.put, inputs, self.program.shardings))

    def _retry(self, error: Exception, buffers: Buffers, inputs: Sequence[Any]) -> Any:
        """Moves inputs that lie on another device, which is too rare to check for before each call."""
        if isinstance(error, TypeError):
            if any(isinstance(array, jax.core.Tracer) for array in inputs):
                raise InputError(
                    "a session cannot run under jit, vmap or grad. Use plan.step there."
                ) from None
            raise error
        pairs = zip(inputs, self.program.shardings, strict=True)
        in_place = self._on_mesh or all(getattr(x, "sharding", wanted) == wanted for x, wanted in pairs)
        if in_place or is_used_up(buffers):
            raise failure(error, is_used_up(buffers)) from error
        return self._executable(*self._weights, *buffers, *self._placed(inputs))
