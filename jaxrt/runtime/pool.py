"""Pools: many sessions that share one device call."""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.runtime.moment import Moment
from jaxrt.runtime.packing import Buffers
from jaxrt.runtime.program import Runnable
from jaxrt.runtime.state import FrozenSimpleState, SessionState
from jaxrt.tensor import Shapes
from jaxrt.tensor.keys import is_key


@dataclass(frozen=True, eq=False)
class Lane:
    """The handle of one session in a pool. It is never reused, though its `row` is."""

    row: int


class Pool:
    """Holds the state of up to `size` sessions side by side. Calls on one pool take turns.

    Outputs are NumPy arrays: one copy from the device is much cheaper than a slice for each lane.
    """

    def __init__(self, plan: Any, size: int) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise Error(f"a pool needs a whole number of lanes, at least 1, and not {size!r}.")
        if plan._engine.placement.mesh is not None:
            raise Error("a pool runs on one device. On a mesh, give the model's inputs a sharded batch axis.")
        engine = plan._engine
        for leaf in (*engine.tensors.values(), *engine.model.signature.specs):
            if str(leaf.dtype) in ("key<rbg>", "key<urbg>"):
                raise Error(
                    f"in a pool, JAX would draw every lane's numbers from the first lane's {leaf.dtype}. "
                    'Make the keys with impl="threefry2x32", or use sessions.'
                )
        self.plan, self.size = plan, int(size)
        self._lock = threading.RLock()
        # A lane's moment has no buffers: they are its row of the pool's.
        self._lanes: dict[Lane, Moment] = {}
        self._buffers: Buffers = ()

    @property
    def lanes(self) -> tuple[Lane, ...]:
        """The lanes that are open."""
        with self._lock:
            return tuple(self._lanes)

    def open(self, state: SessionState | FrozenSimpleState | None = None, *, seed: int | None = None) -> Lane:
        """A new lane, which starts as `plan.session(state, seed=seed)` would."""
        moment = self.plan.session(state, seed=seed)._idle()
        with self._lock:
            taken = {lane.row for lane in self._lanes}
            if len(taken) == self.size:
                raise Error(f"all {self.size} lanes of the pool are open. Close one, or make a larger pool.")
            lane = Lane(next(row for row in range(self.size) if row not in taken))
            self._seat(lane, self._admit(moment))
        return lane

    def freeze(self, lane: Lane) -> FrozenSimpleState:
        """A snapshot of one lane, which any session or pool of the plan can carry on from."""
        with self._lock:
            frozen: FrozenSimpleState = self.plan._open(self._alone(lane)).freeze()
        return frozen

    def __repr__(self) -> str:
        return f"<Pool with {len(self._lanes)} of {self.size} lanes open>"

    def _admit(self, moment: Moment) -> Moment:
        return moment

    def _moment(self, lane: Lane) -> Moment:
        if (moment := self._lanes.get(lane)) is None:
            raise InputError(f"{lane!r} is closed, or is not a lane of this pool. Get one from pool.open().")
        return moment

    def _check_intact(self) -> None:
        if any(buffer.is_deleted() for buffer in self._buffers):
            raise Error(
                "the pool's state was lost in a call that failed or was interrupted. "
                "Make a new pool, and restore its lanes from frozen states."
            )

    def _seat(self, lane: Lane, moment: Moment) -> None:
        self._check_intact()
        layout = next(iter(self._lanes.values())).layout if self._lanes else None
        if layout is moment.layout:
            self._buffers = _write_row(self._buffers, moment.buffers, lane.row)
        else:
            self._buffers = _repeat(moment.buffers, self.size)
        self._lanes[lane] = moment._replace(buffers=(), shared=0)

    def _alone(self, lane: Lane) -> Moment:
        moment = self._moment(lane)
        self._check_intact()
        return moment._replace(buffers=_read_row(self._buffers, lane.row))

    def _call(self, run: Runnable, inputs: Mapping[Lane, Sequence[Any]]) -> list[Any]:
        """Advances the lanes in `inputs`. Returns each output, with a row for every lane."""
        self._check_intact()
        # A paused lane still computes, so it is given inputs that the model is known to take.
        rows = [next(iter(inputs.values()))] * self.size
        active = np.zeros(self.size, bool)
        for lane, arrays in inputs.items():
            rows[lane.row], active[lane.row] = arrays, True
        stacked = [
            (jnp.stack if is_key(column[0]) else np.array)(column) for column in zip(*rows, strict=True)
        ]
        self._buffers, _, outputs = run(self._buffers, [*stacked, active], 0)
        return [output if is_key(output) else np.asarray(output) for output in outputs]

    def _inputs(self, lane: Lane, inputs: Any) -> tuple[list[Any], Shapes]:
        self._moment(lane)
        try:
            result: tuple[list[Any], Shapes] = self.plan._engine.model.signature.accept(
                inputs if type(inputs) is tuple else (inputs,)
            )
        except InputError as error:
            raise blamed(lane, error) from None
        return result


class SessionPool(Pool):
    """A pool of sessions. See `Plan.pool`."""

    def run(self, inputs: Mapping[Lane, Any]) -> dict[Lane, Any]:
        """Runs a turn in each of the given lanes; the others do not advance.

        A lane's inputs are a tuple, or its only input alone. Lanes whose inputs have the same shapes,
        or the same bucket, share a call. If any lane's inputs are refused, no lane advances.
        """
        with self._lock:
            groups: dict[Any, tuple[Any, dict[Lane, Any]]] = {}
            finishers = {}
            for lane, given in by_lane(inputs):
                arrays, shapes = self._inputs(lane, given)
                try:
                    call = self.plan._turns.call(shapes, self.size)
                except InputError as error:
                    raise blamed(lane, error) from error.__cause__
                except NotImplementedError as error:
                    raise Error(f"a pool needs a model that works under jax.vmap: {error}") from error
                padded = call.padding.pad(arrays) if call.padding else arrays
                groups.setdefault(id(call.run), (call.run, {}))[1][lane] = padded
                finishers[lane] = call
            results = {}
            for run, members in groups.values():
                outputs = self._call(run, members)
                for lane in members:
                    moment, call = self._lanes[lane], finishers[lane]
                    self._lanes[lane] = moment._replace(turns=moment.turns + 1, sizes=call.sizes)
                    row = [output[lane.row] for output in outputs]
                    results[lane] = call.structure.unflatten(call.padding.crop(row) if call.padding else row)
            return {lane: results[lane] for lane in inputs}

    def close(self, lane: Lane) -> None:
        """Frees a lane for another user."""
        with self._lock:
            self._moment(lane)
            del self._lanes[lane]


def by_lane(given: Mapping[Lane, Any]) -> Iterable[tuple[Lane, Any]]:
    if not isinstance(given, Mapping):
        raise InputError(f"a pool takes a dict, {{lane: inputs}}, and not a {type(given).__name__}.")
    return given.items()


def blamed(lane: Lane, error: Error) -> Error:
    return type(error)(f"{lane!r}: {error} No lane has advanced.")


@functools.partial(jax.jit, static_argnums=1)
def _repeat(rows: Buffers, count: int) -> Buffers:
    return tuple(jnp.broadcast_to(row, (count, *row.shape)) for row in rows)


@functools.partial(jax.jit, donate_argnums=0)
def _write_row(buffers: Buffers, rows: Buffers, index: int) -> Buffers:
    return tuple(buffer.at[index].set(row) for buffer, row in zip(buffers, rows, strict=True))


@jax.jit
def _read_row(buffers: Buffers, index: int) -> Buffers:
    return tuple(buffer[index] for buffer in buffers)
