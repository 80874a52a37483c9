"""Takes state through some device calls, so that all of them count or none does."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrt.errors import Error
from jaxrt.runtime.compile.packing import Buffers
from jaxrt.runtime.memo import Memo

T = TypeVar("T")
LOST = "The state was lost in a turn that failed or was interrupted: reset() the session, or restore one."
_COPIES: Memo[Callable[[jax.Array], jax.Array]] = Memo(4096)

Keep = Callable[[Buffers, int], None]
"""Stores the new buffers, and which of them are still `shared` (see `Moment`). It may be called twice."""

Leg = tuple[Callable[[Any, Any, Buffers, int, Keep], Any], Any, Callable[[Any], Any]]
"""A call that is compiled and behaves as `Runnable.call` does, with its inputs and what takes its outputs."""


def ignore(*_: Any) -> None:
    """For a result that nobody wants."""


def relay(legs: Sequence[Leg], finish: Callable[[], T], buffers: Buffers, shared: int, keep: Keep) -> T:
    """Runs the legs, gives the last state to `keep`, and returns `finish()`.

    After any exception, the old state stands if its buffers are whole. If one was donated there is no
    way back, so the remaining legs are run, and the new state is kept without the outputs.
    """
    done, now = 0, (buffers, shared)

    def note(count: int, *state: Any) -> None:
        nonlocal done, now
        done, now = count, state

    try:
        for call, inputs, take in legs:
            call(inputs, take, *now, functools.partial(note, done + 1))
        result = finish()
        keep(*now)
    except BaseException as error:
        if used_up := is_used_up(buffers):
            with contextlib.suppress(Error):
                for call, inputs, _ in legs[done:]:
                    call(inputs, ignore, *now, functools.partial(note, done + 1))
                keep(*now)
        if isinstance(error, jax.errors.JaxRuntimeError) or (used_up and isinstance(error, MemoryError)):
            raise failure(error, used_up) from error
        raise
    return result


def is_used_up(buffers: Buffers) -> bool:
    return any(buffer.is_deleted() for buffer in buffers)


def copied(buffers: Buffers, bits: int) -> Buffers:
    return tuple(_copy(buffer) if bits >> index & 1 else buffer for index, buffer in enumerate(buffers))


def _copy(buffer: jax.Array) -> jax.Array:
    shape, dtype, sharding = key = buffer.shape, buffer.dtype, buffer.sharding

    def make() -> Any:
        struct = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        return jax.jit(jnp.copy, out_shardings=sharding).trace(struct).lower().compile()

    return _COPIES.get(key, make)(buffer)


def failure(error: BaseException, used_up: bool) -> Error:
    """The error for a call that the device could not complete."""
    if used_up:
        return Error(f"the turn failed on the device: {error}\n{LOST}")
    return Error(f"the turn failed, and the state is as it was: {error}")
