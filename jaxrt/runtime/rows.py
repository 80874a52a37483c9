"""The state of a pool: the buffers of its lanes side by side, and the calls that change them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.runtime.compile.memory import AMPLE, require_room
from jaxrt.runtime.compile.packing import Buffers, Packing
from jaxrt.runtime.compile.program import Runnable, entry_of
from jaxrt.runtime.compile.relay import Keep, Leg, copied, failure, is_used_up
from jaxrt.runtime.memo import Memo
from jaxrt.runtime.moment import EMPTY, Moment
from jaxrt.runtime.placement import fetched
from jaxrt.tensor.keys import is_key

_SEATINGS: "Memo[Seating]" = Memo(256)
_STACKS: Memo[Callable[[list[Any]], jax.Array]] = Memo(1024)


@dataclass(frozen=True, eq=False)
class Lane:
    """The handle of one session in a pool. It is never reused, though its `row` is."""

    row: int


class Seating:
    """The calls that fill and read the rows of `size` lanes of a packing, compiled."""

    def __init__(self, row: Sequence[jax.ShapeDtypeStruct], size: int) -> None:
        row, index = tuple(row), np.int32(0)
        rows = tuple(struct.update(shape=(size, *struct.shape)) for struct in row)
        self.repeat = jax.jit(_repeat, static_argnums=1).trace(row, size).lower().compile()
        self.write = jax.jit(_write_row, donate_argnums=0).trace(rows, row, index).lower().compile()
        self.read = jax.jit(_read_row).trace(rows, index).lower().compile()


def seating(packing: Packing, size: int) -> Seating:
    row = tuple(packing.buffers.values())
    return _SEATINGS.get((row, size), lambda: Seating(row, size))


class Rows(NamedTuple):
    """A pool swaps one for the next in a single assignment, as a session does its `Moment`."""

    lanes: Mapping[Lane, Moment] = EMPTY
    """A lane's moment has no buffers: they are its row of the pool's."""
    buffers: Buffers = ()
    seating: Any = None

    @classmethod
    def of(cls, moments: Mapping[Lane, Moment], size: int) -> "Rows":
        """New buffers of `size` rows, for some lanes that have one packing."""
        first, *others = moments
        packing, row = moments[first].packing, moments[first].buffers
        needed = size * sum(buffer.nbytes for buffer in row)
        require_room(needed, f"the state of {size} lanes", packing.placement.platform)
        calls = seating(packing, size)
        try:
            buffers = calls.repeat(row)
            for lane in others:
                buffers = calls.write(buffers, moments[lane].buffers, np.int32(lane.row))
            jax.block_until_ready(buffers)
        except jax.errors.JaxRuntimeError as error:
            raise failure(error, False) from error
        return cls({lane: seated(moment) for lane, moment in moments.items()}, buffers, calls)

    def moment(self, lane: Lane) -> Moment:
        if (moment := self.lanes.get(lane)) is None:
            raise InputError(f"{lane!r} is closed, or is not a lane of this pool. Get one from pool.open().")
        return moment

    def alone(self, lane: Lane) -> Moment:
        """A lane's moment, with a copy of its row."""
        moment = self.moment(lane)
        self.check_intact()
        return moment._replace(buffers=self.seating.read(self.buffers, np.int32(lane.row)))

    def without(self, closed: Lane) -> "Rows":
        lanes = {lane: moment for lane, moment in self.lanes.items() if lane is not closed}
        return self._replace(lanes=lanes)

    def is_intact(self) -> bool:
        try:
            return not is_used_up(self.buffers) and all(b.block_until_ready() is b for b in self.buffers)
        except jax.errors.JaxRuntimeError:
            return False

    def check_intact(self, cause: Exception | None = None) -> None:
        if not self.is_intact():
            raise Error(
                "the pool's state was lost in a call that failed or was interrupted. "
                "Make a new pool, and restore its lanes from frozen states."
            ) from cause


def seated(moment: Moment) -> Moment:
    return moment._replace(buffers=(), shared=0)


Take = Callable[[Lane, list[Any]], None]
"""Is given a lane's outputs, on the host."""


def seat(calls: Seating, lane: Lane, row: Buffers, buffers: Buffers, keep: Keep) -> None:
    """Fills the row of a lane in place. As in `Runnable.call`, no exception can drop the new buffers."""
    results: list[Buffers] = []
    try:
        results += starmap(entry_of(calls.write), [(buffers, row, np.int32(lane.row))])
        keep(results[0], 0)
    except BaseException:
        if results:
            keep(results[0], 0)
        raise


def together(run: Runnable, inputs: Mapping[Lane, Sequence[Any]], size: int, take: Take) -> Leg:
    """One call of a program for `size` lanes, in which those of `inputs` advance."""
    # A paused lane still computes, so it is given inputs that the model is known to take.
    rows = [next(iter(inputs.values()))] * size
    active = np.zeros(size, bool)
    for lane, arrays in inputs.items():
        rows[lane.row], active[lane.row] = arrays, True
    compiled = run.program.compiled
    if (needed := compiled.room + compiled.input_bytes) >= AMPLE:
        require_room(needed, f"a call for {size} lanes", run.program.weight_packing.placement.platform)
    stacked = [
        np.array(column) if type(column[0]) is np.ndarray else _stacked(column, run)
        for column in zip(*rows, strict=True)
    ]

    def deal(outputs: Sequence[Any]) -> None:
        outputs = [output if _holds_keys(output) else fetched(output) for output in outputs]
        for lane in inputs:
            take(lane, [output[lane.row] for output in outputs])

    return run.call, [*stacked, active], deal


def apart(calls: Seating, run: Runnable, inputs: Sequence[Any], lane: Lane, take: Take) -> Leg:
    """One call of a program for a lone session, on a copy of a lane's row that is then put back."""

    def call(inputs: Sequence[Any], take: Any, buffers: Buffers, shared: int, keep: Keep) -> None:
        rows: list[Buffers] = []
        run.call(inputs, take, calls.read(buffers, np.int32(lane.row)), 0, lambda row, _: rows.append(row))
        seat(calls, lane, rows[0], copied(buffers, shared), keep)

    return call, inputs, lambda outputs: take(lane, list(map(fetched, outputs)))


def _stacked(column: Sequence[Any], run: Runnable) -> Any:
    """What is on the device already stays there."""
    whole = (placement := run.program.weight_packing.placement).whole
    if _holds_keys(column[0]) or all(getattr(array, "sharding", None) == whole for array in column):
        return stacking(len(column), column[0], whole)([placement.put(array) for array in column])
    return np.array(column)


def _holds_keys(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and is_key(array)  # The first test is much the quicker.


def stacking(count: int, like: Any, sharding: Any) -> Callable[[list[Any]], jax.Array]:
    row = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
    return _STACKS.get((count, row), lambda: jax.jit(jnp.stack).trace([row] * count).lower().compile())


def _repeat(rows: Buffers, count: int) -> Buffers:
    return tuple(jnp.broadcast_to(row, (count, *row.shape)) for row in rows)


def _write_row(buffers: Buffers, rows: Buffers, index: int) -> Buffers:
    return tuple(buffer.at[index].set(row) for buffer, row in zip(buffers, rows, strict=True))


def _read_row(buffers: Buffers, index: int) -> Buffers:
    return tuple(buffer[index] for buffer in buffers)
