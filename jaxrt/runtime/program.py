"""Runs a compiled graph on the buffers of a session."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.errors import Error, InputError
from jaxrt.runtime.compiler import Compiled
from jaxrt.runtime.footprint import make_room
from jaxrt.runtime.packing import Buffers, Layout, nbytes
from jaxrt.runtime.weights import Weights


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
        layout: Layout,
    ) -> None:
        self.compiled, self.first_weights, self.structure = compiled, first_weights, structure
        self.weight_layout = Layout.of(self.first_weights, layout.placement)
        self.shardings = layout.placement.padded(shardings, compiled.inputs)
        buffers = list(layout.buffers.values())
        make_room(sum(nbytes(buffers[index]) for index in compiled.donated))


class Runnable:
    """A program together with the values of its weights."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program, compiled = program, program.compiled
        arrays = weights.derive(compiled.weights, compiled.recipes)
        program.first_weights = {}  # They were kept only so as not to be derived twice.
        self._weights = program.weight_layout.pack(arrays)
        self._executable, self._written = compiled.executable, compiled.written
        self._placement = program.weight_layout.placement
        self._donated = sum(1 << index for index in compiled.donated)
        self._on_mesh = self._placement.mesh is not None

    def __call__(self, buffers: Buffers, inputs: Sequence[Any], shared: int) -> tuple[Buffers, int, Any]:
        """The new buffers, which of them are still `shared` (see `Moment`), and the outputs."""
        if copied := shared & self._donated:
            buffers = tuple(jnp.copy(b) if copied >> index & 1 else b for index, b in enumerate(buffers))
            shared ^= copied
        try:
            results = self._executable(
                *self._weights, *buffers, *(self._placed(inputs) if self._on_mesh else inputs)
            )
        except (ValueError, RuntimeError) as error:
            results = self._retry(error, buffers, inputs)
        except TypeError:
            if any(isinstance(array, jax.core.Tracer) for array in inputs):
                raise InputError(
                    "a session cannot run under jit, vmap or grad. Use plan.step there."
                ) from None
            raise
        count = len(self._written)
        if count == len(buffers):
            return tuple(results[:count]), shared, results[count:]
        state = list(buffers)
        for index, result in zip(self._written, results, strict=False):
            state[index] = result
        return tuple(state), shared, results[count:]

    def _placed(self, inputs: Sequence[Any]) -> list[jax.Array]:
        return list(map(self._placement.put, inputs, self.program.shardings))

    def _retry(self, error: Exception, buffers: Buffers, inputs: Sequence[Any]) -> Any:
        """Moves inputs that lie on another device, which is too rare to check for before each call."""
        if any(buffer.is_deleted() for buffer in buffers):
            raise Error(f"the turn failed on the device: {error}\n{LOST}") from error
        pairs = zip(inputs, self.program.shardings, strict=True)
        if self._on_mesh or all(getattr(x, "sharding", wanted) == wanted for x, wanted in pairs):
            raise Error(f"the turn failed, and the session is as it was: {error}") from error
        return self._executable(*self._weights, *buffers, *self._placed(inputs))


LOST = "The session's state was lost in a turn that failed or was interrupted: reset() it, or restore one."
