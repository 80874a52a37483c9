"""Pools: many sessions that share one device call."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.runtime.compile.packing import Buffers
from jaxrt.runtime.compile.relay import Leg, relay
from jaxrt.runtime.memo import briefly
from jaxrt.runtime.moment import EMPTY, Moment, moment_of
from jaxrt.runtime.rows import Lane as Lane
from jaxrt.runtime.rows import Rows, seat, seated, seating, stacking, together
from jaxrt.runtime.state import FrozenSimpleState, SessionState
from jaxrt.runtime.turns import Turn, Turns
from jaxrt.tensor import Shapes

T = TypeVar("T")


class Pool:
    """Holds the state of up to `size` sessions side by side. Calls on one pool take turns.

    A call gives up its turn while it traces or compiles.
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
        self._rows = Rows()

    @property
    def lanes(self) -> tuple[Lane, ...]:
        """The lanes that are open."""
        return tuple(self._rows.lanes)

    def open(self, state: SessionState | FrozenSimpleState | None = None, *, seed: int | None = None) -> Lane:
        """A new lane, which starts as `plan.session(state, seed=seed)` would."""
        return briefly(self._lock, functools.partial(self._open, self.plan.session(state, seed=seed)._idle()))

    def freeze(self, lane: Lane) -> FrozenSimpleState:
        """A snapshot of one lane, which any session or pool of the plan can carry on from."""
        with self._lock:
            moment = self._rows.alone(lane)
        frozen: FrozenSimpleState = self.plan._open(moment).freeze()
        return frozen

    def compile(self, **sizes: int) -> Self:
        """Compiles all that the lanes need at these sizes, as `Plan.compile` does, and returns the pool."""
        moment = self._compile(sizes)
        rows = Rows.of({(lane := Lane(0)): moment}, self.size)
        kept: list[Buffers] = []
        seat(
            rows.seating,
            lane,
            rows.alone(lane).buffers,
            rows.buffers,
            lambda buffers, _: kept.append(buffers),
        )
        with self._lock:
            if not self._rows.lanes:
                self._rows = Rows(EMPTY, kept[0], rows.seating)
        return self

    def __repr__(self) -> str:
        return f"<Pool with {len(self._rows.lanes)} of {self.size} lanes open>"

    def _compile(self, sizes: Mapping[str, int]) -> Moment:
        """Compiles the programs, and returns a new lane's moment."""
        raise NotImplementedError

    def _open(self, moment: Moment) -> Lane:
        taken = {lane.row for lane in self._rows.lanes}
        if len(taken) == self.size:
            raise Error(f"all {self.size} lanes of the pool are open. Close one, or make a larger pool.")
        lane = Lane(next(row for row in range(self.size) if row not in taken))
        rows, moment = self._admit(moment)
        if rows.lanes or (rows.seating is seating(moment.packing, self.size) and rows.is_intact()):
            rows.check_intact()
            # The lane is added last, so that an interrupt leaves none that nobody holds.
            seat(rows.seating, lane, moment.buffers, rows.buffers, functools.partial(self._keep, rows))
            self._rows = self._rows._replace(lanes={**rows.lanes, lane: seated(moment)})
        else:
            self._rows = Rows.of({lane: moment}, self.size)
        return lane

    def _admit(self, moment: Moment) -> tuple[Rows, Moment]:
        """The pool and a newcomer, brought to one packing."""
        return self._rows, moment

    def _advance(self, rows: Rows, legs: Sequence[Leg], finish: Callable[[], T], shared: int = 0) -> T:
        """The lanes of `rows` are as they will be, and its buffers as they are."""
        try:
            return relay(legs, finish, rows.buffers, shared, functools.partial(self._keep, rows))
        except Error as error:
            self._rows.check_intact(error)
            raise

    def _keep(self, rows: Rows, buffers: Buffers, _: int) -> None:
        self._rows = Rows(rows.lanes, buffers, rows.seating)


class SessionPool(Pool):
    """A pool of sessions. See `Plan.pool`."""

    def run(self, inputs: Mapping[Lane, Any]) -> dict[Lane, Any]:
        """Runs a turn in each of the given lanes; the others do not advance.

        A lane's inputs are a tuple, or its only input alone. Lanes whose inputs have the same shapes,
        or the same bucket, share a call. If any lane's inputs are refused, no lane advances.
        """
        return briefly(self._lock, functools.partial(self._run, inputs))

    def close(self, lane: Lane) -> None:
        """Frees a lane for another user."""
        with self._lock:
            self._rows.moment(lane)
            self._rows = self._rows.without(lane)

    def _compile(self, sizes: Mapping[str, int]) -> Moment:
        turns: Turns = self.plan._runner
        structs = turns.signature.at(turns.signature.check_sizes(sizes, needed=turns.signature.symbols))
        turns.call(tuple(struct.shape for struct in structs), self.size)
        for struct in structs:
            stacking(self.size, struct, turns.engine.placement.whole)
        return turns.start()

    def _run(self, inputs: Mapping[Lane, Any]) -> dict[Lane, Any]:
        groups: dict[Any, tuple[Any, dict[Lane, Any]]] = {}
        known: dict[Shapes, Turn] = {}
        rows, calls = self._rows, {}
        lanes = dict(rows.lanes)
        for lane, given in by_lane(inputs):
            rows.moment(lane)
            try:
                arrays, shapes = self.plan._runner.signature.accept(given)
                call = known.get(shapes) or known.setdefault(
                    shapes, self.plan._runner.call(shapes, self.size)
                )
            except InputError as error:
                raise blamed(lane, error) from error.__cause__
            except NotImplementedError as error:
                raise Error(f"a pool needs a model that works under jax.vmap: {error}") from error
            padded = call.padding.pad(arrays) if call.padding else arrays
            groups.setdefault(id(call.run), (call.run, {}))[1][lane] = padded
            calls[lane] = call
            old = lanes[lane]
            lanes[lane] = moment_of((old.packing, (), 0, old.turns + 1, call.sizes, EMPTY, EMPTY, None))

        results: dict[Lane, Any] = dict.fromkeys(calls)  # In the order given, whichever call comes first.

        def take(lane: Lane, row: list[Any]) -> None:
            call = calls[lane]
            results[lane] = call.structure.unflatten(call.padding.crop(row) if call.padding else row)

        legs = [together(run, members, self.size, take) for run, members in groups.values()]
        return self._advance(rows._replace(lanes=lanes), legs, results.copy)


def by_lane(given: Mapping[Lane, Any]) -> Iterable[tuple[Lane, tuple[Any, ...]]]:
    if not isinstance(given, Mapping):
        raise InputError(f"a pool takes a dict, {{lane: inputs}}, and not a {type(given).__name__}.")
    return ((lane, inputs if type(inputs) is tuple else (inputs,)) for lane, inputs in given.items())


def blamed(lane: Lane, error: Error) -> Error:
    return type(error)(f"{lane!r}: {error} No lane has advanced.")
